"""Quantises 32 rows or columns of a matrix into the words that a tile reads.

A panel holds the float64 step of each of those lines, and then `words[plane, pair, line]`.
"""

from typing import NamedTuple

import numpy as np

from tdml.arithmetic.portable.backends.fused.support import inlined
from tdml.arithmetic.portable.backends.fused.tiles import plane_bits, plane_count
from tdml.arithmetic.portable.backends.fused.vectors import (
    FLOAT,
    I32,
    Code,
    Value,
    generated,
    pointer,
)
from tdml.arithmetic.portable.definition.products import LEAST_EXPONENT

LINES = 32
STEP_BYTES, ROW_BYTES = 8 * LINES, 4 * LINES

_BLOCK = 16
_ROWS_AHEAD = 16
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
"""Adding it rounds a float32 to a whole number, which is then in the sum's low bits."""


class Operand(NamedTuple):
    """A stack of stacks of float32 matrices. Strides count values."""

    address: int
    lines: int
    terms: int
    line_stride: int
    term_stride: int
    stack: int
    """The matrices in each inner stack."""
    outer_stride: int
    inner_stride: int


def scratch_bytes(terms: int) -> int:
    return (terms + 2) * ROW_BYTES


@inlined
def grid(largest: int, magnitude: int) -> tuple[int, int]:
    """From the bits of a line's largest size, those of its float32 scale and its float64 step."""
    field = largest >> 23
    power = min(max(field, LEAST_EXPONENT), 254) - 126 - magnitude
    return (127 - power) << 23, (1023 + power) << 52 if field < 255 else 0x7FF8 << 48


@inlined
def pack(
    operand: Operand, matrix: int, first: int, magnitude: int, scratch: int, panel: int
) -> None:
    """The lines from `first` on. Those past the last are zeros, as is a term that fills a pair."""
    outer, inner = divmod(matrix, operand.stack)
    skip = outer * operand.outer_stride + inner * operand.inner_stride + first * operand.line_stride
    values, pairs = scratch + ROW_BYTES, (operand.terms + 1) // 2
    _gather(operand, operand.address + 4 * skip, min(LINES, operand.lines - first), values)
    _find_largest(values, operand.terms, scratch)
    scales, steps = pointer(scratch, np.int32), pointer(panel, np.int64)
    for line in range(LINES):
        scales[line], steps[line] = grid(scales[line], magnitude)
    if plane_count(magnitude) == 1:
        _round(values, pairs, scratch, panel + STEP_BYTES)
    else:
        _round_and_split(values, pairs, scratch, panel + STEP_BYTES, plane_bits(magnitude))


@inlined
def _gather(operand: Operand, source: int, lines: int, target: int) -> None:
    """Copy to `target[term, line]`."""
    terms, by_line, by_term = operand.terms, operand.line_stride, operand.term_stride
    _clear(target, terms if lines == LINES else 0, terms + 1)
    done_lines = done_terms = 0
    if by_line == 1 and lines == LINES:
        done_lines, done_terms = lines, terms
        _copy(source, by_term, terms, target)
    elif by_term == 1:
        done_lines, done_terms = lines - lines % _BLOCK, terms - terms % _BLOCK
        for line in range(0, done_lines, _BLOCK):
            _transpose(source + 4 * line * by_line, by_line, done_terms, target + 4 * line)
    given, gathered = pointer(source, np.float32), pointer(target, np.float32)
    for term in range(done_terms if done_lines == lines else 0, terms):
        for line in range(done_lines if term < done_terms else 0, lines):
            gathered[term * LINES + line] = given[term * by_term + line * by_line]


@generated
def _clear(code: Code, target: Value, start: Value, stop: Value) -> None:
    with code.loop(start, stop) as term:
        code.store(code.splat(FLOAT(0), LINES), code.offset(target, (term, ROW_BYTES)))


