"""The definition's functions of one float32, for use inside compiled loops. None branches."""

import numpy as np

from tdml.arithmetic.portable.backends.fused.support import inlined
from tdml.arithmetic.portable.definition import functions

F32 = np.float32

ZERO, HALF, ONE, TWO, INF, NAN = map(F32, (0, 0.5, 1, 2, np.inf, np.nan))
_LN2_HIGH, _LN2_LOW = F32(functions.LN2_HIGH), F32(functions.LN2_LOW)
_LOG2_E = F32(functions.LOG2_E)
_EXP_LEAST, _EXP_MOST = map(F32, functions.EXP_RANGE)
_EXP_SERIES = tuple(map(F32, functions.EXP_SERIES))
_LOG_SERIES = tuple(map(F32, functions.LOG_SERIES))
_TANH_SERIES = tuple(map(F32, functions.TANH_SERIES))
_ERF_SERIES = tuple(map(F32, functions.ERF_SERIES))
_ERF_TAIL = tuple(map(F32, functions.ERF_TAIL))
_ROOT_HALF_BITS = functions.ROOT_HALF_BITS
_ROUNDER = F32(1.5 * 2**23)
"""Adding it leaves a whole number in the low bits. A cast of NaN would be undefined."""


@inlined
def bits_of(x: F32) -> np.int32:
    return F32(x).view(np.int32)


@inlined
def from_bits(bits: int) -> F32:
    return np.int32(bits).view(F32)


@inlined
def horner(x: F32, coefficients: tuple[F32, ...]) -> F32:
    total = coefficients[0]
    for place in range(1, len(coefficients)):
        total = total * x + coefficients[place]
    return total


@inlined
def sqrt(x: F32) -> F32:
    return F32(np.sqrt(x))


@inlined
def exp(x: F32) -> F32:
    clamped = _EXP_LEAST if x < _EXP_LEAST else x
    clamped = _EXP_MOST if clamped > _EXP_MOST else clamped
    shifted = clamped * _LOG2_E + _ROUNDER
    n = shifted - _ROUNDER
    rest = clamped - n * _LN2_HIGH - n * _LN2_LOW
    whole = np.int32(bits_of(shifted) - bits_of(_ROUNDER))
    half = np.int32(whole >> 1)
    y = horner(rest, _EXP_SERIES) * from_bits((half + 127) << 23)
    y = y * from_bits((whole - half + 127) << 23)
    return ZERO if x < _EXP_LEAST else y


@inlined
def log(x: F32) -> F32:
    denormal = x < F32(2.0**-126)
    bits = np.int32(bits_of(x * F32(2.0**24) if denormal else x) - _ROOT_HALF_BITS)
    exponent = F32(np.int32(bits >> 23)) - (F32(24) if denormal else ZERO)
    mantissa = from_bits((bits & 0x7FFFFF) + _ROOT_HALF_BITS)
    s = (mantissa - ONE) / (mantissa + ONE)
    y = horner(s * s, _LOG_SERIES) * s + exponent * _LN2_LOW + exponent * _LN2_HIGH
    y = -INF if x == ZERO else y
    y = INF if x == INF else y
    return y if x >= ZERO else NAN


@inlined
def sigmoid(x: F32) -> F32:
    return F32(ONE / (exp(-x) + ONE))


@inlined
def tanh(x: F32) -> F32:
    size = abs(x)
    twice = size * TWO
    far = ONE - ONE / (exp(F32(40) if twice > F32(40) else twice) + ONE) * TWO
    near = horner(x * x, _TANH_SERIES) * x
    far = -far if x < ZERO else far
    return F32(near if size < F32(0.3) else far)


@inlined
def erf(x: F32) -> F32:
    size, square = abs(x), x * x
    t = ONE / (size * F32(0.3275911) + ONE)
    far = ONE - horner(t, _ERF_TAIL) * t * exp(-square)
    near = horner(square, _ERF_SERIES) * x * F32(1.1283791670955126)
    far = -far if x < ZERO else far
    return F32(near if size < HALF else far)
