"""Normalisation of channels: over the batch, over each sample, or in groups."""

import math
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.batch_norm import (
    batch_norm_gradient,
    channel_gradient_sums,
    channel_moments,
    normalise_channels,
)
from tdml.arithmetic.portable.definition.functions import sqrt
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.operators.base import Function, require_float32
from tdml.arithmetic.portable.operators.basic import add, mul
from tdml.arithmetic.portable.operators.layer_norm import layer_norm
from tdml.arithmetic.portable.table import implements


class _Normalise(Function):
    """With `own`, the mean and the variance are those of `x`, and the gradient passes them too."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        own: bool,
    ) -> Tensor:
        rows, inverse = _rows(x), sqrt(variance + eps).reciprocal_()
        scale = inverse if weight is None else inverse * weight
        ctx.save_for_backward(rows, mean, inverse, scale)
        ctx.own = own
        shift = torch.zeros_like(mean) if bias is None else bias
        return _shaped(normalise_channels(rows, mean, scale, shift), x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, mean, inverse, scale), wanted = ctx.saved_tensors, ctx.needs_input_grad
        of_rows, of_x, of_weight, total = _rows(gradient), None, None, None
        if ctx.own or wanted[1] or wanted[2]:
            total, centred = channel_gradient_sums(of_rows, rows, mean)
            of_weight = centred * inverse
        if wanted[0] and ctx.own:
            assert total is not None and of_weight is not None
            offset, slope = total * (1 / len(rows)), (of_weight * inverse).mul_(1 / len(rows))
            of_x = _shaped(batch_norm_gradient(of_rows, rows, mean, offset, slope, scale), gradient)
        elif wanted[0]:
            of_x = _shaped(of_rows * scale, gradient)
        return of_x, of_weight if wanted[1] else None, total if wanted[2] else None, *[None] * 4


def _rows(x: Tensor) -> Tensor:
    return x.movedim(1, -1).flatten(0, -2)


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(len(like), *like.shape[2:], like.shape[1]).movedim(-1, 1)


def _by_own_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each channel's mean and unbiased variance."""
    if not (last := x.movedim(1, -1)).is_contiguous():
        x = last.contiguous().movedim(-1, 1)
    count = x.numel() // x.shape[1]
    mean, squares = channel_moments(_rows(x.detach()))
    result = _Normalise.of(x, weight, bias, mean, squares * (1 / count), eps, True)
    return result, mean, squares * (1 / (count - 1) if count > 1 else math.nan)


@implements("batch_norm")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Tensor:
    _check(x, weight, bias, running_mean, running_var)
    if not x.numel():
        return _affine(x.clone(), weight, bias)
    if training:
        result, mean, variance = _by_own_statistics(x, weight, bias, eps)
        _update(running_mean, mean, momentum)
        _update(running_var, variance, momentum)
        return result
    if running_mean is None or running_var is None:
        raise ValueError("Outside training it needs a running mean and a running variance.")
    mean, variance = running_mean.detach().clone(), running_var.detach()
    return _Normalise.of(x, weight, bias, mean, variance, eps, False)


@implements("instance_norm")
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Tensor:
    if not (use_input_stats and x.numel()):
        return batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps)
    _check(x, weight, bias, running_mean, running_var)
    planes = x.reshape(1, len(x) * x.shape[1], -1)
    result, *statistics = _by_own_statistics(planes, None, None, eps)
    for running, found in zip((running_mean, running_var), statistics, strict=True):
        if running is not None:
            _update(running, tree_sum(found.view(len(x), -1), 0)[0] * (1 / len(x)), momentum)
    return _affine(result.reshape(x.shape), weight, bias)


@implements("group_norm")
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = False,
) -> Tensor:
    _check(x, weight, bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels do not make {num_groups} equal groups.")
    if not x.numel():
        return _affine(x.clone(), weight, bias)
    groups = x.reshape(len(x) * num_groups, -1)
    return _affine(layer_norm(groups, groups.shape[1:], eps=eps).reshape(x.shape), weight, bias)


def _check(x: Tensor, *vectors: Tensor | None) -> None:
    require_float32(x, *vectors)
    if x.ndim < 2 or any(each is not None and each.shape != x.shape[1:2] for each in vectors):
        raise ValueError(
            f"Its input has the shape {tuple(x.shape)}, and its weights and statistics must each "
            "have one value for each channel, which is the second dimension."
        )


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    x = x if weight is None else mul(x, weight.reshape(shape))
    return x if bias is None else add(x, bias.reshape(shape))


def _update(running: Tensor | None, found: Tensor, momentum: float) -> None:
    if running is not None:
        running.detach().mul_(1 - momentum).add_(found * momentum)
