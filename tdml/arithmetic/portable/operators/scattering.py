"""Writing by index or by mask. Of several values for one place the last stays, or all add up."""

import math
from collections.abc import Sequence
from operator import lt
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.ordering import keys_of, values_of
from tdml.arithmetic.portable.dtypes import constant
from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.operators.base import Function
from tdml.arithmetic.portable.operators.basic import broadcast, div
from tdml.arithmetic.portable.operators.casts import cast
from tdml.arithmetic.portable.operators.indexing import Selection, along, flat_places
from tdml.arithmetic.portable.operators.ordering import aminmax
from tdml.arithmetic.portable.operators.rows import (
    as_matrix,
    checked,
    count_rows,
    put_rows,
    sum_rows,
)
from tdml.arithmetic.portable.operators.selecting import where
from tdml.arithmetic.portable.table import implements


class _Largest(Function):
    """The largest values that are sent to each row. Those that tie share its gradient evenly."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, count: int) -> Tensor:
        keys = keys_of(rows)
        best = keys.new_zeros((count, rows.shape[1]))
        best.scatter_reduce_(0, index[:, None].expand_as(keys), keys, "amax", include_self=False)
        ctx.save_for_backward(index, keys == best[index])
        return values_of(best, rows.dtype).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        index, tied = ctx.saved_tensors
        ties = index.new_zeros(gradient.shape).index_add_(0, index, tied.long())
        return torch.where(tied, (gradient / ties.to(gradient.dtype))[index], 0), None, None


def reduce_rows(rows: Tensor, index: Tensor, count: int, how: str) -> Tensor:
    """Combine the rows that `index` sends to each of `count` places. An empty place gets zeros."""
    if how == "sum":
        return sum_rows(rows, index, count)
    if how == "mean":
        sums, terms = sum_rows(rows, index, count), count_rows(index, count).clamp(min=1)
        return div(sums, terms) if rows.is_floating_point() else (sums // terms).to(rows.dtype)
    if how == "amax":
        return _Largest.of(rows, index, count)
    if how == "amin":
        reverse = torch.neg if rows.is_floating_point() else torch.bitwise_not
        return reverse(_Largest.of(reverse(rows), index, count))
    raise NotPortableError(
        f"A scatter cannot reduce by {how[:20]!r}. Use 'sum', 'mean', 'amax' or 'amin'."
    )


def _written(matrix: Tensor, index: Tensor, rows: Tensor, accumulate: bool) -> Tensor:
    rows = cast(rows, matrix.dtype)
    if accumulate:
        return matrix + sum_rows(rows, index, len(matrix))
    return put_rows(matrix, index, rows)


def _write(chosen: Selection, values: Tensor, accumulate: bool) -> Tensor:
    rows = chosen.rows_of(values)
    return chosen.restored(_written(chosen.matrix, chosen.index, rows, accumulate))


@implements("index_put")
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    return _write(Selection(x, indices), values, accumulate)


@implements("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return _write(along(x, dim, index), source if alpha == 1 else source * alpha, True).view(
        x.shape
    )


@implements("index_copy")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _write(along(x, dim, index), source, False).view(x.shape)


@implements("index_fill")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    chosen = along(x, dim, index, from_end=True)
    value = (
        cast(value, x.dtype) if isinstance(value, Tensor) else constant(value, x.dtype, x.device)
    )
    named = count_rows(chosen.index, len(chosen.matrix)) > 0
    return chosen.restored(where(named, value, chosen.matrix)).view(x.shape)


def _sent(x: Tensor, index: Tensor, src: Tensor | float) -> Tensor:
    """A column of the values that a scatter sends."""
    if not isinstance(src, Tensor):
        return constant(src, x.dtype, x.device).expand(index.numel(), 1)
    if not index.numel():
        return as_matrix(src, src.ndim)[:0]
    values, index = torch.atleast_1d(src, index)
    if values.ndim != index.ndim or any(map(lt, values.shape, index.shape)):
        raise IndexError(
            f"An index of shape {tuple(index.shape)} does not fit a source of {tuple(src.shape)}."
        )
    return cast(values[tuple(map(slice, index.shape))].reshape(-1, 1), x.dtype)


@implements("scatter")
def scatter(
    x: Tensor, dim: int, index: Tensor, src: Tensor | float, *, reduce: str | None = None
) -> Tensor:
    if reduce not in (None, "add"):
        raise NotPortableError("scatter cannot multiply. Add logarithms with scatter_add.")
    places, sent = flat_places(x, dim, index), _sent(x, index, src)
    return _written(as_matrix(x, x.ndim), places, sent, bool(reduce)).view(x.shape)


@implements("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter(x, dim, index, src, reduce="add")


@implements("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    old, places, sent = as_matrix(x, x.ndim), flat_places(x, dim, index), _sent(x, index, src)
    if include_self:
        places = torch.cat([torch.arange(len(old), device=x.device), places])
        sent = torch.cat([old, sent])
    new = reduce_rows(sent, places, len(old), reduce)
    return torch.where(count_rows(places, len(old)) > 0, new, old).view(x.shape)


@implements("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = torch.broadcast_tensors(mask, x.detach())[0]
    count = int(mask.sum())
    if count > source.numel():
        raise IndexError(f"Its mask names {count} places, and its source has {source.numel()}.")
    flat = broadcast(x, mask.shape).flatten()
    return index_put(flat, [mask.flatten().bool()], source.flatten()[:count]).view(mask.shape)


@implements("max_unpool2d max_unpool3d")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
) -> Tensor:
    if x.shape != indices.shape or not 0 < len(output_size) <= x.ndim or min(output_size) < 0:
        raise ValueError("Its values, indices and size do not fit each other.")
    leading = x.shape[: (first := -len(output_size))]
    blank = x.new_zeros((*leading, math.prod(output_size)))
    return scatter(blank, -1, indices.flatten(first), x.flatten(first)).view(*leading, *output_size)


@implements("bincount")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """The dry run has planned for `minlength` bins, so there are no more."""
    if x.ndim != 1 or x.is_floating_point() or (weights is not None and weights.shape != x.shape):
        raise ValueError("bincount takes a list of integers, and as many weights.")
    index = checked(x.long(), minlength)
    if weights is None:
        return count_rows(index, minlength).flatten()
    weights = weights.detach() if weights.dtype == torch.float32 else weights.detach().double()
    return sum_rows(weights[:, None], index, minlength).flatten()


@implements("histc")
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if bins < 1 or not min <= max:
        raise ValueError(f"It cannot make {bins} bins from {min} to {max}.")
    values = x.detach().flatten().double()
    low, high = values.new_full((), min), values.new_full((), max)
    if min == max and len(values):
        low, high = aminmax(values)
    low, high = low - (low == high).double(), high + (low == high).double()
    places = cast((values - low) * bins / (high - low), torch.int64).clamp(0, bins - 1)
    places = places.masked_fill(~((values >= low) & (values <= high)), bins)
    return count_rows(places, bins + 1)[:bins, 0].to(x.dtype)
