"""Ten times the pipelines, and ten times the rows. The model is tiny, so TDML is all the cost."""

from dataclasses import replace

from benchmarks.speed import harness
from benchmarks.speed.harness import Timeline
from benchmarks.speed.outcomes import Figure, Outcome
from benchmarks.speed.rows.reference import TINY
from benchmarks.speed.workload import Workload


def measure(_: int) -> Outcome:
    seats = [
        harness.run("local_network", replace(TINY, pipelines=count, rounds=rounds))
        for count, rounds in ((4, 21), (40, 5))
    ]
    rows = [harness.run("local_network", Workload("tiny", 3, steps)) for steps in (100, 1000)]
    by_seat = [1e3 * run.warm_round.cpu_seconds / (2 * run.workload.pipelines) for run in seats]
    by_row = [1e6 * run.warm_round.cpu_seconds / run.workload.rows for run in rows]
    submitting = [1e6 * _submit_cpu_seconds(run) / run.workload.rows for run in rows]
    memory = [run.at("end").facts["own_peak_bytes"] / 2**20 for run in rows]
    crowds = [f"{run.workload.pipelines} pipelines" for run in seats]
    sizes = [f"{run.workload.rows:,} rows" for run in rows]
    figures = [
        *_growth("CPU of a round for each seat", crowds, by_seat, "ms"),
        *_growth("CPU of a round for each row", sizes, by_row, "µs"),
        *_growth("CPU of submitting for each row", sizes, submitting, "µs"),
        *_growth("The client's peak memory", sizes, memory, "MiB"),
    ]
    return Outcome(figures, [*seats, *rows])


def _submit_cpu_seconds(run: Timeline) -> float:
    return run.at("submitted").cpu_seconds - run.at("network").cpu_seconds


def _growth(name: str, labels: list[str], values: list[float], unit: str) -> list[Figure]:
    ends = [Figure(f"{name}, {label}", v, unit) for label, v in zip(labels, values, strict=True)]
    return [*ends, Figure("  growth", values[1] / values[0], "x")]
