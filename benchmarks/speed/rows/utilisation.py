"""The share of their time that trainers compute, on slow links. The compute is emulated.

`ROUND_SECONDS` in the environment replaces the minute. A round's other seconds hardly depend on it.
"""

import os
from dataclasses import replace
from functools import partial

from benchmarks.speed import harness, peers
from benchmarks.speed.harness import Timeline
from benchmarks.speed.outcomes import Figure, Outcome, median, take_turns
from benchmarks.speed.workload import Workload

HIVEMIND = "hivemind==1.1.12", "numpy==2.2.6"
"""Its 8-bit codec turns an array into an `int`, which later releases of NumPy refuse."""
ROUND_TRIP_SECONDS = 0.05
WORKLOAD = Workload(
    "large", 5, 2, batch_size=8, lr=1e-4, compression="sparse", link_bits_per_second=10**8
)
"""Neither its first round nor its last is measured."""

_NOT_WAITS = {"own_peak_bytes", "replays", "sent_bytes"}


def measure(repeats: int) -> Outcome:
    seconds = float(os.environ.get("ROUND_SECONDS", "60"))
    arguments, python = (
        [str(seconds), str(ROUND_TRIP_SECONDS)],
        peers.install("hivemind", *HIVEMIND),
    )
    swarm = replace(WORKLOAD, rounds=3), arguments, python, harness.TUNED_MALLOC
    own, theirs = take_turns(
        repeats,
        partial(harness.run, "slow_links", WORKLOAD, arguments),
        partial(harness.run, "hivemind_swarm", *swarm),
    )
    figures = [
        Figure("Emulated compute in a round", seconds, "s"),
        *_figures("TDML", own, seconds),
        Figure(f"  replays in its {WORKLOAD.rounds - 2} rounds", _fact(own, "replays"), ""),
        *_figures("Hivemind, 8 bits", theirs, seconds),
        Figure("  a peer's upload in a round", _fact(theirs, "sent_bytes") / 1e6, "MB"),
    ]
    return Outcome(figures, [*own, *theirs])


def _figures(name: str, runs: list[Timeline], seconds: float) -> list[Figure]:
    idle = median(runs, lambda run: sum(_waits(run).values()))
    waits = {wait: _fact(runs, wait) for run in runs for wait in _waits(run)}
    return [
        Figure(f"Utilisation, {name}", 100 * seconds / (seconds + idle), "%"),
        *(Figure(f"  {wait}", spent, "s") for wait, spent in waits.items() if spent >= 0.005),
    ]


def _waits(run: Timeline) -> dict[str, float]:
    return {name: value for name, value in run.at("end").facts.items() if name not in _NOT_WAITS}


def _fact(runs: list[Timeline], name: str) -> float:
    return median(runs, lambda run: run.at("end").facts.get(name, 0))
