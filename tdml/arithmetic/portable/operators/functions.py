"""Elementary functions, with their gradients. `g` is the result's gradient, and `y` the result."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import activations
from tdml.arithmetic.portable.definition import functions as f
from tdml.arithmetic.portable.definition import wide_functions as wide
from tdml.arithmetic.portable.operators.base import Function, as_float32, pointwise, require_float32
from tdml.arithmetic.portable.operators.basic import Operand, add, as_floats, div, mul
from tdml.arithmetic.portable.operators.selecting import clamp, where
from tdml.arithmetic.portable.table import implements

Unary = Callable[[Tensor], Tensor]


def unary(
    names: str, function: Unary, backward: Callable[[Tensor, Tensor], Tensor], of: str = "x"
) -> Unary:
    """`backward` gets the argument, or the result if `of` is "y"."""

    @implements(names)
    def operator(x: Tensor) -> Tensor:
        return pointwise(as_float32(x), function, backward, from_result=of == "y")

    return operator


exp = unary("exp", f.exp, lambda g, y: g * y, "y")
exp2 = unary("exp2", wide.exp2, lambda g, y: (g * y).mul_(wide.LN2), "y")
expm1 = unary("expm1 special_expm1", f.expm1, lambda g, y: (y + 1).mul_(g), "y")
log = unary("log", f.log, lambda g, x: g / x)
log2 = unary("log2", wide.log2, lambda g, x: g / (x * wide.LN2))
log10 = unary("log10", wide.log10, lambda g, x: g / (x * 2.302585092994046))
log1p = unary("log1p special_log1p", f.log1p, lambda g, x: g / (x + 1))
sqrt = unary("sqrt", f.sqrt, lambda g, y: g / (y * 2), "y")
rsqrt = unary("rsqrt", f.rsqrt, lambda g, y: (y * y).mul_(y).mul_(-0.5).mul_(g), "y")
sigmoid = unary("sigmoid special_expit", f.sigmoid, activations.sigmoid_backward, "y")
tanh = unary("tanh", f.tanh, activations.tanh_backward, "y")
erf = unary("erf special_erf", f.erf, lambda g, x: f.exp(-(x * x)).mul_(1.1283791670955126).mul_(g))
sin = unary("sin", f.sin, lambda g, x: f.cos(x).mul_(g))
cos = unary("cos", f.cos, lambda g, x: f.sin(x).neg_().mul_(g))
tan = unary("tan", wide.tan, lambda g, y: (y * y).add_(1).mul_(g), "y")
asin = unary("asin arcsin", wide.asin, lambda g, x: g / f.sqrt((1 - x) * (x + 1)))
acos = unary("acos arccos", wide.acos, lambda g, x: -g / f.sqrt((1 - x) * (x + 1)))
atan = unary("atan arctan", wide.atan, lambda g, x: g / (x * x).add_(1))
sinh = unary("sinh", wide.sinh, lambda g, x: wide.cosh(x).mul_(g))
cosh = unary("cosh", wide.cosh, lambda g, x: wide.sinh(x).mul_(g))
asinh = unary("asinh", wide.asinh, lambda g, x: g / f.sqrt((x * x).add_(1)))
acosh = unary("acosh", wide.acosh, lambda g, x: g / f.sqrt((x - 1) * (x + 1)))
atanh = unary("atanh", wide.atanh, lambda g, x: g / ((1 - x) * (x + 1)))


class _Binary(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, function: Any, slopes: Any) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.slopes = slopes
        result: Tensor = function(a, b)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.slopes, ctx.needs_input_grad, strict=False)
        found = (gradient * slope(*ctx.saved_tensors) if need else None for slope, need in pairs)
        return *found, None, None


def binary(
    a: Operand,
    b: Operand,
    function: Callable[[Tensor, Tensor], Tensor],
    *slopes: Callable[[Tensor, Tensor], Tensor | float],
) -> Tensor:
    """A function of two float32 operands, with its derivative by each of them."""
    operands = as_floats(a, b)
    require_float32(*operands)
    return _Binary.of(*operands, function, slopes)


@implements("atan2 arctan2")
def atan2(y: Tensor, other: Tensor) -> Tensor:
    def share(part: Tensor, rest: Tensor) -> Tensor:
        square = part * part + rest * rest
        return (part / square).masked_fill_(square == 0, 0)

    return binary(y, other, wide.atan2, lambda y, x: share(x, y), lambda y, x: share(-y, x))


@implements("hypot")
def hypot(a: Tensor, other: Tensor) -> Tensor:
    length = wide.hypot
    return binary(a, other, length, lambda a, b: a / length(a, b), lambda a, b: b / length(a, b))


def _log_of_sum(a: Tensor, b: Tensor) -> Tensor:
    gap = (a - b).abs_().masked_fill_(a == b, 0)  # even of two infinities
    return f.log1p(f.exp(-gap)).add_(torch.where(a > b, a, b))


@implements("logaddexp")
def logaddexp(a: Tensor, other: Tensor) -> Tensor:
    return binary(
        a, other, _log_of_sum, lambda a, b: f.sigmoid(a - b), lambda a, b: f.sigmoid(b - a)
    )


@implements("logaddexp2")
def logaddexp2(a: Tensor, other: Tensor) -> Tensor:
    return mul(logaddexp(mul(a, wide.LN2), mul(other, wide.LN2)), f.LOG2_E)


def _times_logarithm(x: Operand, y: Operand, logarithm: Unary, offset: float) -> Tensor:
    return binary(
        x,
        y,
        lambda x, y: (x * logarithm(y)).masked_fill_((x == 0) & ~y.isnan(), 0),
        lambda x, y: torch.where((x == 0) & (y + offset <= 0), 0.0, logarithm(y)),
        lambda x, y: x / (y + offset),
    )


@implements("xlogy special_xlogy")
def xlogy(x: Operand, other: Operand) -> Tensor:
    return _times_logarithm(x, other, f.log, 0.0)


@implements("special_xlog1py")
def xlog1py(x: Operand, other: Operand) -> Tensor:
    return _times_logarithm(x, other, f.log1p, 1.0)


def _entropy(x: Tensor) -> Tensor:
    return f.log(x).mul_(x).neg_().masked_fill_(x == 0, 0).masked_fill_(x < 0, -math.inf)


unary("special_entr", _entropy, lambda g, x: f.log(x).add_(1).neg_().mul_(g))


@implements("logit special_logit")
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    p = as_float32(x) if eps is None or eps < 0 else clamp(as_float32(x), eps, 1 - eps)
    return pointwise(p, lambda p: f.log(p / (1 - p)), lambda g, p: g / (1 - p).mul_(p))


@implements("special_ndtr")
def ndtr(x: Tensor) -> Tensor:
    return mul(add(erf(mul(x, activations.ROOT_HALF)), 1.0), 0.5)


@implements("sinc")
def sinc(x: Tensor) -> Tensor:
    angle = mul(where(x == 0, 1.0, x), math.pi)
    return where(x == 0, 1.0, div(sin(angle), angle))


@implements("deg2rad")
def deg2rad(x: Tensor) -> Tensor:
    return mul(x, math.pi / 180)


@implements("rad2deg")
def rad2deg(x: Tensor) -> Tensor:
    return mul(x, 180 / math.pi)
