"""Running sums and products, and differences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.operators.base import Function, axes
from tdml.arithmetic.portable.operators.reductions import accumulated
from tdml.arithmetic.portable.operators.softmax import logsumexp
from tdml.arithmetic.portable.table import implements


def _scan(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """For d = 1, 2, 4 and so on, combine each value with the one that is d places before it."""
    size = x.shape[dim] if axes(x, dim) else 1
    if size < 2:
        return x.clone()
    for level in range((size - 1).bit_length()):
        step = 1 << level
        later = combine(x.narrow(dim, 0, size - step), x.narrow(dim, step, size - step))
        x = torch.cat([x.narrow(dim, 0, step), later], dim)
    return x


class _RunningSum(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        return _scan(x.double(), dim, torch.add).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        sums = _scan(gradient.flip(ctx.dim).double(), ctx.dim, torch.add)
        return sums.to(gradient.dtype).flip(ctx.dim), None


@implements("cumsum")
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = accumulated(x, dtype)
    return _RunningSum.of(x, dim) if x.is_floating_point() else x.cumsum(dim, dtype=x.dtype)


@implements("cumprod")
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _scan(accumulated(x, dtype), dim, torch.mul)


@implements("logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(x, dim, lambda a, b: logsumexp(torch.stack([a, b]), 0))


@implements("diff")
def diff(
    x: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    x = torch.cat([each for each in (prepend, x, append) if each is not None], dim)
    for size in range(x.shape[dim] - 1, -1, -1)[:n]:
        earlier, later = x.narrow(dim, 0, size), x.narrow(dim, 1, size)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x
