"""Sums in a fixed order: along a dimension, and scattered by index."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel


def _sum_examples() -> Iterator[tuple[Any, ...]]:
    for dim in range(3):
        yield noise(7, 33, 70), dim
    yield noise(5, 1), 1
    yield noise(40_000, 2, scale=1e-39), 1  # enough denormals to reach every thread
    yield edge_values().repeat(2, 1), 0


@kernel(_sum_examples, "df332629fc97e978")
def tree_sum(x: Tensor, dim: int) -> Tensor:
    """While n > 1: h = ceil(n / 2), x[i] += x[i + h] for each i < n - h, and n = h.

    `dim` stays, with size 1.
    """
    count = x.shape[dim]
    if count < 2:
        shape = list(x.shape)
        shape[dim] = 1
        return x.clone() if count else x.new_zeros(shape)
    half = (count + 1) // 2
    if count % 2:
        total = x.narrow(dim, 0, half).clone()
        total.narrow(dim, 0, count - half).add_(x.narrow(dim, half, count - half))
    else:
        total = x.narrow(dim, 0, half) + x.narrow(dim, half, half)
    while (count := half) > 1:
        half = (count + 1) // 2
        total.narrow(dim, 0, count - half).add_(total.narrow(dim, half, count - half))
    return total.narrow(dim, 0, 1).clone(memory_format=torch.contiguous_format)


def sum_over(x: Tensor, dims: Sequence[int]) -> Tensor:
    """One tree over `dims`, which ascend, and are flattened in that order. They stay, as size 1."""
    if len(dims) < 2:
        return tree_sum(x, dims[0]) if dims else x.clone()
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    if dims[-1] - dims[0] == len(dims) - 1:
        return tree_sum(x.flatten(dims[0], dims[-1]), dims[0]).view(shape)
    return tree_sum(
        x.movedim(tuple(dims), tuple(range(len(dims)))).flatten(0, len(dims) - 1), 0
    ).view(shape)


def sum_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo a broadcast from `shape`."""
    padded = [1] * (x.ndim - len(shape)) + list(shape)
    dims = [dim for dim, size in enumerate(padded) if size != x.shape[dim]]
    return (sum_over(x, dims) if dims else x).reshape(shape)


def _scatter_examples() -> Iterator[tuple[Any, ...]]:
    yield noise(100, 19), torch.arange(100) ** 2 % 12, 13
    yield noise(70, 1), torch.arange(70) % 9 // 4, 3
    yield edge_values()[:, None], torch.arange(23) % 11, 11


@kernel(_scatter_examples, "d4d6a9a0a2d00cb7")
def scatter_sum(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """A matrix of `count` rows, each the sum of the `rows` that `index` sends there, or zeros.

    The terms of one sum keep their order, and are added in pairs: the first and the second, the
    third and the fourth, and so on. Then so are those sums, until one is left.
    """
    result = rows.new_zeros((count, rows.shape[1]))
    if not rows.numel():
        return result
    index, order = index.sort(stable=True)
    rank = torch.arange(len(index), device=index.device) - torch.searchsorted(index, index)
    sums = rows.index_select(0, order)
    for level in range(int(rank.max()).bit_length()):
        step = 1 << level
        (right,) = torch.where(rank & (2 * step - 1) == step)
        pairs = sums.index_select(0, right - step).add_(sums.index_select(0, right))
        sums.index_copy_(0, right - step, pairs)
    (first,) = torch.where(rank == 0)
    return result.index_copy_(0, index[first], sums.index_select(0, first))


def sparse_sum(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """`scatter_sum` as a coalesced sparse tensor, which holds only the rows that `index` names."""
    places, slots = index.unique(return_inverse=True)
    return torch.sparse_coo_tensor(
        places[None],
        scatter_sum(rows, slots, len(places)),
        (count, rows.shape[1]),
        check_invariants=False,
        is_coalesced=True,
    )
