"""One of 4 trainers is ten times slower, with `quorum=3`, against the other three alone."""

from dataclasses import replace
from functools import partial

from benchmarks.speed import harness
from benchmarks.speed.harness import Timeline
from benchmarks.speed.outcomes import Figure, Outcome, median, take_turns
from benchmarks.speed.workload import Workload

_WORKLOAD = Workload("cnn", rounds=14, steps_per_round=40)
"""It is long enough for the slow trainer's late work to be audited while rounds run."""


def measure(repeats: int) -> Outcome:
    slowed, alone = take_turns(
        repeats,
        partial(harness.run, "slow_trainer", _WORKLOAD, ["3"]),
        partial(harness.run, "slow_trainer", replace(_WORKLOAD, pipelines=3)),
    )
    rounds = [median(runs, _round_seconds) for runs in (slowed, alone)]
    jobs = [median(runs, lambda run: run.at("model").seconds) for runs in (slowed, alone)]
    late = median(slowed, lambda run: run.at("end").facts["late"])
    figures = [
        Figure("A round of 3 pipelines", rounds[1], "s"),
        Figure("With a 4th, ten times slower (emulated by a wait)", rounds[0], "s"),
        Figure("  ratio", rounds[0] / rounds[1], "x"),
        Figure("  its late work that was audited and paid", late, "rounds"),
        Figure("  the whole job, which waits for the last of that", jobs[0] / jobs[1], "x"),
    ]
    return Outcome(figures, [*slowed, *alone])


def _round_seconds(run: Timeline) -> float:
    """The first round starts cold, and the last has no next round's work in it."""
    first, *warm, _ = (each.seconds for each in run.marks if each.name == "round")
    return (warm[-1] - first) / len(warm)
