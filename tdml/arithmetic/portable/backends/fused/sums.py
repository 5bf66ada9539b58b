"""Sums by the definition's trees."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.scalar import F32
from tdml.arithmetic.portable.backends.fused.support import (
    Array,
    are_float32,
    array,
    compiled,
    in_parallel,
    inlined,
)
from tdml.arithmetic.portable.definition import sums
from tdml.arithmetic.portable.examples import noise

_U64 = np.uint64
"""A signed index might count from the end, and allowing for that stops vectorising."""


@inlined
def scratch_for(count: int, width: int) -> Array:
    return np.empty((count + 3) // 4 * width, F32)


@inlined
def tree(x: Array, count: int, width: int, scratch: Array) -> F32:
    """Sum the first `count` rows of a flat matrix into the start of `scratch`. Gives the first."""
    rows = (count + 1) // 2
    size, half, quarter = _U64(count * width), _U64(rows * width), _U64((rows + 1) // 2 * width)
    # The first two levels at once. Only the last rows can lack some of their four terms.
    whole = _U64(max(count - rows - (rows + 1) // 2, 0) * width)
    for i in range(whole):
        scratch[i] = (x[i] + x[i + half]) + (x[i + quarter] + x[i + quarter + half])
    for i in range(whole, quarter):
        pair = x[i] + x[i + half] if i + half < size else x[i]
        scratch[i] = pair + x[i + quarter] if i + quarter < half else pair
    count = (rows + 1) // 2
    while count > 1:
        rows = (count + 1) // 2
        half = _U64(rows * width)
        for i in range(_U64((count - rows) * width)):
            scratch[i] += scratch[i + half]
        count = rows
    return F32(scratch[0])


@compiled
def _sum_blocks(x: Array, count: int, out: Array, start: int, stop: int) -> None:
    width = out.shape[1]
    scratch = scratch_for(count, width)
    for block in range(start, stop):
        tree(x[block], count, width, scratch)
        for i in range(width):
            out[block, i] = scratch[i]


def _tree_examples() -> Iterator[tuple[Any, ...]]:
    for count in (*range(2, 12), 301):
        yield noise(3, count, 2), 1
    yield noise(5, 9, 70).permute(2, 0, 1), -1


@sums.tree_sum.backend("fused", examples=_tree_examples)
def tree_sum(x: Tensor, dim: int) -> Tensor:
    if not are_float32(x) or not x.numel() or not -x.ndim <= dim < x.ndim:
        return NotImplemented  # type: ignore[no-any-return]
    shape, dim = list(x.shape), dim % x.ndim
    if not x.is_contiguous():
        order = sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)
        result = tree_sum(x.permute(order).contiguous(), order.index(dim))
        return result.movedim(tuple(range(x.ndim)), tuple(order)).contiguous()
    count, shape[dim] = shape[dim], 1
    blocks, out = math.prod(shape[:dim]), x.new_empty(shape)
    in_parallel(_sum_blocks, blocks, x.numel(), array(x, blocks, -1), count, array(out, blocks, -1))
    return out


@compiled
def _grouped(index: Array, count: int) -> tuple[Array, Array]:
    """A counting sort: the terms of place p are `order[starts[p] : starts[p + 1]]`."""
    starts, order = np.zeros(count + 2, np.int64), np.empty(len(index), np.int64)
    for place in index:
        starts[place + 2] += 1
    for place in range(count):
        starts[place + 2] += starts[place + 1]
    for term, place in enumerate(index):
        order[starts[place + 1]] = term
        starts[place + 1] += 1
    return starts, order


@compiled
def _sum_groups(
    rows: Array, starts: Array, order: Array, out: Array, start: int, stop: int
) -> None:
    width = rows.shape[1]
    pending = np.empty((math.frexp(len(rows))[1] + 1, width), F32)  # at most a sum for each level
    for place in range(start, stop):
        first, terms, top = starts[place], starts[place + 1] - starts[place], -1
        for done in range(1, terms + 1):
            top += 1
            row = order[first + done - 1]
            for i in range(width):
                pending[top, i] = rows[row, i]
            carries = done if done < terms else 0  # the last term completes every sum
            while top and not carries & 1:
                for i in range(width):
                    pending[top - 1, i] += pending[top, i]
                top, carries = top - 1, carries >> 1
        if terms:
            for i in range(width):
                out[place, i] = pending[0, i]


@sums.scatter_sum.backend("fused")
def scatter_sum(rows: Tensor, index: Tensor, count: int) -> Tensor:
    fits = rows.ndim == 2 and index.shape == rows.shape[:1] and index.dtype == torch.int64
    if not (are_float32(rows) and fits and index.is_cpu and rows.numel()):
        return NotImplemented  # type: ignore[no-any-return]
    places = array(index)
    if places.min() < 0 or places.max() >= count:
        return NotImplemented  # type: ignore[no-any-return]
    out = rows.new_zeros((count, rows.shape[1]))
    in_parallel(_sum_groups, count, rows.numel(), array(rows), *_grouped(places, count), array(out))
    return out
