"""Test accuracy at equal samples: three epochs of Fashion-MNIST, with the reference CNN."""

import statistics

from msgspec.structs import replace

from benchmarks.speed.outcomes import Figure, Outcome
from benchmarks.speed.simulation import Arm, Problem
from examples.fashion_mnist import TRAIN_ROWS, load, reference_cnn

_VALIDATION_ROWS = 1280

_TDML = Arm("TDML", 4, rounds_per_epoch=20, batch_size=16, outer_momentum=0.5)
_SPARSE = replace(_TDML, name="TDML, sparse", compression="sparse")
_FEDAVG = Arm("FedAvg", 4, rounds_per_epoch=1, cosine=False, aggregator="mean")
_ALONE = Arm("One process", 0, rounds_per_epoch=1, lr=0.05)


def measure(repeats: int) -> Outcome:
    images, labels = load("train")
    held_out = slice(TRAIN_ROWS, TRAIN_ROWS + _VALIDATION_ROWS)
    train = images[:TRAIN_ROWS], labels[:TRAIN_ROWS]
    problem = Problem(reference_cnn, train, (images[held_out], labels[held_out]), load("test"), 3)
    arms = _TDML, _SPARSE, _FEDAVG, _ALONE
    curves = problem.curves(arms, repeats)
    tdml, sparse, fedavg, alone = means = [
        100 * statistics.mean(each.points[-1].accuracy for each in curves if each.arm == arm.name)
        for arm in arms
    ]
    figures = [Figure(arm.name, mean, "%") for arm, mean in zip(arms, means, strict=True)]
    figures += [
        Figure("TDML above FedAvg", tdml - fedavg, "points"),
        Figure("TDML below one process", alone - tdml, "points"),
        Figure("Lost to sparse", tdml - sparse, "points"),
    ]
    return Outcome(figures, curves=curves)
