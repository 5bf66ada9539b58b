"""Reading values by index or by mask."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.operators.base import axes
from tdml.arithmetic.portable.operators.basic import broadcast
from tdml.arithmetic.portable.operators.rows import as_matrix, checked, take_rows
from tdml.arithmetic.portable.table import exact, implements

exact("argwhere nonzero nonzero_numpy where.default count_nonzero")


class Selection:
    """What `x[indices]` names, as rows of a matrix that has the indexed dimensions first."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        found: dict[int, Tensor] = {}
        dim = 0
        for each in indices:
            if each is not None and each.dtype in (torch.bool, torch.uint8):
                if not each.ndim or each.shape != x.shape[dim : dim + each.ndim]:
                    raise IndexError(
                        f"A mask of shape {tuple(each.shape)} does not fit dimension {dim} of "
                        f"the shape {tuple(x.shape)}."
                    )
                found.update(enumerate(torch.where(each.bool()), dim))
                dim += each.ndim
                continue
            if each is not None and dim < x.ndim:
                found[dim] = checked(each, x.shape[dim], from_end=True)
            dim += 1
        if dim > x.ndim or not found:
            raise IndexError(f"A tensor of shape {tuple(x.shape)} cannot take {dim} indices.")
        self._dims, self._front = tuple(found), tuple(range(len(found)))
        places = found[self._dims[0]]
        for dim in self._dims[1:]:
            places = places * x.shape[dim] + found[dim]
        moved = x.movedim(self._dims, self._front)
        self._whole, self._picked = moved.shape, (*places.shape, *moved.shape[len(found) :])
        # The index's dimensions replace the indexed ones if those are adjacent, and else lead.
        start = self._dims[0] if self._dims[-1] - self._dims[0] < len(found) else 0
        self._leading = tuple(range(places.ndim))
        self._placed = tuple(start + each for each in self._leading)
        self.matrix, self.index = as_matrix(moved, len(found)), places.flatten()

    def read(self) -> Tensor:
        rows = take_rows(self.matrix, self.index)
        return rows.view(self._picked).movedim(self._leading, self._placed).contiguous()

    def rows_of(self, values: Tensor) -> Tensor:
        """Values that broadcast to the shape of `read()`, with a row for each of `index`."""
        like = self.index.new_zeros(()).expand(self._picked).movedim(self._leading, self._placed)
        moved = broadcast(values, like.shape).movedim(self._placed, self._leading)
        return as_matrix(moved, len(self._leading))

    def restored(self, matrix: Tensor) -> Tensor:
        """A changed `matrix`, in the shape of `x`."""
        return matrix.reshape(self._whole).movedim(self._front, self._dims).contiguous()


def along(x: Tensor, dim: int, index: Tensor, *, from_end: bool = False) -> Selection:
    """The slices of one dimension that a list names."""
    if index.ndim > 1:
        raise IndexError(f"Its index must have one dimension, not {index.ndim}.")
    x = torch.atleast_1d(x)
    (dim,) = axes(x, dim)
    index = checked(index.reshape(index.numel()), x.shape[dim], from_end=from_end)
    return Selection(x, [*[None] * dim, index])


def flat_places(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Where in the flattened `x` each value is that `gather` reads, or that `scatter` writes."""
    x, index = torch.atleast_1d(x, index)
    (dim,) = axes(x, dim)
    if not index.numel():
        return index.flatten().long()
    if index.ndim != x.ndim or any(index.shape[d] > x.shape[d] for d in range(x.ndim) if d != dim):
        raise IndexError(
            f"An index of shape {tuple(index.shape)} does not fit the shape {tuple(x.shape)}."
        )
    starts = index.new_zeros((), dtype=torch.int64)
    for d, size in enumerate(index.shape):
        steps = torch.arange(1 if d == dim else size, device=index.device)
        starts = starts[..., None] + steps * math.prod(x.shape[d + 1 :])
    return (checked(index, x.shape[dim]) * math.prod(x.shape[dim + 1 :]) + starts).flatten()


@implements("index")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return Selection(x, indices).read()


@implements("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    picked = along(x, dim, index).read()
    return picked if x.ndim else picked.view(())


@implements("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if sparse_grad:
        raise NotPortableError("gather has no portable sparse gradient. Leave sparse_grad off.")
    return take_rows(as_matrix(x, x.ndim), flat_places(x, dim, index)).view(index.shape)


@implements("take_along_dim")
def take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        x, indices, dim = x.flatten(), indices.flatten(), 0
    if x.ndim != indices.ndim:
        raise IndexError(f"Its input has {x.ndim} dimensions, and its indices {indices.ndim}.")
    shape = [m if n == 1 else n for n, m in zip(x.shape, indices.shape, strict=True)]
    shape[dim] = -1
    indices = checked(indices, x.shape[dim], from_end=True)
    return gather(broadcast(x, shape), dim, indices.expand(shape))


@implements("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = torch.broadcast_tensors(x.detach(), mask)[0].shape
    return index(broadcast(x, shape).flatten(), [mask.expand(shape).flatten().bool()])


@implements("one_hot")
def one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise NotPortableError("The shape of one_hot depends on the data. Give it num_classes.")
    return (checked(x, num_classes)[..., None] == torch.arange(num_classes, device=x.device)).long()
