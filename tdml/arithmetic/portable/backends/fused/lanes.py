"""Vectors of 16 channels, of which only the first few may exist."""

from llvmlite import ir

from tdml.arithmetic.portable.backends.fused.vectors import FLOAT, I32, I64, Code, Value

LANES = 16


def first_lanes(code: Code, count: Value) -> Value:
    """A mask. No memory is touched outside it."""
    least = code.call("llvm.smin.i64", I64, count, I64(LANES))
    numbers = ir.VectorType(I32, LANES)(list(range(LANES)))
    return code.emit.icmp_signed("<", numbers, code.splat(code.emit.trunc(least, I32), LANES))


def load_lanes(code: Code, address: Value, mask: Value) -> Value:
    """Float32s, and zeros outside the mask."""
    kind = ir.VectorType(FLOAT, LANES)
    place = code.emit.inttoptr(address, kind.as_pointer())
    return code.call(f"llvm.masked.load.v{LANES}f32.p0", kind, place, I32(4), mask, kind(None))


def store_lanes(code: Code, vector: Value, address: Value, mask: Value) -> None:
    """Of float32s or int32s."""
    floats = code.convert("bitcast", vector, FLOAT)
    place = code.emit.inttoptr(address, floats.type.as_pointer())
    code.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), floats, place, I32(4), mask)


def store_finished(code: Code, exact: Value, bias: Value, address: Value, mask: Value) -> None:
    """Float64 sums of products, rounded as the definition's `finish` does."""
    rounded = code.emit.fadd(code.convert("fptrunc", exact, FLOAT), bias.type(0.0))
    store_lanes(code, code.emit.fadd(rounded, bias), address, mask)
