"""Variances, norms and distances."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.operators.base import Function, axes, require_float32
from tdml.arithmetic.portable.operators.basic import broadcast, div, mul, sub
from tdml.arithmetic.portable.operators.casts import cast
from tdml.arithmetic.portable.operators.functions import sqrt
from tdml.arithmetic.portable.operators.ordering import amax, amin
from tdml.arithmetic.portable.operators.powers import power
from tdml.arithmetic.portable.operators.rearranging import broadcast_tensors
from tdml.arithmetic.portable.operators.reductions import Dims, mean, total
from tdml.arithmetic.portable.operators.selecting import absolute, stepwise
from tdml.arithmetic.portable.table import implements

_DIFFERENCES_AT_ONCE = 1 << 20


def _off_zero(function: Callable[[Tensor], Tensor], x: Tensor, at_zero: float = 0.0) -> Tensor:
    """The function, but with no gradient at zero, where its own is not finite."""
    zero = x == 0
    return function(x.masked_fill(zero, 1)).masked_fill(zero, at_zero)


def _spread(
    root: bool,
    with_mean: bool,
    x: Tensor,
    dim: Dims | bool = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    if isinstance(dim, bool):  # the overload without `dim`
        return _spread(root, with_mean, x, None, dim)
    dims = axes(x, dim)
    centre = mean(x, dims, True)
    centred = x - centre.detach()  # the variance has no slope along the mean
    count = math.prod(x.shape[d] for d in dims) - (unbiased if correction is None else correction)
    spread = div(total(centred * centred, dims, keepdim), max(count, 0))
    spread = _off_zero(sqrt, spread) if root else spread
    return (spread, centre.view(spread.shape)) if with_mean else spread


implements("var")(partial(_spread, False, False))
implements("std")(partial(_spread, True, False))
implements("var_mean")(partial(_spread, False, True))
implements("std_mean")(partial(_spread, True, True))


@implements("linalg_vector_norm")
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    x = cast(x, dtype or x.dtype)
    if ord == 2:
        return _off_zero(sqrt, total(x * x, dim, keepdim))
    if ord == 0:
        return total(stepwise((x != 0).to(x.dtype), x), dim, keepdim)
    sizes = absolute(x)
    if ord == 1 or not x.numel():
        return total(sizes, dim, keepdim)
    if abs(ord) == math.inf:
        largest: Tensor = (amax if ord > 0 else amin)(sizes, dim, keepdim)
        return largest
    powers = _off_zero(lambda each: power(each, ord), sizes, 0 if ord > 0 else math.inf)
    return _off_zero(lambda each: power(each, 1 / ord), total(powers, dim, keepdim))


@implements("norm")
def norm(
    x: Tensor,
    p: float | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return vector_norm(x, 2 if p is None else p, dim, keepdim, dtype=dtype)


@implements("linalg_matrix_norm")
def matrix_norm(
    x: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if ord == "fro":
        return vector_norm(x, 2, dim, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise NotPortableError(
            f"The matrix norm of order {ord!r} needs singular values. Use 'fro', 1 or inf."
        )
    inner, outer = dim if abs(ord) == 1 else reversed(dim)
    sums = vector_norm(x, 1, inner, True, dtype=dtype)
    result: Tensor = (amax if ord > 0 else amin)(sums, outer, True)
    return result if keepdim else result.squeeze(list(dim))


@implements("linalg_norm")
def linalg_norm(
    x: Tensor,
    ord: float | str | None = None,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if isinstance(ord, str) or (ord is not None and len(axes(x, dim)) == 2):
        return matrix_norm(x, ord, dim or (0, 1), keepdim, dtype=dtype)
    return norm(x, ord, dim, keepdim, dtype=dtype)


@implements("_weight_norm")
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    if dim == -1:
        return mul(v, div(g, vector_norm(v)))
    rows = v.movedim(dim, 0)
    if g.numel() != len(rows) or not v.numel():
        raise ValueError(f"{g.numel()} gains do not fit weights of shape {tuple(v.shape)}.")
    gains = div(g.flatten(), vector_norm(rows.reshape(len(rows), -1), 2, 1))
    return mul(v, gains.view(-1, *[1] * (v.ndim - 1)).movedim(0, dim))


@implements("cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        length = vector_norm(x, 2, dim, True)
        return div(x, length.masked_fill(length < eps, eps))

    return total(mul(*map(unit, broadcast_tensors([x1, x2]))), dim)


@implements("pairwise_distance")
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(sub(x1, x2) + eps, p, -1, keepdim)


def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    return vector_norm(sub(a.unsqueeze(-2), b.unsqueeze(-3)), p, -1)


class _Distances(Function):
    """Takes a few rows at a time, to bound its memory. How many changes no bit."""

    @staticmethod
    def _rows(other: Tensor) -> int:
        return max(1, _DIFFERENCES_AT_ONCE // max(1, other.numel()))

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, p: float) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.p = p
        return torch.cat([_distances(rows, b, p) for rows in a.split(_Distances._rows(b), -2)], -2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        def of_first(a: Tensor, b: Tensor, gradient: Tensor) -> Tensor:
            count, parts = _Distances._rows(b), []
            for rows, share in zip(a.split(count, -2), gradient.split(count, -2), strict=True):
                with torch.enable_grad():
                    distances = _distances(leaf := rows.detach().requires_grad_(), b, ctx.p)
                parts += torch.autograd.grad(distances, leaf, share)
            return torch.cat(parts, -2)

        a, b = (each.detach() for each in ctx.saved_tensors)
        return (
            of_first(a, b, gradient) if ctx.needs_input_grad[0] and ctx.p else None,
            of_first(b, a, gradient.mT) if ctx.needs_input_grad[1] and ctx.p else None,
            None,
        )


@implements("cdist")
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    """Always from differences: a quantised product would lose the distances of close points."""
    require_float32(x1, x2)
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    return _Distances.of(*(broadcast(x, (*batch, *x.shape[-2:])) for x in (x1, x2)), p)
