"""The reference job from cold and by the warm round, and the fixed cost of a round beside it."""

from dataclasses import replace
from functools import partial

from benchmarks.speed import flower, harness
from benchmarks.speed.outcomes import Figure, Outcome, median, take_turns
from benchmarks.speed.workload import Workload

REFERENCE = Workload("cnn", rounds=3, steps_per_round=94)
TINY = Workload("tiny", rounds=21, steps_per_round=1, batch_size=8)

_BY_HAND = replace(REFERENCE, channels_last=True)
_LOOP = replace(_BY_HAND, rounds=2)


def measure(repeats: int) -> Outcome:
    """A tuned peer is given by hand what TDML does for itself: the layout and the allocator."""
    contenders = {
        "TDML": partial(harness.run, "local_network", REFERENCE),
        "Flower": partial(flower.run, REFERENCE),
        "TDML, job first": partial(harness.run, "local_network", REFERENCE, ["job-first"]),
        "tuned Flower": partial(flower.run, _BY_HAND, harness.TUNED_MALLOC),
        "plain loop": partial(harness.run, "plain_loop", _LOOP),
        "tuned loop": partial(harness.run, "plain_loop", _LOOP, variables=harness.TUNED_MALLOC),
        "tiny": partial(harness.run, "local_network", TINY),
    }
    runs = dict(zip(contenders, take_turns(repeats, *contenders.values()), strict=True))
    cold = {name: median(each, lambda t: t.at("model").seconds) for name, each in runs.items()}
    warm = {name: median(each, lambda t: t.warm_round.seconds) for name, each in runs.items()}
    cpu = {name: median(each, lambda t: t.warm_round.cpu_seconds) for name, each in runs.items()}
    networks, loops = ("TDML", "Flower", "tuned Flower"), ("plain loop", "tuned loop")
    figures = [
        *(Figure(f"Cold start to model, {name}", cold[name], "s") for name in networks),
        Figure("  TDML / Flower", cold["TDML"] / cold["Flower"], "x", at_most=0.85),
        Figure("  TDML / tuned Flower", cold["TDML"] / cold["tuned Flower"], "x"),
        Figure("Cold start to model, TDML, job first", cold["TDML, job first"], "s"),
        Figure("  over Flower", cold["TDML, job first"] / cold["Flower"], "x"),
        *(Figure(f"A warm round, {name}", warm[name], "s") for name in networks),
        *(Figure(f"CPU of a warm round, {name}", cpu[name], "s") for name in networks + loops),
        Figure("  TDML / plain loop", cpu["TDML"] / cpu["plain loop"], "x", at_most=1.25),
        Figure("  TDML / tuned loop", cpu["TDML"] / cpu["tuned loop"], "x"),
        Figure("A round of a tiny model, TDML", 1000 * warm["tiny"], "ms"),
        Figure("  share of Flower's round", 100 * warm["tiny"] / warm["Flower"], "%", at_most=10),
    ]
    return Outcome(figures, [run for each in runs.values() for run in each])
