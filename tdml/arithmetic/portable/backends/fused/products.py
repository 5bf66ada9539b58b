"""Matrix products by 16-bit tiles, with the quantising and the final rounding done in the cache.

The operand with fewer lines is packed whole. The other is packed a few panels at a time, and each
of those is used up while it is in the cache.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused import tiles
from tdml.arithmetic.portable.backends.fused.panels import (
    LINES,
    ROW_BYTES,
    STEP_BYTES,
    Operand,
    pack,
    scratch_bytes,
)
from tdml.arithmetic.portable.backends.fused.support import (
    are_float32,
    compiled,
    in_parallel,
    inlined,
)
from tdml.arithmetic.portable.backends.fused.vectors import (
    DOUBLE,
    FLOAT,
    Code,
    Value,
    generated,
    pointer,
)
from tdml.arithmetic.portable.definition.products import (
    extreme_examples,
    magnitude_bits,
    matmul,
)

_ROWS = 8
_add_products = tiles.tile(_ROWS, LINES)
_BLOCK_PAIRS = 128
"""So many of a panel's stay in the first cache while the rows of another pass by."""
_HELD_BYTES, _HELD_PANELS = 1 << 19, 4
_SUM_BYTES = 8 * LINES * LINES
_SPARE_BYTES = 1 << 20
_NO_BIAS = torch.zeros(LINES, dtype=torch.float32, device="cpu")


class _Plan(NamedTuple):
    magnitude: int
    panel_bytes: int
    packed: int
    """The address of the smaller operand's panels."""
    held: int
    """How many of the other's there are at a time."""
    streams_rows: int
    result: int
    bias: int
    bias_stride: int


