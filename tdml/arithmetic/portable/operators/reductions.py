"""Sums, means and products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.sums import sum_over
from tdml.arithmetic.portable.operators.base import Function, axes
from tdml.arithmetic.portable.operators.basic import div
from tdml.arithmetic.portable.operators.casts import cast
from tdml.arithmetic.portable.table import implements

Dims = int | Sequence[int] | None


class _Sum(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        total = sum_over(x, dims)
        ctx.shape, ctx.kept = x.shape, total.shape
        return total if keepdim else total.squeeze(dims)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.reshape(ctx.kept).expand(ctx.shape), None, None


def accumulated(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """In the dtype that a sum or a product of it has."""
    return cast(x, dtype or (x.dtype if x.is_floating_point() else torch.int64))


@implements("sum")
def total(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    x, dims = accumulated(x, dtype), axes(x, dim)
    if x.is_floating_point():
        return _Sum.of(x, dims, keepdim)
    return x.sum(dims, keepdim, dtype=x.dtype)


@implements("mean")
def mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return div(total(x, dim, keepdim, dtype=dtype), math.prod(x.shape[d] for d in axes(x, dim)))


@implements("nansum")
def nansum(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return total(torch.where(x.isnan(), x.new_zeros(()), x), dim, keepdim, dtype=dtype)


@implements("nanmean")
def nanmean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return div(nansum(x, dim, keepdim, dtype=dtype), total(~x.isnan(), dim, keepdim))


@implements("trace")
def trace(x: Tensor) -> Tensor:
    return total(x.diagonal())


@implements("prod")
def prod(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """By the tree of a sum."""
    x = accumulated(x, dtype)
    rest = x.flatten() if dim is None or not x.ndim else x.movedim(dim, 0)
    while len(rest) != 1:
        half = max((len(rest) + 1) // 2, 1)
        padded = torch.cat([rest, rest.new_ones((2 * half - len(rest), *rest.shape[1:]))])
        rest = padded[:half] * padded[half:]
    result = rest[0].clone(memory_format=torch.contiguous_format)
    return result.unsqueeze(dim) if keepdim and x.ndim and dim is not None else result
