"""Layer normalisation and RMS normalisation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.layer_norm import normalise_rows, normalise_rows_gradient
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.operators.base import Function, require_float32
from tdml.arithmetic.portable.table import implements


class _Normalise(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool
    ) -> Tensor:
        y, mean, scale = normalise_rows(x, weight, bias, eps, centre)
        ctx.save_for_backward(x, weight, mean, scale)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient, wanted = gradient.contiguous(), ctx.needs_input_grad
        of_input, terms = normalise_rows_gradient(gradient, *ctx.saved_tensors)
        of_weight = tree_sum(terms, 0)[0] if wanted[1] else None
        return of_input, of_weight, tree_sum(gradient, 0)[0] if wanted[2] else None, None, None


def _normalise(
    x: Tensor, shape: Sequence[int], affine: list[Tensor | None], eps: float, *, centre: bool
) -> Tensor:
    require_float32(x, *affine)
    shapes = [x.shape[-len(shape) :], *(each.shape for each in affine if each is not None)]
    if not shape or any(each != tuple(shape) for each in shapes):
        raise ValueError(f"Its input, weight and bias do not all end in the shape {tuple(shape)}.")
    if not (width := math.prod(shape)):
        return x.clone()
    weight, bias = (None if each is None else each.flatten() for each in affine)
    rows = x.reshape(-1, width).contiguous()
    return _Normalise.of(rows, weight, bias, eps, centre).view(x.shape)


@implements("layer_norm")
def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _normalise(x, normalized_shape, [weight, bias], eps, centre=True)


@implements("rms_norm")
def rms_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalise(x, normalized_shape, [weight, None], eps, centre=False)
