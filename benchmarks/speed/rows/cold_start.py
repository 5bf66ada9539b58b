"""From an idle machine to the reference job's model, for a script in the README's order."""

from dataclasses import replace
from functools import partial

from benchmarks.speed import flower, harness
from benchmarks.speed.harness import Timeline
from benchmarks.speed.outcomes import Figure, Outcome, median, take_turns
from benchmarks.speed.rows.reference import REFERENCE

_PHASES = {
    "job": "the script's imports, and its Job",
    "network": "the network's start",
    "submitted": "export and upload",
    "round": "hiring, probes and the first round",
    "model": "the other rounds, and the download",
}


def measure(repeats: int) -> Outcome:
    own, peer = take_turns(
        repeats,
        partial(harness.run, "script", REFERENCE),
        partial(flower.run, replace(REFERENCE, channels_last=True), harness.TUNED_MALLOC),
    )
    ends = [median(own, partial(_seconds_to, name)) for name in _PHASES]
    peer_end = median(peer, partial(_seconds_to, "model"))
    phases = zip(_PHASES.values(), [0.0, *ends], ends, strict=False)
    figures = [
        Figure("Cold start to model, TDML", ends[-1], "s"),
        *(Figure(f"  {name}", end - start, "s") for name, start, end in phases),
        Figure("Cold start to model, tuned Flower", peer_end, "s"),
        Figure("  to the end of its first round", median(peer, partial(_seconds_to, "round")), "s"),
        Figure("  TDML / tuned Flower", ends[-1] / peer_end, "x"),
    ]
    return Outcome(figures, [*own, *peer])


def _seconds_to(mark: str, run: Timeline) -> float:
    return run.at(mark).seconds
