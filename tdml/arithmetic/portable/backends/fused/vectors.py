"""Vector code that is written as LLVM's instructions, for loops that numba would not vectorise."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

Value = Any
I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()

FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
"""Of the processor that numba compiles for, such as "+avx2"."""


class Code:
    """Addresses are integers that count bytes, and nothing checks them."""

    def __init__(self, builder: Any) -> None:
        self.emit = builder

    def offset(self, address: Value, *terms: tuple[Value | int, Value | int]) -> Value:
        """`address`, plus the product of each pair."""
        for pair in terms:
            factors = (I64(each) if isinstance(each, int) else each for each in pair)
            address = self.emit.add(address, self.emit.mul(*factors))
        return address

    def load(self, address: Value, kind: Any, lanes: int = 0, skip: Value | int = 0) -> Value:
        """A number or a vector, `skip` numbers on from `address`."""
        loaded = ir.VectorType(kind, lanes) if lanes else kind
        return self.emit.load(self._pointer(address, kind, skip, loaded), align=4)

    def store(self, vector: Value, address: Value, skip: Value | int = 0) -> None:
        place = self._pointer(address, vector.type.element, skip, vector.type)
        self.emit.store(vector, place, align=4)

    def prefetch(self, address: Value) -> None:
        place = self.emit.inttoptr(address, cgutils.voidptr_t)
        self.call("llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(3), I32(1))

    def splat(self, number: Value, lanes: int) -> Value:
        empty = ir.VectorType(number.type, lanes)(ir.Undefined)
        first = self.emit.insert_element(empty, number, I32(0))
        return self.shuffle(first, first, [0] * lanes)

    def shuffle(self, first: Value, second: Value, places: Sequence[int]) -> Value:
        return self.emit.shuffle_vector(first, second, ir.VectorType(I32, len(places))(places))

    def convert(self, instruction: str, vector: Value, kind: Any) -> Value:
        return getattr(self.emit, instruction)(vector, ir.VectorType(kind, vector.type.count))

    def call(self, name: str, result: Any, *args: Value) -> Value:
        signature = ir.FunctionType(result, [each.type for each in args])
        function = cgutils.get_or_insert_function(self.emit.module, signature, name)
        return self.emit.call(function, args)

    def variable(self, start: Value) -> Value:
        place = cgutils.alloca_once(self.emit, start.type)
        self.emit.store(start, place)
        return place

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        bounds = (I64(each) if isinstance(each, int) else each for each in (start, stop, step))
        with cgutils.for_range_slice(self.emit, *bounds) as (index, _):
            yield index

    def _pointer(self, address: Value, kind: Any, skip: Value | int, target: Any) -> Value:
        start = self.emit.inttoptr(address, kind.as_pointer())
        moved = self.emit.gep(start, [I64(skip) if isinstance(skip, int) else skip])
        return self.emit.bitcast(moved, target.as_pointer())


def generated(write: Callable[..., None]) -> Callable[..., None]:
    """Let compiled loops call `write(code, *args)` as `write(*args)`, and so run what it writes.

    It is given each integer as an int64, and each array as its address.
    """

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def plain(kind: Any, value: Value) -> Value:
            if isinstance(kind, types.Array):
                return builder.ptrtoint(context.make_array(kind)(context, builder, value).data, I64)
            wide = types.float64 if isinstance(kind, types.Float) else types.int64
            return context.cast(builder, value, kind, wide)

        values = cgutils.unpack_tuple(builder, args[0])
        write(Code(builder), *map(plain, signature.args[0], values))

    def typed(typing: Any, *args: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(args)), lower

    result: Callable[..., None] = intrinsic(typed)
    return result


def _typed_pointer(typing: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.instance_type)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), lower


pointer: Callable[..., Any] = intrinsic(_typed_pointer)
"""In a compiled loop, `pointer(address, np.float32)[index]` is a value there."""
