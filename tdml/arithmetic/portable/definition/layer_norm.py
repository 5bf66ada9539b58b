"""Layer and RMS normalisation, along the rows of a float32 matrix that has at least one column."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.functions import sqrt
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel


def _row_means(x: Tensor) -> Tensor:
    return tree_sum(x, 1).mul_(1 / x.shape[1])


def _inputs() -> Tensor:
    return torch.cat([noise(5, 37, scale=3), edge_values()[:, None] * noise(1, 37, seed=1)])


def _examples() -> Iterator[tuple[Any, ...]]:
    yield _inputs(), noise(37, seed=2), noise(37, seed=3), 1e-5, True
    yield _inputs(), noise(37, seed=2), None, 1e-6, False
    yield _inputs(), None, None, 0.0, True


@kernel(_examples, "2212e372988377be")
def normalise_rows(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The result, a column of means if `centre`, and a column of inverse deviations."""
    mean = _row_means(x) if centre else None
    centred = x if mean is None else x - mean
    scale = sqrt(_row_means(centred * centred).add_(eps)).reciprocal_()
    y = centred * scale
    if weight is not None:
        y.mul_(weight)
    return y if bias is None else y.add_(bias), mean, scale


def _gradient_examples() -> Iterator[tuple[Any, ...]]:
    for x, weight, _, _, centre in _examples():
        mean = noise(len(x), 1, seed=5) if centre else None
        yield noise(*x.shape, seed=4), x, weight, mean, noise(len(x), 1, seed=6)


@kernel(_gradient_examples, "d0248faf2a8a0e5d")
def normalise_rows_gradient(
    gradient: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor | None, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and the terms whose sum over rows is the gradient of `weight`."""
    normal = (x if mean is None else x - mean) * scale
    weighted = gradient if weight is None else gradient * weight
    along = normal * _row_means(weighted * normal)
    centred = weighted if mean is None else weighted - _row_means(weighted)
    return (centred - along).mul_(scale), normal.mul_(gradient)