@generated
def _copy(code: Code, source: Value, stride: Value, terms: Value, target: Value) -> None:
    with code.loop(0, terms) as term:
        row = code.offset(source, (code.emit.mul(term, stride), 4))
        for half in (0, 1):
            code.prefetch(code.offset(row, (stride, 4 * _ROWS_AHEAD), (half, 64)))
        code.store(code.load(row, FLOAT, LINES), code.offset(target, (term, ROW_BYTES)))


@generated
def _transpose(code: Code, source: Value, stride: Value, terms: Value, target: Value) -> None:
    half = _BLOCK // 2
    zips = [[start + n // 2 + n % 2 * _BLOCK for n in range(_BLOCK)] for start in (0, half)]
    with code.loop(0, terms, _BLOCK) as term:
        lines = (code.offset(source, (stride, 4 * line)) for line in range(_BLOCK))
        block = [code.load(line, FLOAT, _BLOCK, term) for line in lines]
        for _ in range(_BLOCK.bit_length() - 1):
            block = [code.shuffle(block[n], block[n + half], z) for n in range(half) for z in zips]
        for number, row in enumerate(block):
            code.store(row, code.offset(target, (term, ROW_BYTES)), number * LINES)


@generated
def _find_largest(code: Code, values: Value, terms: Value, target: Value) -> None:
    """As bits, which order magnitudes as their values do, with NaN above them all."""
    emit = code.emit
    largest = code.variable(code.splat(I32(0), LINES))
    with code.loop(0, terms) as term:
        row = code.load(code.offset(values, (term, ROW_BYTES)), I32, LINES)
        sizes = emit.and_(row, row.type(0x7FFFFFFF))
        emit.store(
            code.call(f"llvm.smax.v{LINES}i32", row.type, emit.load(largest), sizes), largest
        )
    code.store(emit.load(largest), target)


def rounded(code: Code, values: Value, scales: Value) -> Value:
    """A vector of whole numbers, as int32s."""
    total = code.emit.fadd(code.emit.fmul(values, scales), values.type(_ROUNDER))
    bits = code.convert("bitcast", total, I32)
    return code.emit.sub(bits, bits.type(_ROUNDER_BITS))


def parts(code: Code, whole: Value, bits: Value) -> tuple[Value, Value, Value]:
    """Its part in each of three planes. `bits` is `plane_bits`."""
    emit, one = code.emit, whole.type(1)
    shift = code.splat(emit.trunc(bits, I32), whole.type.count)
    high = emit.ashr(emit.add(whole, emit.shl(one, emit.sub(shift, one))), shift)
    low = emit.sub(whole, emit.shl(high, shift))
    return high, emit.add(high, low), low


def paired(code: Code, even: Value, odd: Value) -> Value:
    """A vector of words."""
    emit = code.emit
    return emit.or_(emit.and_(even, even.type(0xFFFF)), emit.shl(odd, odd.type(16)))


def _rounded_pair(code: Code, values: Value, pair: Value, scales: Value) -> list[Value]:
    rows = code.offset(values, (pair, 2 * ROW_BYTES))
    return [rounded(code, code.load(rows, FLOAT, LINES, skip), scales) for skip in (0, LINES)]


@generated
def _round(code: Code, values: Value, pairs: Value, scales: Value, target: Value) -> None:
    scales = code.load(scales, FLOAT, LINES)
    with code.loop(0, pairs) as pair:
        words = paired(code, *_rounded_pair(code, values, pair, scales))
        code.store(words, code.offset(target, (pair, ROW_BYTES)))


@generated
def _round_and_split(
    code: Code, values: Value, pairs: Value, scales: Value, target: Value, bits: Value
) -> None:
    scales = code.load(scales, FLOAT, LINES)
    with code.loop(0, pairs) as pair:
        even, odd = (parts(code, each, bits) for each in _rounded_pair(code, values, pair, scales))
        for plane in range(3):
            place = code.offset(target, (pair, ROW_BYTES), (pairs, plane * ROW_BYTES))
            code.store(paired(code, even[plane], odd[plane]), place)
