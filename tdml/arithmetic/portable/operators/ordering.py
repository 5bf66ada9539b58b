"""Extremes, sorting and searching. A tie goes to the lower index."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.ordering import first_extreme, keys_of, ranked
from tdml.arithmetic.portable.dtypes import common_dtype, constant
from tdml.arithmetic.portable.operators.base import Function, axes
from tdml.arithmetic.portable.operators.indexing import gather
from tdml.arithmetic.portable.operators.reductions import Dims
from tdml.arithmetic.portable.operators.selecting import maximum, minimum
from tdml.arithmetic.portable.table import exact, implements

Pair = tuple[Tensor, Tensor]

exact("all any")


class _Tied(Function):
    """A value that was chosen from `x`. All that equal it share its gradient evenly."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, chosen: Tensor, dims: list[int]) -> Tensor:
        chosen = chosen + 0.0  # either zero may have won a tie
        ctx.save_for_backward(x, chosen)
        ctx.dims = dims
        return chosen.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, chosen = ctx.saved_tensors
        tied = (x == chosen) | x.isnan()
        return torch.where(tied, gradient / tied.sum(ctx.dims, True).to(x.dtype), 0), None, None


def _extreme(
    native: Callable[..., Tensor], x: Tensor, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    dims = axes(x, dim)
    chosen = native(x.detach(), dims, True)
    chosen = _Tied.of(x, chosen, dims) if x.is_floating_point() else chosen
    return chosen if keepdim else chosen.squeeze(dims)


amax = implements("amax max.default")(partial(_extreme, torch.amax))
amin = implements("amin min.default")(partial(_extreme, torch.amin))


@implements("aminmax")
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Pair:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


def _picked(x: Tensor, dim: int, choose: Callable[[Tensor], Tensor], keepdim: bool = True) -> Pair:
    """The values at the indices that `choose` gives for a tensor of at least one dimension."""
    index = choose(torch.atleast_1d(x.detach()))
    index = index if x.ndim else index.reshape(())
    values = gather(x, dim, index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


def _with_index(largest: bool, x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    return _picked(x, dim, lambda each: first_extreme(each, dim, largest), keepdim)


def _index_of(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None or not x.ndim:
        return first_extreme(x.detach().flatten(), dim or 0, largest).view([1] * x.ndim * keepdim)
    index = first_extreme(x.detach(), dim, largest)
    return index if keepdim else index.squeeze(dim)


implements("max.other")(maximum)
implements("min.other")(minimum)
implements("max.dim")(partial(_with_index, True))
implements("min.dim")(partial(_with_index, False))
implements("argmax")(partial(_index_of, True))
implements("argmin")(partial(_index_of, False))


def _size(x: Tensor, dim: int, at_least: int = 0) -> int:
    size = x.shape[dim] if x.ndim else 1
    if not 0 <= at_least <= size:
        raise IndexError(f"It asks for {at_least} values from a dimension of size {size}.")
    return size


@implements("topk")
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    """Always sorted."""
    _size(x, dim, k)
    return _picked(x, dim, lambda each: ranked(each, dim, largest, k))


@implements("sort")
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = True) -> Pair:
    """Always stable."""
    return topk(x, _size(x, dim), dim, descending)


@implements("argsort")
def argsort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    return ranked(torch.atleast_1d(x.detach()), dim, descending, _size(x, dim)).view(x.shape)


@implements("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    _size(x, dim, k or -1)
    return _picked(x, dim, lambda each: ranked(each, dim, False, k).narrow(dim, k - 1, 1), keepdim)


@implements("median.dim")
def median_along(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    def choose(each: Tensor) -> Tensor:
        middle = kthvalue(each, (each.shape[dim] + 1) // 2, dim, True)[1]
        return torch.where(each.isnan().any(dim, True), first_extreme(each, dim, True), middle)

    return _picked(x, dim, choose, keepdim)


@implements("median.default")
def median(x: Tensor) -> Tensor:
    middle = median_along(x.detach().flatten(), 0)[0]
    return _Tied.of(x.flatten(), middle, [0]) if x.is_floating_point() else middle


def _running_extreme(largest: bool, x: Tensor, dim: int) -> Pair:
    """As in PyTorch, a tie goes to the higher index here."""

    def choose(each: Tensor) -> Tensor:
        keys = keys_of(each, not largest).movedim(dim, -1)
        keys = keys.masked_fill(each.isnan().movedim(dim, -1), torch.iinfo(keys.dtype).max)
        records = torch.arange(keys.shape[-1], device=x.device) * (keys == keys.cummax(-1).values)
        return records.cummax(-1).values.movedim(-1, dim).contiguous()

    return _picked(x, dim, choose)


implements("cummax")(partial(_running_extreme, True))
implements("cummin")(partial(_running_extreme, False))


@implements("searchsorted")
def searchsorted(
    sequence: Tensor,
    values: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Bisection, spelt out, so that a sequence that is out of order has one result too."""
    dtype = common_dtype(sequence, values)
    sequence = sequence.detach() if sorter is None else gather(sequence.detach(), -1, sorter)
    if not isinstance(values, Tensor):
        values = constant(values, dtype, sequence.device)
    if not sequence.ndim or (sequence.ndim > 1 and values.shape[:-1] != sequence.shape[:-1]):
        raise ValueError("Its values do not fit its sorted sequence.")
    bounds, keys = keys_of(sequence.to(dtype)), keys_of(values.to(dtype))
    keys, size = keys.flatten() if sequence.ndim == 1 else keys, sequence.shape[-1]
    low = keys.new_zeros(keys.shape, dtype=torch.int64)
    high = low + size
    for _ in range(size.bit_length()):
        middle = (low + high) >> 1
        bound = bounds.gather(-1, middle.clamp(max=size - 1))
        above = (bound <= keys if right or side == "right" else bound < keys) & (low < high)
        low, high = torch.where(above, middle + 1, low), torch.where(above, high, middle)
    return low.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


@implements("bucketize")
def bucketize(
    x: Tensor | float, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)
