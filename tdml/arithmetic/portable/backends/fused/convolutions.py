"""Direct convolutions by 16-bit tiles. Two tables of places stand in for the unfolded image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused import tiles
from tdml.arithmetic.portable.backends.fused.convolution_loops import ROWS, correlate, sweep_rows
from tdml.arithmetic.portable.backends.fused.images import Layout, framed, quantise
from tdml.arithmetic.portable.backends.fused.lanes import LANES
from tdml.arithmetic.portable.backends.fused.panels import LINES
from tdml.arithmetic.portable.backends.fused.products import packed
from tdml.arithmetic.portable.backends.fused.support import Array, array, have_shapes, in_parallel
from tdml.arithmetic.portable.backends.fused.sweeps import (
    Frame,
    Sweep,
    forward_plan,
    pixels_of,
    transposed_plan,
)
from tdml.arithmetic.portable.definition import convolutions
from tdml.arithmetic.portable.definition.convolutions import Geometry, hard_examples
from tdml.arithmetic.portable.definition.products import magnitude_bits

_MOST_WORDS = 2**31 - 1
_FEWEST_COLUMNS = 2
"""In each of several groups. With fewer, a tile is nearly all padding."""
_PRODUCTS_PER_VALUE = 64
"""So many take about as long as a simple loop takes for one value."""


@convolutions.convolve.backend("fused", examples=lambda: hard_examples("image weight"))
def _convolve(
    image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, bits: int
) -> Any:
    samples, groups = len(image), geometry.groups
    shapes = geometry.image_shape(samples), geometry.weight_shape, (geometry.filters,)
    if not (_suits(groups, geometry.filters) and have_shapes((image, weight, bias), shapes)):
        return NotImplemented
    filters = _in_pairs(weight.movedim(1, -1), -1).flatten(1).unflatten(0, (groups, -1))
    magnitude = magnitude_bits(bits, weight.shape[1] * geometry.taps)
    plan = forward_plan(geometry.axes)
    return _sweep(image, filters, bias, *plan, geometry.map_shape(samples), magnitude)


@convolutions.convolve_transposed.backend("fused", examples=lambda: hard_examples("map weight"))
def _convolve_transposed(
    map_: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, bits: int
) -> Any:
    samples, groups = len(map_), geometry.groups
    shapes = geometry.map_shape(samples), geometry.weight_shape, (geometry.channels,)
    if not (_suits(groups, geometry.channels) and have_shapes((map_, weight, bias), shapes)):
        return NotImplemented
    frame, sweeps = transposed_plan(geometry.axes)
    by_tap = weight.flatten(2).unflatten(0, (groups, -1)).permute(0, 3, 1, 2)
    if len(sweeps) > 1:
        by_tap = by_tap[:, torch.from_numpy(np.concatenate([sweep.taps for sweep in sweeps]))]
    filters = _in_pairs(by_tap, -2).flatten(1, 2).mT
    magnitude = magnitude_bits(bits, geometry.filters // groups * geometry.taps)
    return _sweep(map_, filters, bias, frame, sweeps, geometry.image_shape(samples), magnitude)


@convolutions.weight_gradient.backend("fused", examples=lambda: hard_examples("image map"))
def _weight_gradient(image: Tensor, map_: Tensor, geometry: Geometry, bits: int) -> Any:
    samples, groups, channels = len(image), geometry.groups, geometry.weight_shape[1]
    shapes = geometry.image_shape(samples), geometry.map_shape(samples)
    if not (_suits(groups, geometry.filters) and have_shapes((image, map_), shapes)):
        return NotImplemented
    frame, (sweep,) = forward_plan(geometry.axes)
    couples, windows, filters = (samples + 1) // 2, len(sweep.starts), geometry.filters // groups
    left = framed(couples, groups, frame, channels)
    if left.group > _MOST_WORDS:
        return NotImplemented
    width, panels = LINES if filters > LANES else LANES, -(-filters // LINES)
    panel = couples * windows * width
    right = Layout(groups * panels * panel, panels * panel, panel, windows * width, width)
    bare, magnitude = Frame(windows, sweep.targets[:1]), magnitude_bits(bits, samples * windows)
    out = image.new_empty((geometry.filters, *geometry.weight_shape[2:], channels))
    rows = _places(sweep.offsets * channels, np.arange(channels))
    in_parallel(
        correlate,
        -(-len(rows) // ROWS),
        couples * windows * out.numel() // _PRODUCTS_PER_VALUE,
        *quantise(pixels_of(image), frame, groups, magnitude, False, left),
        left,
        *quantise(pixels_of(map_), bare, groups, magnitude, False, right),
        right,
        rows,
        _places(np.arange(couples) * left.sample, sweep.starts * channels),
        magnitude,
        array(out, groups, filters, -1),
    )
    return out.movedim(-1, 1)


def _suits(groups: int, columns: int) -> bool:
    return tiles.AVAILABLE and (groups == 1 or columns >= groups * _FEWEST_COLUMNS)


def _in_pairs(weight: Tensor, dim: int) -> Tensor:
    """With a zero added if the dimension, which counts from the end, is odd."""
    if weight.shape[dim] % 2 == 0:
        return weight
    return torch.constant_pad_nd(weight, [*[0, 0] * (-dim - 1), 0, 1])


def _places(outer: Array, inner: Array) -> Array:
    return np.add.outer(outer.astype(np.int32), inner.astype(np.int32)).reshape(-1)


def _sweep(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    frame: Frame,
    sweeps: Sequence[Sweep],
    shape: tuple[int, ...],
    magnitude: int,
) -> Any:
    """`filters` is (group, result's channel, term), with terms by sweep, tap and channel of `x`."""
    groups, terms = len(filters), filters.shape[-1]
    layout = framed(len(x), groups, frame, (x.shape[1] // groups + 1) // 2)
    if layout.group > _MOST_WORDS:
        return NotImplemented
    words, steps = quantise(pixels_of(x), frame, groups, magnitude, True, layout)
    panels, first = packed(filters, magnitude).numpy(), 0
    out = x.new_empty((shape[0], *shape[2:], shape[1]))
    added = np.zeros(shape[1] + LANES, np.float32)
    if bias is not None:
        added[:-LANES] = array(bias)
    for sweep in sweeps:
        pairs = _places(sweep.offsets * layout.pixel, np.arange(layout.pixel))
        rows = len(x) * len(sweep.starts)
        work = rows * shape[1] * math.ceil((len(pairs) + 1) / _PRODUCTS_PER_VALUE)
        args = words, steps, layout, sweep.starts, pairs, panels, first, terms // 2, magnitude
        in_parallel(
            sweep_rows, rows, work, *args, added, sweep.targets, array(out, len(x), -1, shape[1])
        )
        first += len(pairs)
    return out.movedim(-1, 1)
