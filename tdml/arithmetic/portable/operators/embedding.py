"""Embeddings."""

from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.sums import scatter_sum, sparse_sum
from tdml.arithmetic.portable.operators.base import Function
from tdml.arithmetic.portable.operators.rows import checked, count_rows
from tdml.arithmetic.portable.table import implements


class _Lookup(Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, index: Tensor, padding: int, by_frequency: bool, sparse: bool
    ) -> Tensor:
        ctx.save_for_backward(index)
        ctx.settings = len(weight), padding, by_frequency, sparse
        return weight.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (index,), (count, padding, by_frequency, sparse) = ctx.saved_tensors, ctx.settings
        if by_frequency:
            gradient = gradient / count_rows(index, count)[index].to(gradient.dtype)
        if padding >= 0 and not index.is_meta:
            (kept,) = torch.where(index != padding)
            gradient, index = gradient.index_select(0, kept), index[kept]
        total = sparse_sum if sparse and not index.is_meta else scatter_sum
        return total(gradient, index, count), None, None, None, None


@implements("embedding")
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if weight.ndim != 2:
        raise ValueError(f"Its weight must be a matrix, and has the shape {tuple(weight.shape)}.")
    index = checked(indices, len(weight)).flatten()
    rows = _Lookup.of(weight, index, padding_idx, scale_grad_by_freq, sparse)
    return rows.view(*indices.shape, weight.shape[1])
