"""Sums of sparse gradients in one order. Autograd's own merges rows on a CPU, and not on a card."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.operators.base import Function


def with_own_sums(lookup: Callable[..., Any], table: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call an embedding, whose gradient is added to `table.grad` as soon as it is known."""
    return lookup(_Table.of(table) if table.requires_grad else table, *args, **kwargs)


class _Table(Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        ctx.leaf = table if table.is_leaf else None
        ctx.set_materialize_grads(False)
        return table.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not gradient.is_sparse:
            return gradient
        if ctx.leaf is None:
            return gradient.to_dense()
        ctx.leaf.grad = _sum(ctx.leaf.grad, gradient.coalesce())
        return None


def _sum(held: Tensor | None, gradient: Tensor) -> Tensor:
    """Neither lists a row twice."""
    if held is None:
        return gradient
    if not held.is_sparse:
        return _add_rows(held, gradient.indices()[0], gradient.values())
    rows = torch.cat([held.indices()[0], gradient.indices()[0]]).unique()
    total = gradient.values().new_zeros((len(rows), *held.shape[1:]))
    for each in (held, gradient):
        _add_rows(total, torch.searchsorted(rows, each.indices()[0]), each.values())
    return torch.sparse_coo_tensor(
        rows[None], total, held.shape, is_coalesced=True, check_invariants=False
    )


def _add_rows(total: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return total.index_copy_(0, rows, total.index_select(0, rows).add_(values))
