"""The activations and gradients that take much of a training step. `g` is the result's gradient."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.functions import erf, examples, exp, sigmoid
from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import kernel

ROOT_HALF = 0.7071067811865476
NORMAL_PEAK = 0.3989422804014327
"""1 / sqrt(2 pi)."""
GELU_LINEAR = 1.5957691216057308
"""2 * sqrt(2 / pi)."""
GELU_CUBIC, GELU_CUBIC_SLOPE = GELU_LINEAR * 0.044715, 3 * GELU_LINEAR * 0.044715


def _with_gradients() -> Iterator[tuple[Any, ...]]:
    for (x,) in examples():
        yield noise(*x.shape, seed=2), x


@kernel(_with_gradients, "d4ea1d4f2607aef4")
def sigmoid_backward(g: Tensor, y: Tensor) -> Tensor:
    return (1 - y).mul_(y).mul_(g)


@kernel(_with_gradients, "036c26f3f6f919ff")
def tanh_backward(g: Tensor, y: Tensor) -> Tensor:
    return (1 - y * y).mul_(g)


@kernel(examples, "edd93cd64154fc08")
def silu(x: Tensor) -> Tensor:
    return sigmoid(x).mul_(x)


@kernel(_with_gradients, "942fe3ae09fb5fa2")
def silu_backward(g: Tensor, x: Tensor) -> Tensor:
    s = sigmoid(x)
    return (1 - s).mul_(x).add_(1).mul_(s).mul_(g)


@kernel(examples, "7bb8e4e8b5569601")
def gelu(x: Tensor) -> Tensor:
    return erf(x * ROOT_HALF).add_(1).mul_(x * 0.5)


@kernel(_with_gradients, "9eb0704bf91980f2")
def gelu_backward(g: Tensor, x: Tensor) -> Tensor:
    slope = exp((x * x).mul_(-0.5)).mul_(x).mul_(NORMAL_PEAK)
    return erf(x * ROOT_HALF).add_(1).mul_(0.5).add_(slope).mul_(g)


def _gate(x: Tensor) -> Tensor:
    """(1 + tanh(z)) / 2 is sigmoid(2 z), which loses no digits for negative z."""
    return sigmoid((x * x).mul_(GELU_CUBIC).add_(GELU_LINEAR).mul_(x))


@kernel(examples, "d7d2de3eec7e0b79")
def tanh_gelu(x: Tensor) -> Tensor:
    return _gate(x).mul_(x)


@kernel(_with_gradients, "f421be91ef94d8e7")
def tanh_gelu_backward(g: Tensor, x: Tensor) -> Tensor:
    s, slope = _gate(x), (x * x).mul_(GELU_CUBIC_SLOPE).add_(GELU_LINEAR).mul_(x)
    return (1 - s).mul_(slope).add_(1).mul_(s).mul_(g)


@kernel(_with_gradients, "6e4562e718f42cc9")
def square_backward(g: Tensor, x: Tensor) -> Tensor:
    return (x * 2).mul_(g)


@kernel(examples, "c3360ab99b49854e")
def cube(x: Tensor) -> Tensor:
    return (x * x).mul_(x)


@kernel(_with_gradients, "14af08ee6b256c96")
def cube_backward(g: Tensor, x: Tensor) -> Tensor:
    return (x * x).mul_(3).mul_(g)


def relu(x: Tensor) -> Tensor:
    """PyTorch's own keeps -0 on some machines."""
    return torch.threshold(x, 0, 0)


def relu_backward(g: Tensor, y: Tensor) -> Tensor:
    result: Tensor = torch.ops.aten.threshold_backward.default(g, y, 0)
    return result
