"""Padding, and the operators that cut a tensor into windows or fold them back."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.windows import Axis, Terms, numbered
from tdml.arithmetic.portable.dtypes import as_number
from tdml.arithmetic.portable.operators.rearranging import bounded_step
from tdml.arithmetic.portable.operators.windows import (
    Sizes,
    batched,
    per_axis,
    sliding_axes,
    through,
)
from tdml.arithmetic.portable.table import exact, implements

exact("pixel_shuffle pixel_unshuffle channel_shuffle")


@implements("constant_pad_nd")
def constant_pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    return torch.constant_pad_nd(x, pad, as_number(value, x.dtype))


@implements("pad")
def pad(
    x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    if mode == "constant":
        return constant_pad(x, pad, 0 if value is None else value)
    if mode not in ("reflect", "replicate", "circular") or value or len(pad) not in (2, 4, 6):
        raise ValueError(f"It cannot pad by {list(pad)} in mode {mode!r} with the value {value}.")
    sizes = batched(x, len(pad) // 2).shape[2:]
    tables = [_padded(*each, mode) for each in zip(sizes, pad[-2::-2], pad[::-2], strict=True)]
    return through(x, tables, copies=True)


@lru_cache(maxsize=64)
def _padded(size: int, before: int, after: int, mode: str) -> Terms:
    """A negative amount crops."""
    kept = size + min(before, 0) + min(after, 0)
    most = {"reflect": size - 1, "circular": kept}.get(mode, math.inf)
    if max(before, after) > most or size + before + after < 1:
        raise ValueError(f"{size} values cannot be padded by {before, after} in mode {mode!r}.")
    places = numbered(before + size + after) - before
    if mode == "reflect":
        places = size - 1 - abs(size - 1 - abs(places))
    elif mode == "circular":
        places = (places + min(before, 0)) % kept - min(before, 0)
    return Terms.of(size, places.clip(0, size - 1)[:, None])


@implements("unfold")
def unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Windows that overlap are copies: threads would race to write through a view of them."""
    step = bounded_step(x, step)
    windows = x.unfold(dimension, size, step)
    if step >= size:
        return windows
    x, dim = x.movedim(dimension, -1), dimension % x.ndim
    axis = Axis(x.shape[-1], windows.shape[dim], size, step, 0, 1)
    taps = through(x, [_unfolded(axis)], copies=True)
    return torch.unflatten(taps, -1, (-1, size)).movedim(-2, dim)


@implements("im2col")
def im2col(x: Tensor, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    rows, columns = sliding_axes(batched(x, 2).shape[2:], kernel_size, stride, padding, dilation)
    taps = through(x, [_unfolded(rows), _unfolded(columns)])
    taps = torch.unflatten(taps.unflatten(-1, (-1, columns.taps)), -3, (-1, rows.taps))
    return taps.movedim((-4, -2), (-2, -1)).flatten(-2).flatten(-4, -2)


@implements("col2im")
def col2im(
    x: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes,
    padding: Sizes,
    stride: Sizes,
) -> Tensor:
    sizes = per_axis("output size", output_size, 2)
    rows, columns = sliding_axes(sizes, kernel_size, stride, padding, dilation)
    _, values, windows = batched(x, 1).shape
    if values % (rows.taps * columns.taps) or windows != rows.windows * columns.windows:
        raise ValueError(
            f"Its input has the shape {tuple(x.shape)}, and must hold "
            f"{rows.windows * columns.windows} windows of {rows.taps * columns.taps} taps."
        )
    taps = x.unflatten(-2, (-1, rows.taps, columns.taps)).unflatten(-1, (rows.windows, -1))
    taps = taps.movedim((-2, -1), (-4, -2)).flatten(-2).flatten(-3, -2)
    return through(taps, [_unfolded(rows).transposed, _unfolded(columns).transposed])


@lru_cache(maxsize=64)
def _unfolded(axis: Axis) -> Terms:
    """An output for each tap of each window."""
    return Terms.of(axis.size, axis.places().reshape(-1, 1))
