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
_ROOT_HALF_BITS = 0x3F3504F3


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


@kernel(examples, "5236de3917ffc21d")
def exp(x: Tensor) -> Tensor:
    """Zero below -87, and the value at 88 above that."""
    clamped = x.clamp(-87, 88)
    n = (clamped * 1.4426950408889634).round_()
    rest = clamped.sub_(n * LN2_HIGH).sub_(n * LN2_LOW)
    power = n.to(torch.int32).add_(127).bitwise_left_shift_(23).view(torch.float32)
    return horner(rest, EXP_SERIES).mul_(power).masked_fill_(x < -87, 0)


@kernel(examples, "de6214f15d20ec5e")
def log(x: Tensor) -> Tensor:
    denormal = x < 2.0**-126
    bits = torch.where(denormal, x * 2.0**24, x).view(torch.int32) - _ROOT_HALF_BITS
    exponent = ((bits >> 23) - denormal * 24).float()
    mantissa = ((bits & 0x7FFFFF) + _ROOT_HALF_BITS).view(torch.float32)
    s = (mantissa - 1) / (mantissa + 1)
    y = horner(s * s, LOG_SERIES).mul_(s).add_(exponent * LN2_LOW).add_(exponent * LN2_HIGH)
    y.masked_fill_(x == 0, -math.inf).masked_fill_(x == math.inf, math.inf)
    return y.masked_fill_(~(x >= 0), math.nan)
