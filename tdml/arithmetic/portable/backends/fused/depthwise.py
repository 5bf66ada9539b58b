"""Convolutions with one channel and one filter in each group, in float64, along the channels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.images import grids
from tdml.arithmetic.portable.backends.fused.lanes import (
    LANES,
    first_lanes,
    load_lanes,
    store_finished,
)
from tdml.arithmetic.portable.backends.fused.support import (
    Array,
    array,
    compiled,
    have_shapes,
    in_parallel,
)
from tdml.arithmetic.portable.backends.fused.sweeps import (
    Frame,
    Sweep,
    forward_plan,
    pixels_of,
    transposed_plan,
)
from tdml.arithmetic.portable.backends.fused.vectors import (
    DOUBLE,
    FLOAT,
    I64,
    Code,
    Value,
    generated,
)
from tdml.arithmetic.portable.definition import convolutions
from tdml.arithmetic.portable.definition.convolutions import Geometry
from tdml.arithmetic.portable.definition.products import finish, magnitude_bits, quantise

_FEWEST_CHANNELS = 4
_BLOCK_PIXELS = 32


def _convolve(
    transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, bits: int
) -> Any:
    given, made = geometry.image_shape(len(x)), geometry.map_shape(len(x))
    if transposed:
        given, made = made, given
    shapes = given, geometry.weight_shape, (geometry.groups,)
    if not (_is_depthwise(geometry) and have_shapes((x, weight, bias), shapes)):
        return NotImplemented
    frame, sweeps = (transposed_plan if transposed else forward_plan)(geometry.axes)
    magnitude, pixels = magnitude_bits(bits, geometry.taps), pixels_of(x)
    scales, steps = grids(pixels, geometry.groups, magnitude, True)
    taps, tap_steps = quantise(weight.flatten(1).T, 0, magnitude)
    out = x.new_empty((len(x), *made[2:], geometry.groups))
    added = np.zeros(geometry.groups, np.float32) if bias is None else array(bias)
    rest = _whole_vectors(steps * array(tap_steps)), added, array(out, len(x), -1, geometry.groups)
    args = pixels, scales, frame, sweeps, _whole_vectors(array(taps)), *rest
    in_parallel(_sweep_samples, len(x), out.numel() * geometry.taps // 4, *args)
    return out.movedim(-1, 1)


convolutions.convolve.backend("fused")(partial(_convolve, False))
convolutions.convolve_transposed.backend("fused")(partial(_convolve, True))


@convolutions.weight_gradient.backend("fused")
def _weight_gradient(image: Tensor, map_: Tensor, geometry: Geometry, bits: int) -> Any:
    samples, channels = len(image), geometry.groups
    shapes = geometry.image_shape(samples), geometry.map_shape(samples)
    if not (_is_depthwise(geometry) and have_shapes((image, map_), shapes)):
        return NotImplemented
    frame, (sweep,) = forward_plan(geometry.axes)
    magnitude = magnitude_bits(bits, samples * len(sweep.starts))
    x, y = pixels_of(image), pixels_of(map_)
    (x_scales, x_steps), (y_scales, y_steps) = (
        (each.reshape(-1) for each in grids(pixels, channels, magnitude, False))
        for pixels in (x, y)
    )
    parts: list[Array] = []

    def add_samples(start: int, stop: int) -> None:
        parts.append(sums := _whole_vectors(np.zeros((geometry.taps, channels))))
        framed, bare = (
            np.zeros((n, sums.shape[1]), np.float32) for n in (frame.pixels, y.shape[1])
        )
        for n in range(start, stop):
            _round(x[n], x_scales, frame.row_starts, framed)
            _round(y[n], y_scales, sweep.targets[:1], bare)
            _correlate(framed, bare, sweep.starts, sweep.offsets, sums)

    in_parallel(add_samples, samples, y.size * geometry.taps // 4)
    sums, *steps = map(torch.from_numpy, (np.sum(parts, 0)[:, :channels], y_steps, x_steps))
    return finish(sums, steps[0], steps[1], None).T.reshape(geometry.weight_shape)


def _is_depthwise(geometry: Geometry) -> bool:
    return geometry.channels == geometry.filters == geometry.groups >= _FEWEST_CHANNELS


def _whole_vectors(matrix: Array) -> Array:
    """With columns of zeros added."""
    rows, columns = matrix.shape
    padded = np.zeros((rows, columns + -columns % LANES))
    padded[:, :columns] = matrix
    return padded


def _sweep_samples(
    x: Array,
    scales: Array,
    frame: Frame,
    sweeps: Sequence[Sweep],
    taps: Array,
    steps: Array,
    bias: Array,
    out: Array,
    start: int,
    stop: int,
) -> None:
    framed = np.zeros((frame.pixels, taps.shape[1]), np.float32)
    for n in range(start, stop):
        _round(x[n], scales[n], frame.row_starts, framed)
        for sweep in sweeps:
            _sweep(framed, *sweep, taps, steps[n], bias, out[n])


@compiled
def _round(x: Array, scales: Array, row_starts: Array, framed: Array) -> None:
    width = len(x) // len(row_starts)
    for row in range(len(row_starts)):
        for column in range(width):
            source, target = np.uint64(row * width + column), np.uint64(row_starts[row] + column)
            for c in range(len(scales)):
                framed[target, c] = np.rint(x[source, c] * scales[c])


@compiled
def _sweep(
    framed: Array,
    targets: Array,
    starts: Array,
    used: Array,
    offsets: Array,
    taps: Array,
    steps: Array,
    bias: Array,
    out: Array,
) -> None:
    stride, channels = framed.shape[1], len(bias)
    for first in range(0, len(starts), _BLOCK_PIXELS):
        pixels = starts[first:], targets[first:], min(_BLOCK_PIXELS, len(starts) - first)
        for c in range(0, channels, LANES):
            terms = framed[0, c:], taps[0, c:], stride, used, offsets, len(used)
            _sum_taps(*pixels, *terms, steps[c:], bias[c:], out[0, c:], channels, channels - c)


@compiled
def _correlate(framed: Array, map_: Array, starts: Array, offsets: Array, sums: Array) -> None:
    stride = framed.shape[1]
    for first in range(0, len(starts), _BLOCK_PIXELS):
        pixels = starts[first:], min(_BLOCK_PIXELS, len(starts) - first)
        for c in range(0, stride, LANES):
            for tap in range(len(offsets)):
                _sum_pixels(
                    *pixels, framed[offsets[tap], c:], map_[first, c:], stride, sums[tap, c:]
                )


def _wide(code: Code, wholes: Value, pixel: Value, stride: Value) -> Value:
    values = code.load(wholes, FLOAT, LANES, code.emit.mul(pixel, stride))
    return code.convert("fpext", values, DOUBLE)


def _add_product(code: Code, total: Value, first: Value, second: Value) -> None:
    """It is exact, so it may be fused or not."""
    terms = first, second, code.emit.load(total)
    code.emit.store(code.call(f"llvm.fmuladd.v{LANES}f64", first.type, *terms), total)


@generated
def _sum_taps(
    code: Code,
    starts: Value,
    targets: Value,
    pixels: Value,
    framed: Value,
    taps: Value,
    stride: Value,
    used: Value,
    offsets: Value,
    terms: Value,
    steps: Value,
    bias: Value,
    out: Value,
    out_stride: Value,
    lanes: Value,
) -> None:
    emit, mask = code.emit, first_lanes(code, lanes)
    steps, bias = code.load(steps, DOUBLE, LANES), load_lanes(code, bias, mask)
    with code.loop(0, pixels) as i:
        start, target = (code.load(table, I64, skip=i) for table in (starts, targets))
        total = code.variable(steps.type(None))
        with code.loop(0, terms) as j:
            tap, offset = (code.load(table, I64, skip=j) for table in (used, offsets))
            weights = code.load(taps, DOUBLE, LANES, emit.mul(tap, stride))
            _add_product(code, total, _wide(code, framed, emit.add(start, offset), stride), weights)
        place = code.offset(out, (emit.mul(target, out_stride), 4))
        store_finished(code, emit.fmul(emit.load(total), steps), bias, place, mask)


@generated
def _sum_pixels(
    code: Code, starts: Value, pixels: Value, framed: Value, map_: Value, stride: Value, sums: Value
) -> None:
    total = code.variable(code.load(sums, DOUBLE, LANES))
    with code.loop(0, pixels) as i:
        values = _wide(code, framed, code.load(starts, I64, skip=i), stride)
        _add_product(code, total, values, _wide(code, map_, i, stride))
    code.store(code.emit.load(total), sums)
