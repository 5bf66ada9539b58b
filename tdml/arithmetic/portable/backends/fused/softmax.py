"""Softmax and its logarithm, a row at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.scalar import (
    F32,
    INF,
    ONE,
    ZERO,
    bits_of,
    exp,
    from_bits,
    log,
)
from tdml.arithmetic.portable.backends.fused.sums import scratch_for, tree
from tdml.arithmetic.portable.backends.fused.support import (
    Array,
    are_float32,
    array,
    compiled,
    in_parallel,
    inlined,
)
from tdml.arithmetic.portable.definition import softmax as definition


@inlined
def _mirrored(bits: np.int32) -> np.int32:
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inlined
def _largest(row: Array) -> F32:
    """By integer keys, which vectorise. It may pass over a NaN, which then spoils the sum."""
    best = np.int32(-(2**31))
    for i in range(len(row)):
        best = max(best, _mirrored(bits_of(row[i])))
    return F32(from_bits(_mirrored(best)) + ZERO)


@inlined
def _exponentials(row: Array, largest: F32, out: Array, scratch: Array) -> F32:
    """Gives their sum too."""
    for i in range(len(row)):
        out[i] = exp(row[i] - largest)
    return F32(tree(out, len(row), 1, scratch))


@compiled
def _softmax(x: Array, zero_masked_rows: bool, out: Array, start: int, stop: int) -> None:
    scratch = scratch_for(x.shape[1], 1)
    for number in range(start, stop):
        row, y = x[number], out[number]
        largest = _largest(row)
        scale = ONE / _exponentials(row, largest, y, scratch)
        masked = zero_masked_rows and largest == -INF
        if masked:
            for value in row:
                masked &= value == -INF
        for i in range(len(y)):
            y[i] = ZERO if masked else y[i] * scale


@compiled
def _softmax_gradient(gradient: Array, y: Array, out: Array, start: int, stop: int) -> None:
    width = y.shape[1]
    products, scratch = np.empty(width, F32), scratch_for(width, 1)
    for row in range(start, stop):
        for i in range(width):
            products[i] = gradient[row, i] * y[row, i]
        along = tree(products, width, 1, scratch)
        for i in range(width):
            out[row, i] = (gradient[row, i] - along) * y[row, i]


@compiled
def _log_softmax(x: Array, out: Array, start: int, stop: int) -> None:
    scratch = scratch_for(x.shape[1], 1)
    for number in range(start, stop):
        row, y = x[number], out[number]
        largest = _largest(row)
        log_total = log(_exponentials(row, largest, y, scratch))
        for i in range(len(y)):
            y[i] = (row[i] - largest) - log_total


@compiled
def _scaled_exp(y: Array, scales: Array, out: Array, start: int, stop: int) -> None:
    for row in range(start, stop):
        scale = scales[row, 0]
        for i in range(y.shape[1]):
            out[row, i] = exp(y[row, i]) * scale


def _by_rows(loop: Callable[..., Any], x: Tensor, *others: Array | bool) -> Tensor:
    if x.ndim != 2 or not x.numel():
        return NotImplemented  # type: ignore[no-any-return]
    out = x.new_empty(x.shape)
    in_parallel(loop, len(x), x.numel(), array(x), *others, array(out))
    return out


def _nan_among_masked() -> Iterator[tuple[Any, ...]]:
    yield torch.tensor([[-math.inf, -math.nan], [-math.inf, math.nan]]), True


@definition.softmax.backend("fused", examples=_nan_among_masked)
def softmax(x: Tensor, zero_masked_rows: bool) -> Tensor:
    return _by_rows(_softmax, x, zero_masked_rows) if are_float32(x) else NotImplemented


@definition.softmax_gradient.backend("fused")
def softmax_gradient(gradient: Tensor, y: Tensor) -> Tensor:
    if not are_float32(gradient, y) or gradient.shape != y.shape:
        return NotImplemented  # type: ignore[no-any-return]
    return _by_rows(_softmax_gradient, gradient, array(y))


@definition.log_softmax.backend("fused")
def log_softmax(x: Tensor) -> Tensor:
    return _by_rows(_log_softmax, x) if are_float32(x) else NotImplemented


@definition.scaled_exp.backend("fused")
def scaled_exp(y: Tensor, scale: Tensor) -> Tensor:
    if not are_float32(y, scale) or scale.shape != (*y.shape[:1], 1):
        return NotImplemented  # type: ignore[no-any-return]
    return _by_rows(_scaled_exp, y, array(scale))
