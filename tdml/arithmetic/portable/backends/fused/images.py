"""Quantises a batch of images into the words that a tile reads, with zeros for any padding."""

from typing import NamedTuple

import numpy as np
import torch

from tdml.arithmetic.portable.backends.fused.lanes import LANES, first_lanes, load_lanes
from tdml.arithmetic.portable.backends.fused.panels import LINES, grid, paired, parts, rounded
from tdml.arithmetic.portable.backends.fused.support import Array, compiled, in_parallel
from tdml.arithmetic.portable.backends.fused.sweeps import Frame
from tdml.arithmetic.portable.backends.fused.tiles import plane_bits, plane_count
from tdml.arithmetic.portable.backends.fused.vectors import (
    FLOAT,
    I16,
    I32,
    I64,
    Code,
    Value,
    generated,
)

_BLOCK_PIXELS = 64


class Layout(NamedTuple):
    """The strides of some words. A sample is a pair of samples, where those share words."""

    plane: int
    group: int
    panel: int
    """From one panel's channels to the next's."""
    sample: int
    pixel: int


def framed(samples: int, groups: int, frame: Frame, words: int) -> Layout:
    """With so many words in a pixel. Some are spare after each sample, for lanes that spill."""
    sample = frame.pixels * words + LANES
    return Layout(groups * samples * sample, samples * sample, LINES, sample, words)


def grids(x: Array, groups: int, magnitude: int, by_sample: bool) -> tuple[Array, Array]:
    """The float32 scales and float64 steps of `x[sample, pixel, channel]`.

    They are by sample and group, or else by group and channel.
    """
    largest = np.zeros((len(x), x.shape[2] + LANES), np.int32)
    in_parallel(_find_largest, len(x), x.size, x, largest)
    by_group = largest[:, :-LANES].reshape(len(x), groups, -1)
    scales, steps = _grids(by_group.max(2 if by_sample else 0), magnitude)
    return scales.view(np.float32), steps.view(np.float64)


def quantise(
    x: Array, frame: Frame, groups: int, magnitude: int, by_sample: bool, layout: Layout
) -> tuple[Array, Array]:
    """The words, and their `grids`' steps.

    With steps by sample, a word holds two channels. Otherwise it holds two samples.
    """
    scales, steps = grids(x, groups, magnitude, by_sample)
    size = layout.plane * plane_count.py_func(magnitude)  # type: ignore[attr-defined]
    # Unlike NumPy's, PyTorch's memory starts on a cache line.
    words = torch.empty(size, dtype=torch.int32, device="cpu").numpy()
    if frame.pixels > x.shape[1]:
        words.fill(0)
    count = len(x) if by_sample else (len(x) + 1) // 2
    args = x, frame.row_starts, scales.view(np.int32), by_sample, magnitude, words, layout
    in_parallel(_quantise, count, 2 * x.size, *args)
    return words, steps


@compiled
def _find_largest(x: Array, largest: Array, start: int, stop: int) -> None:
    _, pixels, channels = x.shape
    for n in range(start, stop):
        for first in range(0, pixels, _BLOCK_PIXELS):
            count = min(_BLOCK_PIXELS, pixels - first)
            for c in range(0, channels, LANES):
                _raise_largest(x[n, first, c:], count, channels, channels - c, largest[n, c:])


@compiled
def _grids(largest: Array, magnitude: int) -> tuple[Array, Array]:
    scales, steps = np.empty(largest.shape, np.int32), np.empty(largest.shape, np.int64)
    for i in range(largest.shape[0]):
        for j in range(largest.shape[1]):
            scales[i, j], steps[i, j] = grid(largest[i, j], magnitude)
    return scales, steps


@compiled
def _quantise(
    x: Array,
    row_starts: Array,
    scales: Array,
    by_sample: bool,
    magnitude: int,
    words: Array,
    layout: Layout,
    start: int,
    stop: int,
) -> None:
    samples, pixels, channels = x.shape
    groups, width = scales.shape[1 if by_sample else 0], pixels // len(row_starts)
    size, bits = channels // groups, plane_bits(magnitude) if plane_count(magnitude) > 1 else 0
    for n in range(start, stop):
        for row in range(len(row_starts)):
            place = n * layout.sample + row_starts[row] * layout.pixel
            for group in range(groups):
                # Backwards, since the last lanes of a pixel spill into the next.
                for c in range((size - 1) // LANES * LANES, -1, -LANES):
                    skip = c // 2 if by_sample else c // LINES * layout.panel + c % LINES
                    target = np.int64(words.ctypes.data) + 4 * (group * layout.group + place + skip)
                    value = ((n if by_sample else 2 * n) * pixels + row * width) * channels
                    source = np.int64(x.ctypes.data) + 4 * (value + group * size + c)
                    run = (
                        source,
                        width,
                        channels,
                        size - c,
                        target,
                        layout.pixel,
                        layout.plane,
                        bits,
                    )
                    if by_sample:
                        _round_pixels(*run, scales[n, group])
                    else:
                        partner = pixels * channels if 2 * n + 1 < samples else 0
                        _round_pixels(*run, scales[group, c:], partner)


@generated
def _raise_largest(
    code: Code, source: Value, count: Value, stride: Value, lanes: Value, target: Value
) -> None:
    """As bits, which order magnitudes as their values do, with NaN above them all."""
    emit, mask = code.emit, first_lanes(code, lanes)
    largest = code.variable(code.load(target, I32, LANES))
    with code.loop(0, count) as pixel:
        values = load_lanes(code, code.offset(source, (emit.mul(pixel, stride), 4)), mask)
        bits = code.convert("bitcast", values, I32)
        sizes = emit.and_(bits, bits.type(0x7FFFFFFF))
        larger = code.call(f"llvm.smax.v{LANES}i32", bits.type, emit.load(largest), sizes)
        emit.store(larger, largest)
    code.store(emit.load(largest), target)


@generated
def _round_pixels(
    code: Code,
    source: Value,
    count: Value,
    source_stride: Value,
    lanes: Value,
    target: Value,
    target_stride: Value,
    plane_stride: Value,
    bits: Value,
    scales: Value,
    partner: Value | None = None,
) -> None:
    """Some channels of a row of pixels, in one plane if `bits` is 0.

    `partner` is the distance to the sample that shares their words, or 0 if there is none.
    """
    emit, mask = code.emit, first_lanes(code, lanes)
    sources = [(source, mask)]
    if partner is None:
        scales = code.convert("bitcast", code.splat(emit.trunc(scales, I32), LANES), FLOAT)
    else:
        scales, present = load_lanes(code, scales, mask), emit.icmp_signed("!=", partner, I64(0))
        sources.append(
            (code.offset(source, (partner, 4)), emit.select(present, mask, mask.type(0)))
        )

    def write(split: bool) -> None:
        with code.loop(0, count) as pixel:
            skip = emit.mul(pixel, source_stride), 4
            loaded = [load_lanes(code, code.offset(start, skip), lanes) for start, lanes in sources]
            wholes = [rounded(code, values, scales) for values in loaded]
            planes = [parts(code, whole, bits) if split else [whole] for whole in wholes]
            for plane, halves in enumerate(zip(*planes, strict=True)):
                place = emit.mul(pixel, target_stride), 4
                address = code.offset(target, place, (plane_stride, 4 * plane))
                if partner is None:
                    code.store(code.convert("trunc", halves[0], I16), address)
                else:
                    code.store(paired(code, *halves), address)

    with emit.if_else(emit.icmp_signed("!=", bits, I64(0))) as branches:
        for branch, split in zip(branches, (True, False), strict=True):
            with branch:
                write(split)
