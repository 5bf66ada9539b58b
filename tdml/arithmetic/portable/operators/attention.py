"""Scaled dot-product attention, as two products with a softmax between them."""

import math

import torch
from torch import Tensor

from tdml.arithmetic.portable.operators.base import require_float32
from tdml.arithmetic.portable.operators.basic import broadcast
from tdml.arithmetic.portable.operators.dropout import dropout
from tdml.arithmetic.portable.operators.products import matmul
from tdml.arithmetic.portable.operators.softmax import softmax
from tdml.arithmetic.portable.table import implements


@implements("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    bits: int,
) -> Tensor:
    if min(query.ndim, key.ndim, value.ndim) < (3 if enable_gqa else 2):
        raise ValueError("Its query, key and value have too few dimensions.")
    if enable_gqa:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
    scores = matmul(query * scale, key.mT, bits=bits)
    if attn_mask is not None:
        scores = scores + broadcast(_additive(attn_mask), scores.shape)
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
    weights = softmax(scores, -1, zero_masked_rows=True)
    return matmul(dropout(weights, dropout_p, True) if dropout_p else weights, value, bits=bits)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Neighbouring query heads share a head of the keys or values."""
    *stack, shared, length, width = x.shape
    if not shared or heads % shared:
        raise ValueError(f"{heads} query heads cannot share {shared} heads of keys or values.")
    copies = broadcast(x.unsqueeze(-3), (*stack, shared, heads // shared, length, width))
    return copies.flatten(-4, -3)


def _additive(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask.new_full(mask.shape, -math.inf, dtype=torch.float32).masked_fill_(mask, 0)
    require_float32(mask)
    return mask
