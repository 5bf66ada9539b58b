"""Reading, adding to and replacing the rows of a matrix. All indexing comes down to these."""

import math
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.sums import scatter_sum
from tdml.arithmetic.portable.operators.base import Function


def checked(index: Tensor, size: int, *, from_end: bool = False) -> Tensor:
    """As int64 in [0, size). A GPU would answer a bad index by ending its context."""
    if index.dtype not in (torch.int64, torch.int32):
        raise IndexError(f"An index must be torch.int64 or torch.int32, not {index.dtype}.")
    index = index.long()
    if not index.numel():
        return index
    least, most = map(int, index.aminmax())
    if most >= size or least < (-size if from_end else 0):
        bad = most if most >= size else least
        raise IndexError(f"The index {bad} is out of range for a dimension of size {size}.")
    return index % size if least < 0 else index


def as_matrix(x: Tensor, leading: int = 1) -> Tensor:
    """A row for each place in the leading dimensions. A size of -1 would fail on an empty one."""
    return x.reshape(math.prod(x.shape[:leading]), math.prod(x.shape[leading:]))


class _Take(Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.count = len(matrix)
        return matrix.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return scatter_sum(gradient, ctx.saved_tensors[0], ctx.count), None


def take_rows(matrix: Tensor, index: Tensor) -> Tensor:
    """`index` has one dimension, and has been `checked`, here and below."""
    return _Take.of(matrix, index)


class _Sum(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(index)
        return scatter_sum(rows, index, count)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.saved_tensors[0]), None, None


def sum_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    return _Sum.of(rows, index, count)


def count_rows(index: Tensor, count: int) -> Tensor:
    """A column: how often `index` names each of so many rows."""
    return index.new_zeros(count).index_add_(0, index, torch.ones_like(index))[:, None]


class _Put(Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        turns = torch.arange(len(index), device=index.device)
        last = index.new_zeros(len(matrix)).scatter_reduce_(0, index, turns, "amax")
        # Threads race for a row that is named twice, so all of them bring the same values.
        return matrix.index_copy(0, index, rows.index_select(0, last[index]))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (index,), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            gradient.index_fill(0, index, 0) if wanted[0] else None,
            None,
            gradient.index_select(0, index) if wanted[2] else None,
        )


def put_rows(matrix: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """The last of the rows for one place stays. As in PyTorch, they all get its gradient."""
    return _Put.of(matrix, index, rows)
