"""Functions of float32 values that are worked out in float64, and rounded once at the end."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.functions import (
    LOG2_E,
    examples,
    half_turns,
    horner,
    sin_pi,
)
from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel

LN2, LOG10_2 = 0.6931471805599453, 0.3010299956639812
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(12, -1, -1))
_LOG_SERIES = tuple(2 / (2 * k + 1) for k in range(9, -1, -1))
_ATAN_SERIES = tuple((-1) ** k / (2 * k + 1) for k in range(13, -1, -1))
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_LINEAR_BELOW = 2.0**-13
"""Below it sinh, asinh and atanh round to their argument, and their formulas lose digits."""


def pairs() -> Iterator[tuple[Any, ...]]:
    edges = edge_values()
    yield noise(200, scale=9), noise(200, seed=1, scale=9)
    yield edges[:, None], torch.cat([edges, torch.tensor([2.0, 3.0, -3.0])])


def wide_exp2(t: Tensor) -> Tensor:
    """Of float64 values. It stays between 2**-1000 and 2**1000."""
    clamped = t.clamp(-1000, 1000)
    n = clamped.round()
    power = n.long().add_(1023).bitwise_left_shift_(52).view(torch.float64)
    return horner(clamped.sub_(n).mul_(LN2), _EXP_SERIES).mul_(power)


def wide_log2(x: Tensor) -> Tensor:
    """Of float64 values that are not denormal."""
    bits = x.view(torch.int64) - _ROOT_HALF_BITS
    mantissa = ((bits & (2**52 - 1)) + _ROOT_HALF_BITS).view(torch.float64)
    s = (mantissa - 1) / (mantissa + 1)
    y = horner(s * s, _LOG_SERIES).mul_(s).mul_(LOG2_E).add_((bits >> 52).double())
    y.masked_fill_(x == 0, -math.inf).masked_fill_(x == math.inf, math.inf)
    return y.masked_fill_(~(x >= 0), math.nan)


def _wide_sqrt(x: Tensor) -> Tensor:
    """PyTorch's own differs in the last bit."""
    return wide_exp2(wide_log2(x).mul_(0.5))


def _is_negative(x: Tensor) -> Tensor:
    """True for -0 too, and false for NaN."""
    return (x < 0) | (x.reciprocal() < 0)


def _odd(x: Tensor, of_size: Tensor) -> Tensor:
    y = of_size.float()
    return torch.where(x.abs() < _LINEAR_BELOW, x, torch.where(x < 0, -y, y))


@kernel(examples, "ca1675a191186787")
def exp2(x: Tensor) -> Tensor:
    return wide_exp2(x.double()).float()


@kernel(examples, "235f2c14bc8fd0d5")
def log2(x: Tensor) -> Tensor:
    return wide_log2(x.double()).float()


def log10(x: Tensor) -> Tensor:
    return wide_log2(x.double()).mul_(LOG10_2).float()


@kernel(pairs, "3885fc2436415f84")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    """With the special cases of C's `pow`."""
    size = base.abs()
    y = wide_exp2(wide_log2(size.double()) * exponent.double()).float()
    whole, half = exponent == exponent.floor(), exponent.double() * 0.5
    y = torch.where(_is_negative(base) & whole & (half != half.floor()), -y, y)
    y.masked_fill_((base < 0) & (size < math.inf) & ~whole, math.nan)
    return y.masked_fill_((exponent == 0) | (base == 1) | ((size == 1) & exponent.isinf()), 1)


def tan(x: Tensor) -> Tensor:
    t = half_turns(x)
    return torch.where(x == 0, x, (sin_pi(t) / sin_pi(t + 0.5)).float())


def sinh(x: Tensor) -> Tensor:
    rising = wide_exp2(x.double().abs_().mul_(LOG2_E))
    return _odd(x, (rising - rising.reciprocal()).mul_(0.5))


def cosh(x: Tensor) -> Tensor:
    rising = wide_exp2(x.double().abs_().mul_(LOG2_E))
    return (rising + rising.reciprocal()).mul_(0.5).float()


def asinh(x: Tensor) -> Tensor:
    size = x.double().abs_()
    return _odd(x, wide_log2(_wide_sqrt((size * size).add_(1)).add_(size)).mul_(LN2))


def acosh(x: Tensor) -> Tensor:
    wide = x.double()
    y = wide_log2(_wide_sqrt((wide * wide).sub_(1)).add_(wide)).mul_(LN2).float()
    return y.masked_fill_(x < 1, math.nan)


def atanh(x: Tensor) -> Tensor:
    size = x.double().abs_()
    return _odd(x, wide_log2((size + 1) / (1 - size)).mul_(LN2 / 2))


def hypot(a: Tensor, b: Tensor) -> Tensor:
    u, v = a.double(), b.double()
    return _wide_sqrt(u * u + v * v).float().masked_fill_(a.isinf() | b.isinf(), math.inf)


@kernel(pairs, "b398c5dfb9af72b0")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """With the special cases of C's `atan2`. The arguments may be float64."""
    rise, run = y.double().abs(), x.double().abs()
    steep = rise > run
    ratio = torch.where(steep, run, rise) / torch.where(steep, rise, run)
    ratio = torch.where(rise == run, (rise > 0).double(), ratio)
    far = ratio > 0.4142135623730951  # the tangent of pi / 8
    t = torch.where(far, (ratio - 1) / (ratio + 1), ratio)
    angle = horner(t * t, _ATAN_SERIES).mul_(t)
    angle = torch.where(far, angle + math.pi / 4, angle)
    angle = torch.where(steep, math.pi / 2 - angle, angle)
    angle = torch.where(_is_negative(x), math.pi - angle, angle).float()
    return torch.where(_is_negative(y), -angle, angle)


def atan(x: Tensor) -> Tensor:
    return atan2(x, x.new_ones(()))


def asin(x: Tensor) -> Tensor:
    return atan2(x, _other_side(x))


def acos(x: Tensor) -> Tensor:
    return atan2(_other_side(x), x)


def _other_side(x: Tensor) -> Tensor:
    wide = x.double()
    return _wide_sqrt(1 - wide * wide)


@kernel(pairs, "52a515cb4a7d1c3c")
def fmod(a: Tensor, b: Tensor) -> Tensor:
    """It is exact. PyTorch's float32 kernel fails where the quotient overflows."""
    rest = torch.fmod(a.double().abs_(), b.double().abs_()).abs_().float()
    return torch.where(_is_negative(a), -rest, rest)
