"""A synchronous step of gradient mode, against DDP. Audits and the chain count against TDML."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median as median_of

from benchmarks.speed import harness
from benchmarks.speed.outcomes import Figure, Outcome, median, take_turns
from benchmarks.speed.workload import Workload

_CNN = Workload("cnn", rounds=4, steps_per_round=50, pipelines=2)


def _step_ms(timeline: harness.Timeline) -> float:
    """From the median of the warm rounds."""
    closes = [each.seconds for each in timeline.marks if each.name == "round"]
    return 1e3 * median_of(b - a for a, b in pairwise(closes)) / _CNN.steps_per_round


def _step_cpu_ms(timeline: harness.Timeline) -> float:
    return 1e3 * timeline.warm_round.cpu_seconds / _CNN.steps_per_round


def measure(repeats: int) -> Outcome:
    by_hand = replace(_CNN, channels_last=True)
    runs = take_turns(
        repeats,
        partial(harness.run, "gradient_network", _CNN),
        partial(harness.run, "gloo_ddp", _CNN),
        partial(harness.run, "gloo_ddp", by_hand, variables=harness.TUNED_MALLOC),
    )
    ours, theirs, tuned = (median(each, _step_ms) for each in runs)
    our_cpu, their_cpu, tuned_cpu = (median(each, _step_cpu_ms) for each in runs)
    figures = [
        Figure("A step, TDML", ours, "ms"),
        Figure("A step, DDP", theirs, "ms"),
        Figure("  TDML / DDP", ours / theirs, "x"),
        Figure("A step, DDP tuned by hand", tuned, "ms"),
        Figure("  TDML / DDP tuned by hand", ours / tuned, "x"),
        Figure("CPU of a step, TDML", our_cpu, "ms"),
        Figure("CPU of a step, DDP", their_cpu, "ms"),
        Figure("CPU of a step, DDP tuned by hand", tuned_cpu, "ms"),
    ]
    return Outcome(figures, [run for each in runs for run in each])
