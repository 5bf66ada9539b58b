"""Functions of Python floats. The C library's differ in the last bit from one machine to the next.

`+ - * /` and `math.sqrt` are correctly rounded everywhere, and need nothing from here.
"""

import math
from collections.abc import Iterable
from decimal import ROUND_HALF_EVEN, Context, Decimal
from functools import lru_cache

# The decimal standard has `ln` and `exp` correctly rounded, and so leaves a library no choice.
_DECIMAL = Context(prec=40, rounding=ROUND_HALF_EVEN, Emin=-9999, Emax=9999, clamp=0, traps=[])
_COSINE_TERMS = 14


def total(values: Iterable[float]) -> float:
    """From left to right. Python's `sum` is that until 3.11, and compensated from 3.12 on."""
    result = 0.0
    for value in values:
        result += value
    return result


def whole_power(base: float, exponent: int) -> float:
    """By squaring, from the exponent's lowest bit up. The exponent is not negative."""
    result = 1.0
    while exponent > 0:
        if exponent & 1:
            result *= base
        base, exponent = base * base, exponent >> 1
    return result


@lru_cache(maxsize=256)
def power(base: float, exponent: float) -> float:
    """exp(exponent * ln(base)), each step to 40 digits. It is NaN where that is no real number."""
    if exponent == 0 or base == 1:
        return 1.0
    if base < 0:
        sign = math.nan if exponent % 1 else 1 - 2 * (exponent % 2)
        return sign * power(-base, exponent)
    logarithm = _DECIMAL.ln(Decimal.from_float(base))
    return float(_DECIMAL.exp(_DECIMAL.multiply(Decimal.from_float(exponent), logarithm)))


def log(x: float) -> float:
    return float(_DECIMAL.ln(Decimal.from_float(x)))


def cos_pi(turn: float) -> float:
    """cos(pi * turn), from its Taylor series in the first quadrant."""
    turn = abs(turn) % 2
    turn = min(turn, 2 - turn)
    angle = min(turn, 1 - turn) * math.pi
    square, result = angle * angle, 1.0
    for term in range(_COSINE_TERMS, 0, -1):
        result = 1 - result * square / (2 * term * (2 * term - 1))
    return result if turn <= 0.5 else -result
