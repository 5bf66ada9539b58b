"""Rounding to whole numbers, rounded quotients, and remainders."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import wide_functions
from tdml.arithmetic.portable.dtypes import common_dtype, constant
from tdml.arithmetic.portable.operators.base import require_float32
from tdml.arithmetic.portable.operators.basic import Operand, div, promoted, sub
from tdml.arithmetic.portable.operators.functions import binary
from tdml.arithmetic.portable.operators.selecting import stepwise
from tdml.arithmetic.portable.table import implements

_MOST_DECIMALS = 38


def _rounded(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return stepwise(function(x.detach()), x) if x.is_floating_point() else x.clone()


for _name in ("floor", "ceil", "trunc"):
    implements(_name)(partial(_rounded, getattr(torch, _name)))


@implements("round")
def round_half_even(x: Tensor, *, decimals: int = 0) -> Tensor:
    if not decimals:
        return _rounded(torch.round, x)
    if not x.is_floating_point() or abs(decimals) > _MOST_DECIMALS:
        raise ValueError(f"It rounds floats, to at most {_MOST_DECIMALS} decimals.")
    scale = constant(float(10 ** abs(decimals)), x.dtype, x.device)
    if decimals > 0:
        return _rounded(lambda x: (x * scale).round_().div_(scale), x)
    return _rounded(lambda x: (x / scale).round_().mul_(scale), x)


@implements("frac")
def frac(x: Tensor) -> Tensor:
    return sub(x, x.detach().trunc())


def _whole_division(a: Operand, b: Operand, mode: str) -> tuple[Tensor, Tensor]:
    """A quotient and its remainder. A GPU would divide by zero, and x86 traps on min / -1."""
    a, b = promoted(a, b)
    dtype, a, b = a.dtype, a.long(), b.long()
    if not b.is_meta and bool((b == 0).any()):
        raise ZeroDivisionError("It divides a whole number by zero.")
    negates = b == -1
    quotient = torch.div(a, b.masked_fill(negates, 1), rounding_mode=mode)
    quotient = torch.where(negates, -quotient, quotient)
    return quotient.to(dtype), (a - quotient * b).to(dtype)


def _floor_remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = wide_functions.fmod(a, b)
    return torch.where(_has_other_sign(rest, b), rest + b, rest)


def _has_other_sign(rest: Tensor, b: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (b < 0))


def _floor_quotient(a: Tensor, b: Tensor) -> Tensor:
    """As Python finds it. The floor of the rounded quotient may be one too large."""
    rest, plain = wide_functions.fmod(a, b), a / b
    near = (a - rest).div_(b).sub_(_has_other_sign(rest, b).float())
    whole = near.floor()
    whole = torch.where(near - whole > 0.5, whole + 1, whole)
    return torch.where(b == 0, plain, torch.where(near == 0, plain * 0, whole))


def _trunc_quotient(a: Tensor, b: Tensor) -> Tensor:
    return (a / b).trunc_()


@implements("div.Tensor_mode div.Scalar_mode divide.Tensor_mode divide.Scalar_mode")
def rounded_div(a: Operand, other: Operand, *, rounding_mode: str | None) -> Tensor:
    if rounding_mode is None:
        return div(a, other)
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError('Its rounding mode must be None, "floor" or "trunc".')
    if not common_dtype(a, other).is_floating_point:
        return _whole_division(a, other, rounding_mode)[0]
    a, b = promoted(a, other)
    require_float32(a)
    quotient = _floor_quotient if rounding_mode == "floor" else _trunc_quotient
    return stepwise(quotient(a.detach(), b.detach()), a, b)


@implements("floor_divide")
def floor_divide(a: Operand, other: Operand) -> Tensor:
    return rounded_div(a, other, rounding_mode="floor")


@implements("remainder")
def remainder(a: Operand, other: Operand) -> Tensor:
    if not common_dtype(a, other).is_floating_point:
        return _whole_division(a, other, "floor")[1]
    return binary(a, other, _floor_remainder, lambda a, b: 1.0, lambda a, b: -_floor_quotient(a, b))


@implements("fmod")
def fmod(a: Tensor, other: Operand) -> Tensor:
    if not common_dtype(a, other).is_floating_point:
        return _whole_division(a, other, "trunc")[1]
    exact = wide_functions.fmod
    return binary(a, other, exact, lambda a, b: 1.0, lambda a, b: -_trunc_quotient(a, b))
