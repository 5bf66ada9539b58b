"""Losses of regression, of binary labels and of margins."""

import math
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import functions
from tdml.arithmetic.portable.operators.activations import log_sigmoid, relu
from tdml.arithmetic.portable.operators.base import Function, require_float32
from tdml.arithmetic.portable.operators.basic import add, div, mul, sub
from tdml.arithmetic.portable.operators.class_losses import MEAN, reduced
from tdml.arithmetic.portable.operators.comparisons import equal
from tdml.arithmetic.portable.operators.functions import exp, log, sqrt
from tdml.arithmetic.portable.operators.indexing import gather
from tdml.arithmetic.portable.operators.norms import pairwise_distance
from tdml.arithmetic.portable.operators.rearranging import broadcast_tensors
from tdml.arithmetic.portable.operators.reductions import mean, total
from tdml.arithmetic.portable.operators.rows import checked
from tdml.arithmetic.portable.operators.selecting import absolute, masked_fill, minimum, where
from tdml.arithmetic.portable.table import implements


def _hinge(x: Tensor) -> Tensor:
    return x.masked_fill(x < 0, 0)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else mul(losses, weight.detach())


@implements("mse_loss")
def mse_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    error = sub(x, target)
    return reduced(error * error, reduction)


@implements("l1_loss")
def l1_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced(absolute(sub(x, target)), reduction)


def _huber(x: Tensor, target: Tensor, delta: float) -> Tensor:
    size = absolute(sub(x, target))
    near = masked_fill(size, size >= delta, delta)
    return near * (size - near * 0.5)


@implements("huber_loss")
def huber_loss(x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    return reduced(_huber(x, target, delta), reduction)


@implements("smooth_l1_loss")
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    if not beta:
        return l1_loss(x, target, reduction)
    return reduced(div(_huber(x, target, beta), beta), reduction)


@implements("kl_div")
def kl_div(x: Tensor, target: Tensor, reduction: int = MEAN, *, log_target: bool = False) -> Tensor:
    if log_target:
        return reduced(mul(exp(target), sub(target, x)), reduction)
    return reduced(mul(target, sub(log(target.masked_fill(target == 0, 1)), x)), reduction)


@implements("poisson_nll_loss")
def poisson_nll_loss(
    x: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    rate, log_rate = (exp(x), x) if log_input else (x, log(x + eps))
    losses = sub(rate, mul(target, log_rate))
    if full:
        count = target.to(losses.dtype).masked_fill(small := target <= 1, 1)
        stirling = count * log(count) - count + log(count * (2 * math.pi)) * 0.5
        losses = add(losses, stirling.masked_fill(small, 0))
    return reduced(losses, reduction)


class _BinaryCrossEntropy(Function):
    """With PyTorch's bounds, which keep it finite at 0 and at 1."""

    @staticmethod
    def forward(ctx: Any, p: Tensor, target: Tensor) -> Tensor:
        yes, no = (y.masked_fill_(y < -100, -100) for y in (functions.log(p), functions.log1p(-p)))
        ctx.save_for_backward(p, target, no - yes)
        return (target - 1) * no - target * yes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        p, target, slope = ctx.saved_tensors
        spread = (1 - p) * p
        spread.masked_fill_(spread < 1e-12, 1e-12)
        return gradient * (p - target) / spread, gradient * slope


@implements("binary_cross_entropy")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    require_float32(x, target)
    if any(((each < 0) | (each > 1)).any() for each in (x, target)):
        raise ValueError("Its inputs and targets must be from 0 to 1.")
    return reduced(_weighted(_BinaryCrossEntropy.of(x, target.reshape(x.shape)), weight), reduction)


@implements("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    yes = _weighted(mul(target, log_sigmoid(x)), pos_weight)
    return reduced(_weighted(sub(mul(target - 1, log_sigmoid(-x)), yes), weight), reduction)


@implements("soft_margin_loss")
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced(-log_sigmoid(mul(x, target)), reduction)


@implements("hinge_embedding_loss")
def hinge_embedding_loss(
    x: Tensor, target: Tensor, margin: float = 1.0, reduction: int = MEAN
) -> Tensor:
    x, target = broadcast_tensors([x, target.detach()])
    apart = _hinge(margin - x).masked_fill(target == 1, 0)
    return reduced(apart + x.masked_fill(equal(target, -1), 0), reduction)


@implements("margin_ranking_loss")
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = MEAN
) -> Tensor:
    return reduced(_hinge(margin - mul(target, sub(input1, input2))), reduction)


@implements("cosine_embedding_loss")
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = MEAN
) -> Tensor:
    squares = (total(x * x, target.ndim) + 1e-12 for x in (input1, input2))
    cosine = div(total(mul(input1, input2), target.ndim), sqrt(mul(*squares)))
    apart = where(equal(target, -1), _hinge(cosine - margin), cosine.new_zeros(()))
    return reduced(where(target == 1, 1 - cosine, apart), reduction)


@implements("triplet_margin_loss")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = MEAN,
) -> Tensor:
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = minimum(far, pairwise_distance(positive, negative, p, eps))
    return reduced(
        _hinge(sub(pairwise_distance(anchor, positive, p, eps) + margin, far)), reduction
    )


@implements("multi_margin_loss")
def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    rows = torch.atleast_2d(x)
    if p not in (1, 2) or (weight is not None and weight.shape != rows.shape[1:]):
        raise ValueError("Its p must be 1 or 2, and it takes one weight for each class.")
    classes = checked(target, rows.shape[1]).reshape(len(rows), 1)
    excess = relu(add(sub(margin, gather(rows, 1, classes)), rows))
    excess = excess.masked_fill(classes == torch.arange(rows.shape[1], device=x.device), 0)
    terms = _weighted(
        excess if p == 1 else excess * excess, None if weight is None else weight[classes]
    )
    return reduced(mean(terms, 1).view(target.shape), reduction)


@implements("multilabel_margin_loss")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    if x.shape != target.shape or not x.numel() or x.ndim > 2:
        raise ValueError("Its scores and targets do not fit each other.")
    rows, labels = torch.atleast_2d(x, target)
    count = rows.shape[1]
    ended = (checked(labels + 1, count + 1) == 0).cumsum(1) > 0
    labels = labels.masked_fill(ended, 0)
    named = torch.zeros_like(labels).scatter_add_(1, labels, (~ended).long()) > 0
    longest = max(int((~ended).sum(1).max()), 1)
    right = gather(rows, 1, labels[:, :longest])
    excess = relu(add(1 - right[:, :, None], rows[:, None]))
    excess = excess.masked_fill(ended[:, :longest, None] | named[:, None], 0)
    return reduced(div(total(excess, [1, 2]), count).view(x.shape[:-1]), reduction)
