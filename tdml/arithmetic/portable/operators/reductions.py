"""Sums and means."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.sums import sum_over
from tdml.arithmetic.portable.operators.base import Function, axes
from tdml.arithmetic.portable.operators.basic import div
from tdml.arithmetic.portable.table import implements

Dims = int | Sequence[int] | None


class _Sum(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        total = sum_over(x, dims)
        ctx.shape, ctx.kept = x.shape, total.shape
        # Autograd lets nothing change a view that a function returns.
        return (total if keepdim else total.squeeze(dims)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.reshape(ctx.kept).expand(ctx.shape), None, None


@implements("sum")
def total(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    if not (dtype or x.dtype).is_floating_point and not x.is_floating_point():
        return x.sum(axes(x, dim), keepdim, dtype=dtype)
    return _Sum.of(x.to(dtype or x.dtype), axes(x, dim), keepdim)


@implements("mean")
def mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return div(total(x, dim, keepdim, dtype=dtype), math.prod(x.shape[d] for d in axes(x, dim)))
