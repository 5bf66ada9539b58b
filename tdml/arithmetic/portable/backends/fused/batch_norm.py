"""Batch normalisation, with one pass over the matrix for each of its kernels.

A row can be shorter than a vector register. So the loops take blocks of rows as flat arrays, with
each channel's numbers repeated to match.
"""

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.support import (
    Array,
    array,
    compiled,
    have_shapes,
    in_parallel,
    inlined,
)
from tdml.arithmetic.portable.definition import batch_norm
from tdml.arithmetic.portable.definition.sums import tree_sum

_BLOCK_VALUES = 512


@batch_norm.channel_moments.backend("fused")
def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    if not _fit([x], []):
        return NotImplemented  # type: ignore[no-any-return]
    mean = tree_sum(x, 0)[0] * (1 / len(x))
    return mean, _sum_of_products(x, mean, x, mean)


@batch_norm.channel_gradient_sums.backend("fused")
def channel_gradient_sums(gradient: Tensor, x: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    if not _fit([gradient, x], [mean]):
        return NotImplemented  # type: ignore[no-any-return]
    return tree_sum(gradient, 0)[0], _sum_of_products(x, mean, gradient, torch.zeros_like(mean))


@batch_norm.normalise_channels.backend("fused")
def normalise_channels(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    if not _fit([x], [mean, scale, shift]):
        return NotImplemented  # type: ignore[no-any-return]
    out = x.new_empty(x.shape)
    arrays = (array(each, -1) for each in (x, mean, scale, shift, out))
    in_parallel(_normalise, len(x), x.numel(), *arrays)
    return out


@batch_norm.batch_norm_gradient.backend("fused")
def batch_norm_gradient(
    gradient: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor, scale: Tensor
) -> Tensor:
    if not _fit([gradient, x], [mean, offset, slope, scale]):
        return NotImplemented  # type: ignore[no-any-return]
    out = x.new_empty(x.shape)
    arrays = (array(each, -1) for each in (gradient, x, mean, offset, slope, scale, out))
    in_parallel(_gradient, len(x), 2 * x.numel(), *arrays)
    return out


def _fit(matrices: list[Tensor], vectors: list[Tensor]) -> bool:
    shape = matrices[0].shape
    shapes = [shape] * len(matrices) + [shape[1:]] * len(vectors)
    return len(shape) == 2 and have_shapes(matrices + vectors, shapes)


def _sum_of_products(a: Tensor, a_mean: Tensor, b: Tensor, b_mean: Tensor) -> Tensor:
    """The first level of the tree is added as the products are made."""
    halves = a.new_empty(((len(a) + 1) // 2, a.shape[1]))
    arrays = (array(each, -1) for each in (a, a_mean, b, b_mean, halves))
    in_parallel(_paired_products, len(halves), 2 * a.numel(), *arrays)
    return tree_sum(halves, 0)[0]


@inlined
def _repeated(vector: Array, times: int) -> Array:
    out = np.empty(len(vector) * times, vector.dtype)
    for time in range(times):
        part = out[time * len(vector) :]
        for i in range(len(vector)):
            part[i] = vector[i]
    return out


@inlined
def _block_rows(channels: int) -> int:
    return -(-_BLOCK_VALUES // channels)


@compiled
def _paired_products(
    a: Array, a_mean: Array, b: Array, b_mean: Array, out: Array, start: int, stop: int
) -> None:
    channels, rows, half = len(a_mean), _block_rows(len(a_mean)), len(out)
    a_mean, b_mean = _repeated(a_mean, rows), _repeated(b_mean, rows)
    for row in range(start, stop, rows):
        at, end = row * channels, min(row + rows, stop) * channels
        y, a0, b0 = out[at:end], a[at:end], b[at:end]
        a1, b1 = a[half + at : half + end], b[half + at : half + end]
        for i in range(len(a1)):
            p, q = a_mean[i], b_mean[i]
            y[i] = (a0[i] - p) * (b0[i] - q) + (a1[i] - p) * (b1[i] - q)
        for i in range(len(a1), len(y)):
            y[i] = (a0[i] - a_mean[i]) * (b0[i] - b_mean[i])


@compiled
def _normalise(
    x: Array, mean: Array, scale: Array, shift: Array, out: Array, start: int, stop: int
) -> None:
    channels, rows = len(mean), _block_rows(len(mean))
    mean, scale, shift = _repeated(mean, rows), _repeated(scale, rows), _repeated(shift, rows)
    for row in range(start, stop, rows):
        at, end = row * channels, min(row + rows, stop) * channels
        y, values = out[at:end], x[at:end]
        for i in range(len(y)):
            y[i] = (values[i] - mean[i]) * scale[i] + shift[i]


@compiled
def _gradient(
    gradient: Array,
    x: Array,
    mean: Array,
    offset: Array,
    slope: Array,
    scale: Array,
    out: Array,
    start: int,
    stop: int,
) -> None:
    channels, rows = len(mean), _block_rows(len(mean))
    mean, offset = _repeated(mean, rows), _repeated(offset, rows)
    slope, scale = _repeated(slope, rows), _repeated(scale, rows)
    for row in range(start, stop, rows):
        at, end = row * channels, min(row + rows, stop) * channels
        y, g, values = out[at:end], gradient[at:end], x[at:end]
        for i in range(len(y)):
            y[i] = (g[i] - offset[i] - (values[i] - mean[i]) * slope[i]) * scale[i]
