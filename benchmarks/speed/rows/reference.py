"""A warm round of the reference job, and the fixed cost of a round beside it."""

from dataclasses import replace
from functools import partial

from benchmarks.speed import flower, harness
from benchmarks.speed.outcomes import Figure, Outcome, median, take_turns
from benchmarks.speed.workload import Workload

REFERENCE = Workload("cnn", rounds=3, steps_per_round=94)
TINY = Workload("tiny", rounds=21, steps_per_round=1, batch_size=8)

_BY_HAND = replace(REFERENCE, channels_last=True)
_WARM_ROUNDS = 4


def measure(repeats: int) -> Outcome:
    """A tuned peer is given by hand what TDML does for itself: the layout and the allocator."""
    own, peer = replace(REFERENCE, rounds=_WARM_ROUNDS + 2), _WARM_ROUNDS + 1
    loop, malloc = replace(_BY_HAND, rounds=2), harness.TUNED_MALLOC
    contenders = {
        "TDML": partial(harness.run, "local_network", own),
        "tuned Flower": partial(flower.run, replace(_BY_HAND, rounds=peer), malloc),
        "Flower": partial(flower.run, REFERENCE),
        "plain loop": partial(harness.run, "plain_loop", loop),
        "tuned loop": partial(harness.run, "plain_loop", loop, variables=malloc),
        "tiny": partial(harness.run, "local_network", TINY),
    }
    runs = dict(zip(contenders, take_turns(repeats, *contenders.values()), strict=True))
    warm = {name: median(each, lambda t: t.warm_round.seconds) for name, each in runs.items()}
    cpu = {name: median(each, lambda t: t.warm_round.cpu_seconds) for name, each in runs.items()}
    networks, loops = ("TDML", "Flower", "tuned Flower"), ("plain loop", "tuned loop")
    figures = [
        *(Figure(f"A warm round, {name}", warm[name], "s") for name in networks),
        Figure("  TDML / tuned Flower", warm["TDML"] / warm["tuned Flower"], "x"),
        *(Figure(f"CPU of a warm round, {name}", cpu[name], "s") for name in networks + loops),
        Figure("  TDML / plain loop", cpu["TDML"] / cpu["plain loop"], "x"),
        Figure("  TDML / tuned loop", cpu["TDML"] / cpu["tuned loop"], "x"),
        Figure("A round of a tiny model, TDML", 1000 * warm["tiny"], "ms"),
        Figure("  share of Flower's round", 100 * warm["tiny"] / warm["Flower"], "%"),
    ]
    return Outcome(figures, [run for each in runs.values() for run in each])
