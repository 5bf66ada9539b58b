"""What `compression="sparse"` costs in loss: 4 pipelines, against the same job uncompressed.

The jobs run in one process each, and nothing is timed. No audit changes an honest job's model.
"""

import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

from benchmarks.convergence.runs import train
from benchmarks.convergence.workloads import WORKLOADS
from benchmarks.speed.outcomes import Curve, Figure, Outcome, Point

_NAMES = "wide_language", "language", "ratings"
_PIPELINES = 4


def measure(repeats: int) -> Outcome:
    arms = list(product(_NAMES, (None, "sparse"), range(repeats)))
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
        pending = [pool.submit(train, name, _PIPELINES, seed, codec) for name, codec, seed in arms]
        runs = {arm: each.result() for arm, each in zip(arms, pending, strict=True)}

    def mean(name: str, codec: str | None, fact: str) -> float:
        return statistics.mean(runs[name, codec, seed][fact] for seed in range(repeats))

    figures = []
    for name in _NAMES:
        ratio = mean(name, "sparse", "loss") / mean(name, None, "loss")
        updates = _PIPELINES * mean(name, None, "rounds")
        suspects = {
            codec: 100 * mean(name, codec, "suspects") / updates for codec in (None, "sparse")
        }
        figures += [
            Figure(f"{name}: held-out loss, sparse / none", ratio, "x"),
            Figure("  an update, of the model", 100 * mean(name, "sparse", "update_models"), "%"),
            Figure("  honest updates that are suspect", suspects["sparse"], "%"),
            Figure("  the same, uncompressed", suspects[None], "%"),
        ]
    epochs = {name: WORKLOADS[name]().epochs for name in _NAMES}
    curves = [
        Curve(f"{name}, {codec or 'none'}", seed, (Point(epochs[name], run["loss"]),))
        for (name, codec, seed), run in runs.items()
    ]
    return Outcome(figures, curves=curves)
