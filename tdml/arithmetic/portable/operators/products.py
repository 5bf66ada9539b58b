"""Matrix products."""

from typing import Any

from torch import Tensor

from tdml.arithmetic.portable.definition import products
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.operators.base import Function, require_float32
from tdml.arithmetic.portable.table import implements


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None, bits: int) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.bits = bits
        return products.matmul(left, right, bias, bits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            products.matmul(gradient, right.mT, None, ctx.bits) if wanted[0] else None,
            products.matmul(left.mT, gradient, None, ctx.bits) if wanted[1] else None,
            tree_sum(gradient.flatten(0, -2), 0)[0] if wanted[2] else None,
            None,
        )


@implements("mm bmm")
def mm(left: Tensor, mat2: Tensor, *, bits: int) -> Tensor:
    require_float32(left, mat2)
    return _Product.of(left, mat2, None, bits)


@implements("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, bits: int) -> Tensor:
    require_float32(x, weight, bias)
    rows = _Product.of(x.reshape(-1, x.shape[-1]), weight.T, bias, bits)
    return rows.view(*x.shape[:-1], len(weight))