@matmul.backend("fused", examples=extreme_examples)
def _matmul(left: Tensor, right: Tensor, bias: Tensor | None, bits: int) -> Any:
    if not (tiles.AVAILABLE and _are_sound(left, right, bias)):
        return NotImplemented
    *stack, height, terms = left.shape
    count, width, magnitude = math.prod(stack), right.shape[-1], magnitude_bits(bits, terms)
    panel_bytes = _panel_bytes(terms, magnitude)
    fewer, more = (-(-lines // LINES) * count for lines in sorted((height, width)))
    if fewer * panel_bytes > 8 * count * terms * (height + width) + _SPARE_BYTES:
        return NotImplemented  # mostly padding, which would take more memory than float64 does
    if len(stack) > 2:
        left, right = left.flatten(0, -3), right.flatten(0, -3)
    rows, columns = _operand(left, -2, -1), _operand(right, -1, -2)
    streamed, whole = (rows, columns) if height >= width else (columns, rows)
    result, panels = left.new_empty((*stack, height, width)), _packed(whole, count, magnitude)
    added = _NO_BIAS if bias is None else bias.contiguous()
    plan = _Plan(
        magnitude,
        panel_bytes,
        panels.data_ptr(),
        max(1, min(_HELD_PANELS, _HELD_BYTES // panel_bytes)),
        int(height >= width),
        result.data_ptr(),
        added.data_ptr(),
        int(bias is not None),
    )
    work = more * (LINES * terms // 2 + panel_bytes * whole.lines // 256)
    in_parallel(_multiply_some, more, work, streamed, whole, plan)
    return result


def _are_sound(left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    """Whether the loops would read only these tensors' memory, and find their values there."""
    if not are_float32(left, right, bias) or not 2 <= left.ndim == right.ndim:
        return False
    *stack, terms, width = right.shape
    return (
        left.shape == (*stack, left.shape[-2], terms)
        and (bias is None or bias.shape == (width,))
        and all(
            x is None or (x.numel() and x.data_ptr() and not x.is_neg())
            for x in (left, right, bias)
        )
    )


def _operand(x: Tensor, lines: int, terms: int) -> Operand:
    shape, strides = (1, *x.shape), (0, 0, *x.stride())
    return Operand(
        x.data_ptr(),
        shape[lines],
        shape[terms],
        strides[lines],
        strides[terms],
        shape[-3],
        strides[-4],
        strides[-3],
    )


def _memory(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.uint8, device="cpu")


def _panel_bytes(terms: int, magnitude: int) -> int:
    planes = 1 if magnitude <= tiles.WIDEST_PLANE else 3
    return STEP_BYTES + planes * ((terms + 1) // 2) * ROW_BYTES


def packed(matrices: Tensor, magnitude: int) -> Tensor:
    """The bytes `[matrix, panel]` of float32 `[matrix, line, term]`, which has values."""
    return _packed(_operand(matrices, -2, -1), len(matrices), magnitude)


def _packed(operand: Operand, count: int, magnitude: int) -> Tensor:
    each, size = -(-operand.lines // LINES), _panel_bytes(operand.terms, magnitude)
    panels, work = _memory(count, each, size), count * each * LINES * operand.terms // 2
    in_parallel(_pack_some, count * each, work, operand, magnitude, size, panels.data_ptr())
    return panels


def _pack_some(
    operand: Operand, magnitude: int, size: int, panels: int, start: int, stop: int
) -> None:
    scratch = _memory(scratch_bytes(operand.terms))
    _pack(operand, magnitude, size, scratch.data_ptr(), panels + start * size, start, stop)


def _multiply_some(streamed: Operand, whole: Operand, plan: _Plan, start: int, stop: int) -> None:
    own = _memory(_SUM_BYTES + plan.held * plan.panel_bytes + scratch_bytes(whole.terms))
    _multiply(streamed, whole, plan, own.data_ptr(), start, stop)


@compiled
def _pack(
    operand: Operand, magnitude: int, size: int, scratch: int, target: int, start: int, stop: int
) -> None:
    for number in range(start, stop):
        matrix, panel = divmod(number, _panels_in(operand))
        pack(operand, matrix, panel * LINES, magnitude, scratch, target + (number - start) * size)


@inlined
def _panels_in(operand: Operand) -> int:
    return (operand.lines + LINES - 1) // LINES


@compiled
def _multiply(
    streamed: Operand, whole: Operand, plan: _Plan, sums: int, start: int, stop: int
) -> None:
    held, size = sums + _SUM_BYTES, plan.panel_bytes
    height, width = (
        (streamed.lines, whole.lines) if plan.streams_rows else (whole.lines, streamed.lines)
    )
    while start < stop:
        matrix, first = divmod(start, _panels_in(streamed))
        count = min(plan.held, stop - start, _panels_in(streamed) - first)
        _pack(streamed, plan.magnitude, size, held + plan.held * size, held, start, start + count)
        for other in range(_panels_in(whole)):
            for own in range(count):
                left, top = held + own * size, (first + own) * LINES
                right, side = (
                    plan.packed + (matrix * _panels_in(whole) + other) * size,
                    other * LINES,
                )
                if not plan.streams_rows:
                    left, top, right, side = right, side, left, top
                rows, columns = min(LINES, height - top), min(LINES, width - side)
                target = plan.result + 4 * ((matrix * height + top) * width + side)
                bias = plan.bias + 4 * side * plan.bias_stride
                _prepare(sums, target, width, rows)
                _sum_panels(sums, left, right, rows, (whole.terms + 1) // 2, plan.magnitude)
                if columns == LINES:
                    _finish(sums, left, right, bias, target, width, rows)
                else:
                    _finish_edge(sums, left, right, bias, target, width, rows, columns)
        start += count


@inlined
def _sum_panels(sums: int, left: int, right: int, rows: int, pairs: int, magnitude: int) -> None:
    bits = tiles.plane_bits(magnitude)
    for first in range(0, pairs, _BLOCK_PAIRS):
        count = min(_BLOCK_PAIRS, pairs - first)
        for plane in range(tiles.plane_count(magnitude)):
            skip = STEP_BYTES + (plane * pairs + first) * ROW_BYTES
            weight = tiles.plane_weight(plane, magnitude)
            for row in range(0, rows, _ROWS):
                part, words = sums + 8 * LINES * row, left + skip + 4 * row
                _add_products(part, words, 1, LINES, right + skip, LINES, count, bits, weight)


@generated
def _prepare(code: Code, sums: Value, target: Value, width: Value, rows: Value) -> None:
    with code.loop(0, LINES) as row:
        code.store(code.splat(DOUBLE(0), LINES), code.offset(sums, (row, 8 * LINES)))
    with code.loop(0, rows) as row:
        for half in (0, 1):
            code.prefetch(code.offset(target, (code.emit.mul(row, width), 4), (half, 64)))


@generated
def _finish(
    code: Code,
    sums: Value,
    left: Value,
    right: Value,
    bias: Value,
    target: Value,
    width: Value,
    rows: Value,
) -> None:
    emit, steps, added = code.emit, code.load(right, DOUBLE, LINES), code.load(bias, FLOAT, LINES)
    with code.loop(0, rows) as row:
        whole = code.load(code.offset(sums, (row, 8 * LINES)), DOUBLE, LINES)
        step = code.splat(code.load(left, DOUBLE, skip=row), LINES)
        rounded = code.convert("fptrunc", emit.fmul(emit.fmul(whole, step), steps), FLOAT)
        result = emit.fadd(emit.fadd(rounded, added.type(0.0)), added)
        code.store(result, target, emit.mul(row, width))


@inlined
def _finish_edge(
    sums: int, left: int, right: int, bias: int, target: int, width: int, rows: int, columns: int
) -> None:
    wholes, added = pointer(sums, np.float64), pointer(bias, np.float32)
    row_steps, steps = pointer(left, np.float64), pointer(right, np.float64)
    result = pointer(target, np.float32)
    for row in range(rows):
        for column in range(columns):
            rounded = np.float32(wholes[row * LINES + column] * row_steps[row] * steps[column])
            result[row * width + column] = rounded + np.float32(0) + added[column]
