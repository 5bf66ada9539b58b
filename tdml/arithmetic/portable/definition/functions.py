"""Elementary functions of float32 values. Libraries' own differ in the last bit."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel

LN2_HIGH, LN2_LOW = 0.693359375, -2.12194440e-4
"""Their sum is ln 2, and a small whole number times the first is exact."""
EXP_SERIES = (1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 0.5, 1.0, 1.0)
LOG_SERIES = (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)
EXPM1_SERIES = (1 / 362880, 1 / 40320, *EXP_SERIES[:-2])
TANH_SERIES = (-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)
ERF_SERIES = (1 / 9360, -1 / 1320, 1 / 216, -1 / 42, 0.1, -1 / 3, 1.0)
ERF_TAIL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""Abramowitz and Stegun, formula 7.1.26."""
SIN_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(8, -1, -1))
ROOT_HALF_BITS = 0x3F3504F3
LOG2_E = 1.4426950408889634
EXP_RANGE = (-87.0, 89.0)
_INVERSE_PI = (
    0.31830988451838493,
    1.6654057369280828e-09,
    1.1380050303674165e-18,
    6.171781631153255e-27,
    1.1191965415417832e-35,
    1.310201590874657e-44,
)
"""Their sum is 1 / pi. Each but the last has 29 bits, so its product with a float32 is exact."""


def examples() -> Iterator[tuple[Any, ...]]:
    yield (torch.cat([noise(500), noise(500, seed=1, scale=30), edge_values()]),)


def horner(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """A polynomial, highest power first, with each product and each sum rounded."""
    total = (x * coefficients[0]).add_(coefficients[1])
    for coefficient in coefficients[2:]:
        total.mul_(x).add_(coefficient)
    return total


@kernel(examples, "6c2e03502e2528a8")
def sqrt(x: Tensor) -> Tensor:
    """Correctly rounded, as PyTorch's float32 kernel is not on x86."""
    return x.double().sqrt_().float()


@kernel(examples, "992d6dbc9227bb04")
def exp(x: Tensor) -> Tensor:
    """Zero below -87, which keeps slow denormal numbers out of probabilities."""
    clamped = x.clamp(*EXP_RANGE)
    n = (clamped * LOG2_E).round_()
    rest = clamped.sub_(n * LN2_HIGH).sub_(n * LN2_LOW)
    whole = n.to(torch.int32)
    half = whole >> 1  # 2**128 is no float32, though some of its multiples are
    y = horner(rest, EXP_SERIES).mul_(_power_of_two(whole.sub_(half))).mul_(_power_of_two(half))
    return y.masked_fill_(x < EXP_RANGE[0], 0)


def _power_of_two(exponent: Tensor) -> Tensor:
    return exponent.add_(127).bitwise_left_shift_(23).view(torch.float32)


@kernel(examples, "de6214f15d20ec5e")
def log(x: Tensor) -> Tensor:
    denormal = x < 2.0**-126
    bits = torch.where(denormal, x * 2.0**24, x).view(torch.int32) - ROOT_HALF_BITS
    exponent = ((bits >> 23) - denormal * 24).float()
    mantissa = ((bits & 0x7FFFFF) + ROOT_HALF_BITS).view(torch.float32)
    s = (mantissa - 1) / (mantissa + 1)
    y = horner(s * s, LOG_SERIES).mul_(s).add_(exponent * LN2_LOW).add_(exponent * LN2_HIGH)
    y.masked_fill_(x == 0, -math.inf).masked_fill_(x == math.inf, math.inf)
    return y.masked_fill_(~(x >= 0), math.nan)


def rsqrt(x: Tensor) -> Tensor:
    return sqrt(x).reciprocal_()


@kernel(examples, "da167347fefb8295")
def sigmoid(x: Tensor) -> Tensor:
    return exp(-x).add_(1).reciprocal_()


@kernel(examples, "fff5e5d1e0249811")
def tanh(x: Tensor) -> Tensor:
    size = x.abs()
    far = 1 - exp((size * 2).clamp_(max=40)).add_(1).reciprocal_().mul_(2)
    return torch.where(size < 0.3, horner(x * x, TANH_SERIES).mul_(x), far.mul_(x.sign()))


@kernel(examples, "481db69edba6fab8")
def erf(x: Tensor) -> Tensor:
    size, square = x.abs(), x * x
    t = (size * 0.3275911).add_(1).reciprocal_()
    far = 1 - horner(t, ERF_TAIL).mul_(t).mul_(exp(-square))
    near = horner(square, ERF_SERIES).mul_(x).mul_(1.1283791670955126)
    return torch.where(size < 0.5, near, far.mul_(x.sign()))


@kernel(examples, "25b0e75f97eed471")
def log1p(x: Tensor) -> Tensor:
    rounded = x + 1
    lost = (x - (rounded - 1)).div_(rounded).nan_to_num_(0, 0, 0)
    return torch.where(rounded == 1, x, log(rounded).add_(lost))


@kernel(examples, "6bb7e5c7433a60e4")
def expm1(x: Tensor) -> Tensor:
    near = horner(x, EXPM1_SERIES).mul_(x).add_(1).mul_(x)
    return torch.where(x.abs() < 0.5, near, exp(x).sub_(1))


@kernel(examples, "264a3f6a467d1980")
def sin(x: Tensor) -> Tensor:
    return torch.where(x == 0, x, sin_pi(half_turns(x)).float())


@kernel(examples, "c8c6b47af3a701b7")
def cos(x: Tensor) -> Tensor:
    return sin_pi(half_turns(x).add_(0.5)).float()


def half_turns(x: Tensor) -> Tensor:
    """x / pi less an even number, in float64. It is as accurate for huge angles as for small."""
    wide = x.double()
    total = torch.zeros_like(wide)
    for part in _INVERSE_PI:
        product = wide * part
        total.add_(product.sub_((product * 0.5).round_().mul_(2)))
    return total


def sin_pi(t: Tensor) -> Tensor:
    """The sine of pi * t, for float64 values."""
    n = t.round()
    angle = (t - n).mul_(math.pi)
    sign = (n * 0.5).floor_().mul_(2).sub_(n).mul_(2).add_(1)
    return horner(angle * angle, SIN_SERIES).mul_(angle).mul_(sign)
