"""Convolutions with one channel and one filter in each group, in float64, along the channels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.images import grids
from tdml.arithmetic.portable.backends.fused.support import Array, array, compiled, in_parallel
from tdml.arithmetic.portable.backends.fused.sweeps import (
    Frame,
    Sweep,
    forward_plan,
    have_shapes,
    pixels_of,
    transposed_plan,
)
from tdml.arithmetic.portable.definition import convolutions
from tdml.arithmetic.portable.definition.convolutions import Geometry
from tdml.arithmetic.portable.definition.products import finish, magnitude_bits, quantise

_FEWEST_CHANNELS = 4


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
    rest = steps * array(tap_steps), added, array(out, len(x), -1, geometry.groups)
    args = pixels, scales, frame, sweeps, array(taps), *rest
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
        parts.append(sums := np.zeros((geometry.taps, channels)))
        framed, bare = np.zeros((frame.pixels, channels)), np.empty(y.shape[1:])
        for n in range(start, stop):
            _round(x[n], x_scales, frame.row_starts, framed)
            _round(y[n], y_scales, sweep.targets[:1], bare)
            _correlate(framed, bare, sweep.starts, sweep.offsets, sums)

    in_parallel(add_samples, samples, y.size * geometry.taps // 4)
    sums, *steps = map(torch.from_numpy, (np.sum(parts, 0), y_steps, x_steps))
    return finish(sums, steps[0], steps[1], None).T.reshape(geometry.weight_shape)


def _is_depthwise(geometry: Geometry) -> bool:
    return geometry.channels == geometry.filters == geometry.groups >= _FEWEST_CHANNELS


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
    framed = np.zeros((frame.pixels, x.shape[2]))
    for n in range(start, stop):
        _round(x[n], scales[n], frame.row_starts, framed)
        for sweep in sweeps:
            _sweep(framed, *sweep, taps, steps[n], bias, out[n])


@compiled
def _round(x: Array, scales: Array, row_starts: Array, framed: Array) -> None:
    """A value that is not finite becomes zero, since its step is NaN."""
    width = len(x) // len(row_starts)
    for row in range(len(row_starts)):
        for column in range(width):
            source, target = np.uint64(row * width + column), np.uint64(row_starts[row] + column)
            for c in range(len(scales)):
                whole = np.rint(x[source, c] * scales[c])
                framed[target, c] = whole if abs(whole) < np.float32(np.inf) else np.float32(0)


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
    sums = np.zeros(len(bias))
    for i in range(len(starts)):
        for j in range(len(used)):
            pixel, tap = np.uint64(starts[i] + offsets[j]), np.uint64(used[j])
            for c in range(len(sums)):
                sums[c] += framed[pixel, c] * taps[tap, c]
        target = np.uint64(targets[i])
        for c in range(len(sums)):
            out[target, c] = np.float32(sums[c] * steps[c]) + np.float32(0) + bias[c]
            sums[c] = 0


@compiled
def _correlate(framed: Array, map_: Array, starts: Array, offsets: Array, sums: Array) -> None:
    for i in range(len(starts)):
        for tap in range(len(offsets)):
            pixel = np.uint64(starts[i] + offsets[tap])
            for c in range(sums.shape[1]):
                sums[tap, c] += framed[pixel, c] * map_[i, c]
