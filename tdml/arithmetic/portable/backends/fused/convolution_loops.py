"""The compiled loops of direct convolutions: which tiles are added when, and the last rounding."""

import numpy as np

from tdml.arithmetic.portable.backends.fused import tiles
from tdml.arithmetic.portable.backends.fused.images import Layout
from tdml.arithmetic.portable.backends.fused.lanes import LANES, first_lanes, store_finished
from tdml.arithmetic.portable.backends.fused.panels import LINES, ROW_BYTES, STEP_BYTES
from tdml.arithmetic.portable.backends.fused.support import Array, compiled, inlined
from tdml.arithmetic.portable.backends.fused.vectors import (
    DOUBLE,
    FLOAT,
    I64,
    Code,
    Value,
    generated,
)

ROWS = 8
_add_narrow, _add_wide = (tiles.tile(ROWS, width, tables=True) for width in (LANES, LINES))
_BLOCK_ROWS, _BLOCK_PAIRS = 64, 120
"""Their sums, and so many pairs of a panel, stay in the first cache."""


@compiled
def sweep_rows(
    words: Array,
    steps: Array,
    layout: Layout,
    starts: Array,
    pairs: Array,
    panels: Array,
    first_pair: int,
    panel_pairs: int,
    magnitude: int,
    bias: Array,
    targets: Array,
    out: Array,
    start: int,
    stop: int,
) -> None:
    """A row is one pixel of a sweep, in one sample."""
    groups, (_, pixels, channels) = len(panels), out.shape
    size, sums = channels // groups, _zeros(_BLOCK_ROWS * LINES)
    rows, samples = np.zeros(_BLOCK_ROWS, np.int32), np.empty(_BLOCK_ROWS, np.int64)
    places = np.empty(_BLOCK_ROWS, np.int64)
    for top in range(start, stop, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, stop - top)
        n, pixel = divmod(top, len(starts))
        for row in range(count):
            rows[row] = n * layout.sample + starts[pixel] * layout.pixel
            samples[row], places[row] = n * groups, (n * pixels + targets[pixel]) * channels
            n, pixel = (n, pixel + 1) if pixel + 1 < len(starts) else (n + 1, 0)
        rows[count:] = rows[0]
        for group in range(groups):
            left = _address(words) + 4 * group * layout.group
            for side in range(0, size, LINES):
                panel = _address(panels[group, side // LINES])
                width = LINES if size - side > LANES else LANES
                for first in range(0, len(pairs), _BLOCK_PAIRS):
                    right = panel + STEP_BYTES + (first_pair + first) * ROW_BYTES
                    block = pairs[first : first + _BLOCK_PAIRS]
                    strides = layout.plane, panel_pairs * LINES, np.int64(LINES)
                    _add(sums, width, left, rows, count, block, right, strides, magnitude)
                for lane in range(0, width, LANES):
                    channel = group * size + side + lane
                    by_row = count, _address(steps) + 8 * group, samples, places
                    by_column = size - side - lane, panel + 8 * lane, bias[channel:]
                    _finish(sums[lane:], width, *by_row, *by_column, _address(out) + 4 * channel)
                sums[count * width : -(-count // ROWS) * ROWS * width] = 0  # a tile's spare rows


@compiled
def correlate(
    image: Array,
    channel_steps: Array,
    left: Layout,
    map_: Array,
    filter_steps: Array,
    right: Layout,
    all_rows: Array,
    pairs: Array,
    magnitude: int,
    out: Array,
    start: int,
    stop: int,
) -> None:
    """`out[group, filter, row]`, for some tiles of rows. A row is a tap and a channel."""
    (groups, filters, terms), width = out.shape, right.pixel
    top, height = start * ROWS, (stop - start) * ROWS
    count, panels = min(height, terms - top), -(-filters // LINES)
    rows, row_steps = np.zeros(height, np.int32), np.empty(count)
    for row in range(count):
        rows[row] = all_rows[top + row]
    for group in range(groups):
        sums, words = _zeros(panels * height * width), _address(image) + 4 * group * left.group
        for first in range(0, len(pairs), _BLOCK_PAIRS):
            block, strides = pairs[first : first + _BLOCK_PAIRS], (left.plane, right.plane, width)
            for panel in range(panels):
                skip = group * right.group + panel * right.panel + first * width
                part, lines = sums[panel * height * width :], _address(map_) + 4 * skip
                _add(part, width, words, rows, count, block, lines, strides, magnitude)
        for row in range(count):
            row_steps[row] = channel_steps[group, (top + row) % channel_steps.shape[1]]
        for low in range(0, count, _BLOCK_ROWS):
            steps = row_steps[low : low + _BLOCK_ROWS]
            for column in range(filters):
                wholes = sums[(column // LINES * height + low) * width + column % LINES :]
                result, step = out[group, column, top + low :], filter_steps[group, column]
                for row in range(len(steps)):
                    whole = wholes[np.uint64(row * width)]
                    result[row] = np.float32(whole * step * steps[row]) + np.float32(0)


@compiled
def _add(
    sums: Array,
    width: int,
    left: int,
    rows: Array,
    count: int,
    pairs: Array,
    right: int,
    strides: tuple[int, int, int],
    magnitude: int,
) -> None:
    """Whole tiles, so `rows` goes on past `count`. The strides: both planes', and the right's."""
    bits, (left_plane, right_plane, stride) = tiles.plane_bits(magnitude), strides
    for plane in range(tiles.plane_count(magnitude)):
        words, lines = left + 4 * plane * left_plane, right + 4 * plane * right_plane
        rest = pairs, lines, stride, len(pairs), bits, tiles.plane_weight(plane, magnitude)
        for row in range(0, count, ROWS):
            part, places = _address(sums) + 8 * row * width, _address(rows) + 4 * row
            if width == LINES:
                _add_wide(part, words, places, *rest)
            else:
                _add_narrow(part, words, places, *rest)


@inlined
def _address(values: Array) -> int:
    return np.int64(values.ctypes.data)  # type: ignore[return-value]


@inlined
def _zeros(count: int) -> Array:
    """Float64s that start on a cache line."""
    values = np.zeros(count + 8)
    return values[-_address(values) // 8 % 8 :]


@generated
def _finish(
    code: Code,
    sums: Value,
    width: Value,
    count: Value,
    steps: Value,
    step_places: Value,
    places: Value,
    lanes: Value,
    column_steps: Value,
    bias: Value,
    target: Value,
) -> None:
    """Round some lanes of each row into its place, and leave the sums zero."""
    emit, mask = code.emit, first_lanes(code, lanes)
    across, added = code.load(column_steps, DOUBLE, LANES), code.load(bias, FLOAT, LANES)
    with code.loop(0, count) as row:
        wholes = code.load(sums, DOUBLE, LANES, emit.mul(row, width))
        code.store(wholes.type(None), sums, emit.mul(row, width))
        step = code.load(steps, DOUBLE, skip=code.load(step_places, I64, skip=row))
        scaled = emit.fmul(emit.fmul(wholes, code.splat(step, LANES)), across)
        place = code.offset(target, (code.load(places, I64, skip=row), 4))
        store_finished(code, scaled, added, place, mask)
