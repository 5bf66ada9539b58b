"""Trying whether a graph treats each row alone, as it must if others choose its batches."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Named = Mapping[str, Tensor]
Forward = Callable[[dict[str, Tensor]], Named]
"""From a batch's columns to the graph's outputs, always with the same seed."""

_ACROSS_SIZES = 0.05
"""The share of an output's norm that may change with the batch's size, as in 16-bit kernels."""
_AT_ONE_SIZE = 1e-3
"""At one size too the bits can differ, as when a router gives an expert more rows."""


def changes_alone(forward: Forward, sample: Named) -> bool:
    """Whether rows give other outputs one by one than together. Not for a graph that draws."""
    together = forward(dict(sample))
    # Rounding alone can change an index.
    if not (names := [name for name, each in together.items() if each.is_floating_point()]):
        return False
    apart = [forward(_rows(sample, [row])) for row in range(_count(sample))]
    return any(
        _differ(together[name], torch.cat([each[name] for each in apart]), _ACROSS_SIZES)
        for name in names
    )


def changes_with_neighbours(forward: Forward, sample: Named) -> bool:
    """Whether the first or the last row gives other outputs among copies of itself."""
    together, count = forward(dict(sample)), _count(sample)
    for row in {0, count - 1}:
        for name, among_copies in forward(_rows(sample, [row] * count)).items():
            narrow = among_copies.is_floating_point() and among_copies.element_size() < 4
            tolerance = _ACROSS_SIZES if narrow else _AT_ONE_SIZE
            if _differ(together[name][row], among_copies[row], tolerance):
                return True
    return False


def _count(batch: Named) -> int:
    return len(next(iter(batch.values())))


def _rows(batch: Named, numbers: list[int]) -> dict[str, Tensor]:
    return {name: column[numbers] for name, column in batch.items()}


def _differ(due: Tensor, found: Tensor, tolerance: float) -> bool:
    if not due.is_floating_point():
        return not torch.equal(due, found)
    finite = due.isfinite()
    first, second = due[finite].double(), found[finite].double()
    return not (first - second).norm() <= tolerance * first.norm()
