"""How a job computes: with PyTorch's own kernels, or with ones that give the same bits anywhere."""

from functools import cache

from tdml.arithmetic.base import Arithmetic
from tdml.arithmetic.native import NATIVE
from tdml.core import FormatError

PORTABLE_BITS = {"portable": 20, "portable-fast": 14}
NAMES = (NATIVE.name, *PORTABLE_BITS)

__all__ = ["NAMES", "NATIVE", "PORTABLE_BITS", "Arithmetic", "arithmetic_named"]


@cache
def arithmetic_named(name: str) -> Arithmetic:
    if name == NATIVE.name:
        return NATIVE
    if name not in PORTABLE_BITS:
        raise FormatError(f"Unknown arithmetic {name[:40]!r}. Choose one of: {', '.join(NAMES)}.")
    from tdml.arithmetic.portable.arithmetic import Portable  # a native job needs none of it

    return Portable(name, PORTABLE_BITS[name])
