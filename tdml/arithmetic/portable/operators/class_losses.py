"""Cross entropy and negative log likelihood."""

from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import softmax as kernels
from tdml.arithmetic.portable.operators.base import Function, require_float32
from tdml.arithmetic.portable.operators.basic import div, mul
from tdml.arithmetic.portable.operators.comparisons import equal
from tdml.arithmetic.portable.operators.reductions import mean, total
from tdml.arithmetic.portable.operators.rows import as_matrix, checked
from tdml.arithmetic.portable.operators.softmax import log_softmax
from tdml.arithmetic.portable.table import implements

NONE, MEAN, SUM = range(3)


def reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction not in (NONE, MEAN, SUM):
        raise ValueError(
            f"Its reduction is {reduction}, and must be 0 (none), 1 (mean) or 2 (sum)."
        )
    return losses if reduction == NONE else mean(losses) if reduction == MEAN else total(losses)


class _Pick(Function):
    """A column with one value from each row: of the scores, or of their log-softmax."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, classes: Tensor, normalise: bool) -> Tensor:
        y = kernels.log_softmax(scores.contiguous()) if normalise else scores
        ctx.save_for_backward(y if normalise else None, classes)
        ctx.shape = y.shape
        return y.gather(1, classes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        y, classes = ctx.saved_tensors
        result = gradient.new_zeros(ctx.shape) if y is None else kernels.scaled_exp(y, -gradient)
        return result.scatter_(1, classes, result.gather(1, classes) + gradient), None, None


def _rows(scores: Tensor, weight: Tensor | None) -> Tensor:
    """A row for each target, with a column for each class."""
    require_float32(scores, weight)
    rows = as_matrix(scores.movedim(int(scores.ndim > 1), -1), scores.ndim - 1)
    if not scores.ndim or not rows.shape[1]:
        raise ValueError(f"Scores of shape {tuple(scores.shape)} have no classes.")
    if weight is not None and weight.shape != rows.shape[1:]:
        raise ValueError(f"It has {rows.shape[1]} classes, and {weight.numel()} weights.")
    return rows


def _loss_by_index(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    *,
    normalise: bool,
    smoothing: float = 0.0,
) -> Tensor:
    rows = _rows(scores, weight)
    shape = (*scores.shape[:1], *scores.shape[2:]) if scores.ndim > 1 else ()
    if target.shape != (shape or target.shape) or target.numel() != len(rows):
        raise ValueError(
            f"Targets of shape {tuple(target.shape)} do not fit scores of {tuple(scores.shape)}."
        )
    target = (target.long() if target.dtype == torch.uint8 else target).reshape(len(rows), 1)
    ignored = equal(target, ignore_index)
    classes = checked(target.masked_fill(ignored, 0), rows.shape[1])
    if smoothing:
        rows, normalise = log_softmax(rows, 1), False
    losses, shares = -_Pick.of(rows, classes, normalise), (~ignored).float()
    if weight is not None:
        weight = weight.detach()
        shares = weight[classes].masked_fill(ignored, 0)
        losses = losses * shares
    if smoothing:
        spread = total(rows if weight is None else mul(rows, weight), 1, True)
        losses = losses * (1 - smoothing) - spread * (smoothing / rows.shape[1])
    losses = losses.masked_fill(ignored, 0).view(shape)
    return div(total(losses), total(shares)) if reduction == MEAN else reduced(losses, reduction)


@implements("nll_loss nll_loss_nd")
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
) -> Tensor:
    return _loss_by_index(x, target, weight, reduction, ignore_index, normalise=False)


@implements("cross_entropy_loss")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    if label_smoothing > 1:
        raise ValueError(f"Its label_smoothing is {label_smoothing}, and must be at most 1.")
    smoothing = max(label_smoothing, 0.0)
    if not target.is_floating_point():
        return _loss_by_index(
            x, target, weight, reduction, ignore_index, normalise=True, smoothing=smoothing
        )
    if target.shape != x.shape:
        raise ValueError(
            f"Probabilities of shape {tuple(target.shape)} do not fit scores of {tuple(x.shape)}."
        )
    probabilities = _rows(target, None)
    if smoothing:
        probabilities = probabilities * (1 - smoothing) + smoothing / probabilities.shape[1]
    terms = log_softmax(_rows(x, weight), 1) * probabilities
    losses = -total(terms if weight is None else mul(terms, weight), 1)
    return reduced(losses.view((len(x), *x.shape[2:]) if x.ndim > 1 else ()), reduction)
