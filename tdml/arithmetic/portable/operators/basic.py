"""Broadcasting, and the four operations. Each rounds once, and none is fused with another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.sums import sum_to
from tdml.arithmetic.portable.operators.base import Function
from tdml.arithmetic.portable.table import implements

Operand = Tensor | float


class _Broadcast(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.shape = x.shape
        return x.expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_to(gradient, ctx.shape), None


@implements("expand broadcast_to")
def broadcast(x: Tensor, size: Sequence[int], *, implicit: bool = False) -> Tensor:
    """PyTorch sums the gradient of a broadcast in an order of its own."""
    if x.requires_grad and x.detach().expand(size).shape != x.shape:
        return _Broadcast.of(x, size)
    return x.expand(size)


def aligned(a: Tensor, b: Operand) -> tuple[Tensor, Operand]:
    """Two operands, such that PyTorch's own gradient of an elementwise operation sums nothing."""
    if not isinstance(b, Tensor):
        return a, b
    if a.dtype != b.dtype:
        dtype = torch.result_type(a, b)
        a, b = a.to(dtype), b.to(dtype)
    if a.shape != b.shape and (a.requires_grad or b.requires_grad):
        shape = torch.broadcast_tensors(a.detach(), b.detach())[0].shape
        a, b = (
            _Broadcast.of(x, shape) if x.requires_grad and x.shape != shape else x for x in (a, b)
        )
    return a, b


@implements("add")
def add(a: Tensor, other: Operand, alpha: float = 1) -> Tensor:
    return torch.add(*aligned(a, other if alpha == 1 else other * alpha))


@implements("sub subtract")
def sub(a: Tensor, other: Operand, alpha: float = 1) -> Tensor:
    return torch.sub(*aligned(a, other if alpha == 1 else other * alpha))


@implements("mul multiply")
def mul(a: Tensor, other: Operand) -> Tensor:
    return torch.mul(*aligned(a, other))


class _Divide(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        quotient = a / b
        ctx.save_for_backward(b, quotient)
        return quotient

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        b, quotient = ctx.saved_tensors
        share = gradient / b
        return share, -(share * quotient) if ctx.needs_input_grad[1] else None


@implements("div.Tensor div.Scalar divide.Tensor divide.Scalar true_divide")
def div(a: Tensor, other: Operand) -> Tensor:
    """Division by a plain number is multiplication by its reciprocal, as on a GPU."""
    if isinstance(other, Tensor):
        return _Divide.of(*aligned(a, other))
    return a * torch.tensor(other, dtype=torch.float64).reciprocal().item()
