"""A round of a 100 MB model with one tiny step, which is nearly all moving and checking."""

from functools import partial

from benchmarks.speed import flower, harness
from benchmarks.speed.outcomes import Figure, Outcome, median, take_turns
from benchmarks.speed.workload import Workload

LARGE = Workload("large", rounds=3, steps_per_round=1, batch_size=2, momentum=0)


def measure(repeats: int) -> Outcome:
    runs = take_turns(
        repeats, partial(harness.run, "local_network", LARGE), partial(flower.run, LARGE)
    )
    ours, theirs = (median(each, lambda t: t.warm_round.seconds) for each in runs)
    our_cpu, their_cpu = (median(each, lambda t: t.warm_round.cpu_seconds) for each in runs)
    figures = [
        Figure("A warm round, TDML", ours, "s"),
        Figure("A warm round, Flower", theirs, "s"),
        Figure("  TDML / Flower", ours / theirs, "x"),
        Figure("Its CPU, TDML", our_cpu, "s"),
        Figure("Its CPU, Flower", their_cpu, "s"),
    ]
    return Outcome(figures, [run for each in runs for run in each])
