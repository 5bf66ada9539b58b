"""Softmax, log-softmax and log-sum-exp."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import softmax as kernels
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.operators.base import Function, axes, require_float32
from tdml.arithmetic.portable.operators.basic import sub
from tdml.arithmetic.portable.operators.functions import exp, log
from tdml.arithmetic.portable.operators.reductions import Dims, total
from tdml.arithmetic.portable.table import implements


class _Softmax(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, zero_masked_rows: bool) -> Tensor:
        y = kernels.softmax(x, zero_masked_rows)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return kernels.softmax_gradient(gradient.contiguous(), *ctx.saved_tensors), None


class _LogSoftmax(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = kernels.log_softmax(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return gradient - kernels.scaled_exp(y, tree_sum(gradient, 1))


def _along(function: Callable[[Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    require_float32(x)
    moved = x.movedim(dim, -1)
    if not x.numel():
        return x.clone()
    rows = function(moved.reshape(-1, moved.shape[-1] if x.ndim else 1).contiguous())
    return rows.view(moved.shape).movedim(-1, dim).contiguous()


@implements("softmax")
def softmax(
    x: Tensor, dim: int, dtype: torch.dtype | None = None, *, zero_masked_rows: bool = False
) -> Tensor:
    """With `zero_masked_rows`, a row of nothing but -inf gives zeros, as attention needs."""
    return _along(lambda rows: _Softmax.of(rows, zero_masked_rows), x.to(dtype or x.dtype), dim)


@implements("log_softmax")
def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _along(_LogSoftmax.of, x.to(dtype or x.dtype), dim)


@implements("logsumexp")
def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    x, dims = x if x.is_floating_point() else x.float(), axes(x, dim)
    shift = x.detach().amax(dims, True) if x.numel() else total(x.detach(), dims, True)
    shift = shift.masked_fill_(shift.abs() == math.inf, 0).add_(0.0)
    result = log(total(exp(sub(x, shift)), dims, True)) + shift
    return result if keepdim else result.squeeze(dims)
