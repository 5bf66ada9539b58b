"""Activation functions, with their gradients. `g` is the result's gradient."""

from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import activations
from tdml.arithmetic.portable.definition import functions as f
from tdml.arithmetic.portable.dtypes import as_number
from tdml.arithmetic.portable.operators.base import Function, as_float32, pointwise
from tdml.arithmetic.portable.operators.basic import inverse, mul
from tdml.arithmetic.portable.operators.functions import sigmoid, unary
from tdml.arithmetic.portable.operators.random import uniform
from tdml.arithmetic.portable.operators.selecting import absolute, clamp, clamped, where
from tdml.arithmetic.portable.table import implements

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@implements("relu")
def relu(x: Tensor) -> Tensor:
    return pointwise(x, activations.relu, activations.relu_backward, from_result=True)


class _ReluInPlace(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(torch.threshold_(x, 0, 0))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return activations.relu_backward(gradient, *ctx.saved_tensors)


@implements("relu_")
def relu_(x: Tensor) -> Tensor:
    return _ReluInPlace.of(x)


@implements("threshold")
def threshold(x: Tensor, threshold: float, value: float) -> Tensor:
    return torch.threshold(x, as_number(threshold, x.dtype), as_number(value, x.dtype))


@implements("leaky_relu")
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """PyTorch's kernels choose between x and one product, forwards and backwards."""
    return torch.nn.functional.leaky_relu(x, as_number(negative_slope, x.dtype))


@implements("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise ValueError(f"{weight.numel()} slopes do not fit {channels} channels.")
    slopes = weight.reshape([-1] + [1] * (x.ndim - 2) if x.ndim else [])
    return where(x > 0, x, mul(x, slopes))


@implements("rrelu")
def rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor:
    if not training:
        return leaky_relu(x, (lower + upper) / 2)
    return where(x > 0, x, mul(x, uniform(x, lower, upper)))


@implements("gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return pointwise(as_float32(x), activations.gelu, activations.gelu_backward)
    if approximate == "tanh":
        return pointwise(as_float32(x), activations.tanh_gelu, activations.tanh_gelu_backward)
    raise ValueError('Its approximation must be "none" or "tanh".')


silu = unary("silu", activations.silu, activations.silu_backward)


@implements("glu")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    if not x.ndim or x.shape[dim] % 2:
        raise ValueError(f"Dimension {dim} of shape {tuple(x.shape)} cannot be halved.")
    values, gates = x.split([x.shape[dim] // 2] * 2, dim)
    return mul(values, sigmoid(gates))


def _elu(x: Tensor, size: float, scale: float, rate: float) -> Tensor:
    return torch.where(x > 0, x * scale, f.expm1(x * rate).mul_(size))


def _elu_backward(g: Tensor, x: Tensor, size: float, scale: float, rate: float) -> Tensor:
    return f.exp(x * rate).mul_(size * rate).masked_fill_(x > 0, as_number(scale, x.dtype)).mul_(g)


@implements("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    settings = float(alpha) * scale, float(scale), float(input_scale)
    return pointwise(as_float32(x), _elu, _elu_backward, *settings)


@implements("selu")
def selu(x: Tensor) -> Tensor:
    return elu(x, SELU_ALPHA, SELU_SCALE)


@implements("celu")
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


def _softplus(x: Tensor, beta: float, limit: float) -> Tensor:
    z = x * beta
    return torch.where(z > limit, x, f.log1p(f.exp(z)).mul_(inverse(beta)))


def _softplus_backward(g: Tensor, x: Tensor, beta: float, limit: float) -> Tensor:
    z = x * beta
    return f.sigmoid(z).masked_fill_(z > limit, 1).mul_(g)


@implements("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    limit = as_number(threshold, torch.float32)
    return pointwise(as_float32(x), _softplus, _softplus_backward, float(beta), limit)


def _log_sigmoid(x: Tensor) -> Tensor:
    return x.masked_fill(x >= 0, 0).sub_(f.log1p(f.exp(x.abs().neg_())))


log_sigmoid = unary("log_sigmoid", _log_sigmoid, lambda g, x: f.sigmoid(-x).mul_(g))


def _mish_gate(x: Tensor) -> Tensor:
    return f.tanh(f.log1p(f.exp(x)))


def _mish_backward(g: Tensor, x: Tensor) -> Tensor:
    t = _mish_gate(x)
    return (1 - t * t).mul_(f.sigmoid(x)).mul_(x).add_(t).mul_(g)


mish = unary("mish", lambda x: _mish_gate(x).mul_(x), _mish_backward)


def _between(g: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    """Zero at the bounds and beyond them."""
    passed = torch.ops.aten.threshold_backward.default
    result: Tensor = passed(passed(g, x, as_number(low, x.dtype)), -x, -as_number(high, x.dtype))
    return result


@implements("hardtanh")
def hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    if not x.is_floating_point():
        return clamp(x, as_number(float(min_val), x.dtype), as_number(float(max_val), x.dtype))
    return pointwise(x, clamped, _between, min_val, max_val)


@implements("relu6")
def relu6(x: Tensor) -> Tensor:
    return hardtanh(x, 0, 6)


def _hardsigmoid(x: Tensor) -> Tensor:
    return clamped(x + 3, 0, 6).mul_(1 / 6)


def _hardswish_backward(g: Tensor, x: Tensor) -> Tensor:
    return torch.where(x >= 3, g, (x * (1 / 3)).add_(0.5).mul_(g).masked_fill_(x <= -3, 0))


hardsigmoid = unary("hardsigmoid", _hardsigmoid, lambda g, x: _between(g * (1 / 6), x, -3, 3))
hardswish = unary("hardswish", lambda x: _hardsigmoid(x).mul_(x), _hardswish_backward)


@implements("hardshrink")
def hardshrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    return x.masked_fill(absolute(x.detach()) <= as_number(lambd, x.dtype), 0)


@implements("softshrink")
def softshrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    if not lambd >= 0:
        raise ValueError(f"Its lambda must not be negative, and is {lambd}.")
    plain, limit = x.detach(), as_number(lambd, x.dtype)
    return (x - clamped(plain, -limit, limit)).masked_fill(absolute(plain) <= limit, 0)
