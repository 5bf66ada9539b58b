"""Operators that choose between values. Machines differ in which zero wins a tie, so +0 does."""

import math
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.dtypes import as_number, common_dtype, constant
from tdml.arithmetic.portable.operators.base import Function, pointwise
from tdml.arithmetic.portable.operators.basic import Operand, as_floats, promoted, together
from tdml.arithmetic.portable.operators.casts import cast
from tdml.arithmetic.portable.operators.comparisons import signbit
from tdml.arithmetic.portable.table import implements


@implements("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def where(condition: Tensor, a: Operand, other: Operand) -> Tensor:
    if not isinstance(a, Tensor) and not isinstance(other, Tensor):
        a = constant(a, common_dtype(a, other), condition.device)
    condition, a, other = together(condition.bool(), *promoted(a, other))
    return torch.where(condition, a, other)


@implements("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if not isinstance(value, Tensor):
        x, mask = together(x, mask)
        return x.masked_fill(mask, as_number(value, x.dtype))
    if value.ndim:
        raise ValueError(f"It fills with one value, and is given the shape {tuple(value.shape)}.")
    return where(mask, cast(value, x.dtype), x)


def _with_plain_zeros(fresh: Tensor) -> Tensor:
    return fresh.add_(0.0) if fresh.is_floating_point() else fresh


class _Extreme(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, larger: bool) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.larger = larger
        return _with_plain_zeros(torch.maximum(a, b) if larger else torch.minimum(a, b))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), wanted = ctx.saved_tensors, ctx.needs_input_grad
        loses = torch.lt if ctx.larger else torch.gt
        share = torch.where(a == b, gradient * 0.5, gradient)
        return (
            share.masked_fill(loses(a, b), 0) if wanted[0] else None,
            share.masked_fill(loses(b, a), 0) if wanted[1] else None,
            None,
        )


@implements("maximum")
def maximum(a: Tensor, other: Operand) -> Tensor:
    return _Extreme.of(*together(*promoted(a, other)), True)


@implements("minimum")
def minimum(a: Tensor, other: Operand) -> Tensor:
    return _Extreme.of(*together(*promoted(a, other)), False)


@implements("fmax")
def fmax(a: Tensor, other: Tensor) -> Tensor:
    a, other = promoted(a, other)
    return _with_plain_zeros(where((a >= other) | other.isnan(), a, other))


@implements("fmin")
def fmin(a: Tensor, other: Tensor) -> Tensor:
    a, other = promoted(a, other)
    return _with_plain_zeros(where((a <= other) | other.isnan(), a, other))


def clamped(x: Tensor, low: float, high: float) -> Tensor:
    """Between two numbers, with no gradient."""
    low, high = as_number(low, x.dtype), as_number(high, x.dtype)
    if math.isnan(low) or math.isnan(high):
        return torch.full_like(x, math.nan)
    return _with_plain_zeros(x.clamp(min(low, high), high))


def _clamp_backward(gradient: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return torch.where((x >= low) & (x <= high), gradient, 0.0)


@implements("clamp clip")
def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    bounds = [each for each in (min, max) if each is not None]
    if not bounds:
        raise ValueError("It needs a lower or an upper bound.")
    y = x.to(common_dtype(x, *bounds))
    if not isinstance(min, Tensor) and not isinstance(max, Tensor):
        low = -math.inf if min is None else _as_bound(min, y.dtype)
        high = math.inf if max is None else _as_bound(max, y.dtype)
        return pointwise(y, clamped, _clamp_backward, low, high)
    for bound, beyond in ((min, torch.lt), (max, torch.gt)):
        if bound is not None:
            y, limit = promoted(y, bound, dtype=y.dtype)
            y = where(beyond(y, limit) | limit.isnan(), limit, y)
    return _with_plain_zeros(y)


def _as_bound(number: float, dtype: torch.dtype) -> float:
    """As a float, a bound beyond the range of a whole dtype does not wrap around."""
    return number if as_number(number, dtype) == number else float(number)


@implements("clamp_min")
def clamp_min(x: Tensor, min: Operand) -> Tensor:
    return clamp(x, min)


@implements("clamp_max")
def clamp_max(x: Tensor, max: Operand) -> Tensor:
    return clamp(x, None, max)


def signum(x: Tensor) -> Tensor:
    """1, -1, or +0 for zeros and NaN."""
    return x.clone() if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@implements("sign sgn")
def sign(x: Tensor) -> Tensor:
    return stepwise(signum(x.detach()), x)


class _Stepwise(Function):
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.shapes = [x.shape for x in inputs]
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(gradient.new_zeros, ctx.shapes)


def stepwise(result: Tensor, *inputs: Tensor) -> Tensor:
    """A result that passes a gradient of zero to the inputs that it was worked out from."""
    return _Stepwise.of([result], *inputs) if any(x.requires_grad for x in inputs) else result


@implements("abs absolute")
def absolute(x: Tensor) -> Tensor:
    (x,) = promoted(x)
    if x.dtype is torch.bool:  # which only a GPU's kernel takes
        return x.clone()
    return pointwise(x, torch.abs, lambda g, x: signum(x).mul_(g))


@implements("copysign")
def copysign(a: Tensor, other: Operand) -> Tensor:
    a, other = as_floats(a, other)
    size = absolute(a)
    return where(signbit(other), -size, size)


@implements("heaviside")
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    x, values = promoted(x, values)
    return stepwise(torch.where(x == 0, values.detach(), (x > 0).to(x.dtype)), x, values)


@implements("nan_to_num")
def nan_to_num(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not x.is_floating_point():
        return x.clone()
    largest = torch.finfo(x.dtype).max
    y = masked_fill(x, x == math.inf, largest if posinf is None else posinf)
    y = masked_fill(y, x == -math.inf, -largest if neginf is None else neginf)
    return masked_fill(y, x.isnan(), 0.0 if nan is None else nan)
