"""Exact sums of products of whole numbers, a tile at a time, by x86's 16-bit dot products.

A word is an int32 that holds two neighbouring terms of a sum as int16s, and one instruction
multiplies twice as many of those as of float32s. Numbers of more than 13 bits are split into three
planes: high parts, sums of both parts, and low parts. Their three products give the whole one, as
in Karatsuba's method.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from tdml.arithmetic.portable.backends.fused.support import inlined
from tdml.arithmetic.portable.backends.fused.vectors import (
    DOUBLE,
    FEATURES,
    I16,
    I32,
    I64,
    Code,
    Value,
    generated,
)

AVAILABLE = "+avx2" in FEATURES
"""Otherwise no loop that uses a tile may be called: LLVM would end the process."""
MOST_PAIRS = 1 << 19
"""In one call of a tile."""
WIDEST_PLANE = 13

_WIDE = "+avx512bw" in FEATURES
_LANES, _ACCUMULATORS = (16, 16) if _WIDE else (8, 8)
_ACCUMULATES = ("+avx512vnni" if _WIDE else "+avxvnni") in FEATURES


@inlined
def plane_count(magnitude: int) -> int:
    return 1 if magnitude <= WIDEST_PLANE else 3


@inlined
def plane_bits(magnitude: int) -> int:
    """No number in a plane exceeds 2**this. It is also where a number is split."""
    return magnitude if magnitude <= WIDEST_PLANE else magnitude // 2 + 1


@inlined
def plane_weight(plane: int, magnitude: int) -> float:
    """Added in the planes' order, no partial sum is larger than the whole sum can be."""
    if magnitude <= WIDEST_PLANE:
        return 1.0
    base = float(1 << plane_bits(magnitude))
    return base * (base - 1) if plane == 0 else base if plane == 1 else 1 - base


def tile(rows: int, columns: int, *, tables: bool = False) -> Callable[..., None]:
    """`add(sums, left, by_row, by_pair, right, right_stride, pairs, bits, weight)`, for loops.

    To the float64 `sums[r, c]`, in C order, it adds `weight` times the sum over `p < pairs` of
    the dot product of the words `left[r * by_row + p * by_pair]` and `right[p * right_stride + c]`.
    With `tables`, the first is `left[by_row[r] + by_pair[p]]`, and both tables are int32.
    Memory is given as arrays or addresses, and `bits` is `plane_bits`.

    `columns` is 16 or a multiple of 32, and `rows` a power of two. 8 by 32 is the fastest.
    """
    return generated(partial(_write_tile, rows, columns, tables))


def _write_tile(
    rows: int,
    columns: int,
    tables: bool,
    code: Code,
    sums: Value,
    left: Value,
    by_row: Value,
    by_pair: Value,
    right: Value,
    right_stride: Value,
    pairs: Value,
    bits: Value,
    weight: Value,
) -> None:
    emit, vectors = code.emit, min(columns // _LANES, 2)
    height = min(rows, _ACCUMULATORS // vectors)
    zeros = ir.VectorType(I32, _LANES)(None)

    def place(by: Value, index: Value) -> Value:
        return emit.sext(code.load(by, I32, skip=index), I64) if tables else emit.mul(by, index)

    # So many pairs fit in an int32, beside the 16 bits that a carry leaves there.
    run = emit.sub(emit.lshr(I64(1 << 30), emit.add(bits, bits)), I64(1))
    with code.loop(0, columns, vectors * _LANES) as column, code.loop(0, rows, height) as top:
        starts = [
            code.offset(left, (place(by_row, emit.add(top, I64(row))), 4)) for row in range(height)
        ]
        cells = [(row, vector) for row in range(height) for vector in range(vectors)]
        low, high = ({cell: code.variable(zeros) for cell in cells} for _ in range(2))
        with code.loop(0, pairs, run) as first:
            stop = code.call("llvm.smin.i64", I64, emit.add(first, run), pairs)
            with code.loop(first, stop) as pair:
                line = code.offset(right, (emit.mul(pair, right_stride), 4), (column, 4))
                across = [code.load(line, I32, _LANES, n * _LANES) for n in range(vectors)]
                skip = place(by_pair, pair)
                for row, start in enumerate(starts):
                    word = code.splat(code.load(start, I32, skip=skip), _LANES)
                    for vector, words in enumerate(across):
                        total = low[row, vector]
                        emit.store(_add_dots(code, emit.load(total), word, words), total)
            with emit.if_then(emit.icmp_signed("<", stop, pairs)):
                for cell in cells:
                    _carry(code, low[cell], high[cell])
        corner = code.offset(sums, (top, columns * 8), (column, 8))
        with emit.if_else(emit.icmp_signed(">", pairs, run)) as branches:
            for branch, carries in zip(branches, (high, {}), strict=True):
                with branch:
                    for cell in cells:
                        target = code.offset(corner, (cell[0], columns * 8), (cell[1], _LANES * 8))
                        _add_weighted(code, target, low[cell], carries.get(cell), weight)


def _add_dots(code: Code, total: Value, first: Value, second: Value) -> Value:
    if _ACCUMULATES:
        return code.call(
            f"llvm.x86.avx512.vpdpwssd.{_LANES * 32}", total.type, total, first, second
        )
    halves = (code.emit.bitcast(each, ir.VectorType(I16, 2 * _LANES)) for each in (first, second))
    name = "llvm.x86.avx512.pmaddw.d.512" if _WIDE else "llvm.x86.avx2.pmadd.wd"
    return code.emit.add(total, code.call(name, total.type, *halves))


def _carry(code: Code, low: Value, high: Value) -> None:
    emit = code.emit
    total = emit.load(low)
    emit.store(emit.add(emit.load(high), emit.ashr(total, total.type(16))), high)
    emit.store(emit.and_(total, total.type(0xFFFF)), low)


def _add_weighted(code: Code, target: Value, low: Value, high: Value, weight: Value) -> None:
    """Every step is exact, so it may be fused or not."""
    total = code.convert("sitofp", code.emit.load(low), DOUBLE)
    multiply_add = partial(code.call, f"llvm.fmuladd.v{_LANES}f64", total.type)
    if high is not None:
        carries = code.convert("sitofp", code.emit.load(high), DOUBLE)
        total = multiply_add(carries, total.type(65536.0), total)
    before = code.load(target, DOUBLE, _LANES)
    code.store(multiply_add(total, code.splat(weight, _LANES), before), target)
