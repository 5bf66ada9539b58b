"""Operators that move values, and compute none."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tdml.arithmetic.portable.operators.base import axes
from tdml.arithmetic.portable.operators.basic import broadcast
from tdml.arithmetic.portable.operators.casts import cast
from tdml.arithmetic.portable.operators.selecting import masked_fill
from tdml.arithmetic.portable.table import exact, implements

exact("""
    getitem choose alias atleast_1d atleast_2d atleast_3d cat chunk clone column_stack concat
    concatenate contiguous detach flatten flip fliplr flipud hstack lift_fresh_copy mH moveaxis
    movedim mT narrow numpy_T permute ravel reshape reshape_as roll rot90 select split
    split_with_sizes squeeze stack swapaxes swapdims t tensor_split transpose unbind
    unflatten unsafe_chunk unsqueeze view view_as vstack adjoint matrix_H diag_embed diagonal
""")


def bounded_step(x: Tensor, step: int) -> int:
    """It takes the same values. Whether a longer step overflows would depend on the strides."""
    return min(step, max((1, *x.shape)) + 1)


@implements("slice")
def slice_of(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    view: Tensor = torch.ops.aten.slice.Tensor(x, dim, start, end, bounded_step(x, step))
    return view


def _triangle(keep: Callable[[Tensor, int], Tensor], x: Tensor, diagonal: int = 0) -> Tensor:
    """Some kernels overflow when they add a huge diagonal to an index."""
    rows, columns = x.shape[-2:]
    return keep(x, min(max(diagonal, -rows), columns))


implements("tril")(partial(_triangle, torch.tril))
implements("triu")(partial(_triangle, torch.triu))


@implements("diag")
def diag(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.diag_embed(diagonal) if x.ndim == 1 else x.diagonal(diagonal).clone()


@implements("fill_diagonal")
def fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    mask = x.new_zeros(x.shape, dtype=torch.bool).fill_diagonal_(True, wrap)
    return masked_fill(x, mask, fill_value)


@implements("select_scatter")
def select_scatter(x: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return x.contiguous().select_scatter(cast(src, x.dtype), dim, index)


@implements("slice_scatter")
def slice_scatter(
    x: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    return x.contiguous().slice_scatter(cast(src, x.dtype), dim, start, end, bounded_step(x, step))


@implements("expand_as")
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return broadcast(x, other.shape)


@implements("broadcast_tensors")
def broadcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = torch.broadcast_tensors(*(each.detach() for each in tensors))[0].shape
    return [broadcast(each, shape) for each in tensors]


@implements("meshgrid")
def meshgrid(tensors: Sequence[Tensor], *, indexing: str = "ij") -> list[Tensor]:
    places = list(range(count := len(tensors)))
    if indexing == "xy":
        places[:2] = reversed(places[:2])
    lines = zip(tensors, places, strict=True)
    return broadcast_tensors([x.reshape(x.numel(), *[1] * (count - 1 - d)) for x, d in lines])


def _copies(x: Tensor, shape: Sequence[int]) -> Tensor:
    return broadcast(x, shape).clone(memory_format=torch.contiguous_format)


@implements("repeat")
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    if len(repeats) < x.ndim or min(repeats, default=0) < 0:
        raise ValueError(f"A tensor of shape {tuple(x.shape)} cannot be repeated {repeats} times.")
    pairs = list(zip(repeats, [1] * (len(repeats) - x.ndim) + list(x.shape), strict=True))
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    copies = _copies(spaced, [n for pair in pairs for n in pair])
    return copies.view([times * size for times, size in pairs])


@implements("tile")
def tile(x: Tensor, dims: Sequence[int]) -> Tensor:
    return repeat(x, [1] * (x.ndim - len(dims)) + list(dims))


@implements("repeat_interleave")
def repeat_interleave(
    x: Tensor, repeats: int, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    x = x.flatten() if dim is None else x
    (dim,) = axes(x, dim)
    shape = (*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
    return _copies(x.unsqueeze(dim + 1), shape).flatten(dim, dim + 1)
