"""Checks TDML's aggregation rules against ByzFL's, on random updates with outliers among them.

    pip install --no-deps --target /tmp/byzfl byzfl==0.0.11
    PYTHONPATH=/tmp/byzfl python benchmarks/byzfl_check.py

Exits with status 1 if any rule disagrees. ByzFL has no top-k by loss, which is a mean once chosen.
"""

import importlib.util
import sys
from types import ModuleType

import numpy as np
import torch

from tdml.aggregation.rules import combine, select, squared_distances

COUNTS = (3, 4, 5, 7, 10, 16)
SEEDS = range(5)
SIZE = 40_000
TOLERANCE = 1e-12


def import_aggregators() -> ModuleType:
    """Import them without running ByzFL's `__init__`, which needs torchvision and more."""
    package = importlib.util.find_spec("byzfl")
    if package is None:
        sys.exit(f"ByzFL is not installed.\n\n{__doc__}")
    sys.modules["byzfl"] = importlib.util.module_from_spec(package)
    return importlib.import_module("byzfl.aggregators.aggregators")


def aggregate(rule: str, updates: np.ndarray, hostile: int) -> np.ndarray:
    tensors = dict(enumerate(torch.from_numpy(updates)))
    losses = dict.fromkeys(tensors, 0.0)
    kept = select(rule, losses, len(tensors) - hostile, lambda: squared_distances(tensors))
    return combine(rule, (tensors[pipeline] for pipeline in kept), trim=hostile).numpy()


def main() -> None:
    byzfl = import_aggregators()
    references = {
        "mean": lambda hostile: byzfl.Average(),
        "median": lambda hostile: byzfl.Median(),
        "trimmed-mean": byzfl.TrMean,
        "multi-krum": byzfl.MultiKrum,
    }
    gaps: dict[str, list[float]] = {rule: [] for rule in references}
    for count in COUNTS:
        for hostile in range((count + 1) // 2):
            for seed in SEEDS:
                generator = np.random.default_rng([count, hostile, seed])
                updates = generator.standard_normal((count, SIZE))
                # Seed 0 shifts nobody, so that multi-krum also meets close calls.
                updates[generator.permutation(count)[:hostile]] += seed
                for rule, reference in references.items():
                    gap = aggregate(rule, updates, hostile) - reference(hostile)(updates)
                    gaps[rule].append(float(np.abs(gap).max()))
    for rule, found in gaps.items():
        print(f"{rule:<13} {len(found)} cases, largest difference {max(found):.1e}")
    sys.exit(0 if np.max(list(gaps.values())) <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
