"""All the gas of one round, whoever paid it. It needs no clock, so each runs once."""

from dataclasses import replace

from benchmarks.speed import harness
from benchmarks.speed.outcomes import Figure, Outcome
from benchmarks.speed.rows.large import LARGE
from benchmarks.speed.rows.reference import TINY

_SHORT = replace(TINY, rounds=3)
_WORKLOADS = {
    "50 kB model, 1 step": _SHORT,
    "50 kB model, 200 steps": replace(_SHORT, steps_per_round=200),
    "100 MB model, 1 step": LARGE,
    "1 pipeline": replace(_SHORT, pipelines=1),
}


def measure(_: int) -> Outcome:
    runs = {name: harness.run("local_network", each) for name, each in _WORKLOADS.items()}
    figures = []
    for name, run in runs.items():
        gas, seats = run.at("end").facts["round_gas"], 2 * run.workload.pipelines
        figures += [
            Figure(f"A round, {name}", gas, "gas"),
            Figure(f"  for each of its {seats} seats", gas / seats, "gas"),
        ]
    return Outcome(figures, list(runs.values()))
