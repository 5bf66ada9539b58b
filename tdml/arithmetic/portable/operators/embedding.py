"""Embeddings, alone and in bags."""

from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.sums import scatter_sum, sparse_sum
from tdml.arithmetic.portable.operators.base import Function
from tdml.arithmetic.portable.operators.basic import mul
from tdml.arithmetic.portable.operators.rows import checked, count_rows
from tdml.arithmetic.portable.operators.scattering import reduce_rows
from tdml.arithmetic.portable.table import implements

_BAG_MODES = {0: "sum", 1: "mean", 2: "amax"}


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
        if padding >= 0:
            (kept,) = torch.where(index != padding)
            gradient, index = gradient.index_select(0, kept), index[kept]
        total = sparse_sum if sparse else scatter_sum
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


@implements("embedding_bag")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor]:
    """As in a native job, PyTorch's other results are left out: they are scratch space."""
    count = offsets.numel() - include_last_offset
    if indices.ndim != 1 or offsets.ndim != 1 or count < 0 or mode not in _BAG_MODES:
        raise ValueError("It takes a list of indices, a list of offsets, and a mode of 0, 1 or 2.")
    offsets = checked(offsets, len(indices) + 1)
    if offsets[:1].any() or (offsets.diff() < 0).any():
        raise ValueError("Its offsets must start at 0, and never fall.")
    padding = -1 if padding_idx is None else range(len(weight))[padding_idx]
    rows = embedding(weight, indices, padding, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        rows = mul(rows, per_sample_weights.reshape(len(rows), 1))
    bags = count_rows(offsets[1:], len(indices) + 1)[:-1, 0].cumsum(0)
    bags = bags.masked_fill(indices == padding, count)  # one more bag, for what belongs in none
    return (reduce_rows(rows, bags, count + 1, _BAG_MODES[mode])[:count],)
