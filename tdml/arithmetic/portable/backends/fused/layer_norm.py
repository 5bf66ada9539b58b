"""Layer and RMS normalisation, a row at a time.

An absent weight is 1, an absent bias -0 and an absent mean +0, none of which changes a bit.
"""

import numpy as np
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.scalar import F32, ONE, ZERO, sqrt
from tdml.arithmetic.portable.backends.fused.sums import scratch_for, tree
from tdml.arithmetic.portable.backends.fused.support import (
    Array,
    array,
    compiled,
    have_shapes,
    in_parallel,
)
from tdml.arithmetic.portable.definition import layer_norm as definition


@compiled
def _normalise(
    x: Array,
    weight: Array,
    bias: Array,
    eps: float,
    centre: bool,
    results: tuple[Array, Array, Array],
    start: int,
    stop: int,
) -> None:
    (out, means, scales), width = results, x.shape[1]
    squares, scratch, share = np.empty(width, F32), scratch_for(width, 1), F32(1 / width)
    for row in range(start, stop):
        mean = tree(x[row], width, 1, scratch) * share if centre else ZERO
        for i in range(width):
            squares[i] = (x[row, i] - mean) * (x[row, i] - mean)
        scale = ONE / sqrt(tree(squares, width, 1, scratch) * share + F32(eps))
        means[row, 0], scales[row, 0] = mean, scale
        for i in range(width):
            out[row, i] = (x[row, i] - mean) * scale * weight[i] + bias[i]


@compiled
def _gradients(
    given: tuple[Array, Array, Array, Array],
    weight: Array,
    centre: bool,
    out: Array,
    terms: Array,
    start: int,
    stop: int,
) -> None:
    (gradient, x, means, scales), width = given, len(weight)
    weighted, products = np.empty(width, F32), np.empty(width, F32)
    scratch, share = scratch_for(width, 1), F32(1 / width)
    for row in range(start, stop):
        mean, scale = means[row, 0], scales[row, 0]
        for i in range(width):
            weighted[i] = value = gradient[row, i] * weight[i]
            products[i] = value * ((x[row, i] - mean) * scale)
        along = tree(products, width, 1, scratch) * share
        level = tree(weighted, width, 1, scratch) * share if centre else ZERO
        for i in range(width):
            out[row, i] = (weighted[i] - level - (x[row, i] - mean) * scale * along) * scale
        for i in range(width):
            terms[row, i] = (x[row, i] - mean) * scale * gradient[row, i]


def _or_filled(tensor: Tensor | None, shape: tuple[int, ...], value: float) -> Array:
    return np.full(shape, value, F32) if tensor is None else array(tensor)


@definition.normalise_rows.backend("fused")
def normalise_rows(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    row = tuple(x.shape[1:])
    if not (x.ndim == 2 and have_shapes((x, weight, bias), (x.shape, row, row))):
        return NotImplemented  # type: ignore[no-any-return]
    out, mean, scale = x.new_empty(x.shape), x.new_empty((len(x), 1)), x.new_empty((len(x), 1))
    given = array(x), _or_filled(weight, row, 1), _or_filled(bias, row, -0.0), float(eps), centre
    in_parallel(_normalise, len(x), x.numel(), *given, (array(out), array(mean), array(scale)))
    return out, mean if centre else None, scale


@definition.normalise_rows_gradient.backend("fused")
def normalise_rows_gradient(
    gradient: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor | None, scale: Tensor
) -> tuple[Tensor, Tensor]:
    row, column = tuple(x.shape[1:]), (len(x), 1)
    shapes = x.shape, x.shape, row, column, column
    if not (x.ndim == 2 and have_shapes((gradient, x, weight, mean, scale), shapes)):
        return NotImplemented  # type: ignore[no-any-return]
    out, terms = x.new_empty(x.shape), x.new_empty(x.shape)
    given = array(gradient), array(x), _or_filled(mean, column, 0), array(scale)
    settings = _or_filled(weight, row, 1), mean is not None
    in_parallel(_gradients, len(x), x.numel(), given, *settings, array(out), array(terms))
    return out, terms
