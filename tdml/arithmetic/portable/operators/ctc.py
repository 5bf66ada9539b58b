"""The loss of connectionist temporal classification."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tdml.arithmetic.portable.definition.functions import exp
from tdml.arithmetic.portable.definition.sums import scatter_sum
from tdml.arithmetic.portable.operators.base import Function, require_float32
from tdml.arithmetic.portable.operators.basic import div
from tdml.arithmetic.portable.operators.casts import cast
from tdml.arithmetic.portable.operators.class_losses import MEAN, reduced
from tdml.arithmetic.portable.operators.indexing import flat_places
from tdml.arithmetic.portable.operators.rows import checked
from tdml.arithmetic.portable.operators.softmax import logsumexp
from tdml.arithmetic.portable.table import implements


def _step(paths: Tensor, skips: Tensor) -> Tensor:
    """A path stays in its state, moves to the next, or skips one where `skips` allows."""
    padded = F.pad(paths, (2, 0), value=-math.inf)
    skipping = padded[:, :-2].masked_fill(~skips, -math.inf)
    return logsumexp(torch.stack([paths, padded[:, 1:-1], skipping]), 0)


class _Alignments(Function):
    """Each row's loss. Its states are its labels, with a blank before and after each."""

    @staticmethod
    def forward(
        ctx: Any, log_probs: Tensor, states: Tensor, steps: Tensor, labels: Tensor, finite: bool
    ) -> Tensor:
        scores = log_probs.gather(2, states.expand(len(log_probs), -1, -1))
        places = torch.arange(states.shape[1], device=states.device)
        skips = (states != states.roll(2, 1)) & (places & 1 == 1)
        paths = scores.new_zeros(states.shape).masked_fill_(places > 0, -math.inf)
        arriving = torch.empty_like(scores)
        for time, score in enumerate(scores):
            arriving[time] = _step(paths, skips) + score
            paths = torch.where(time < steps, arriving[time], paths)
        unfinished = (places > 2 * labels) | (places < 2 * labels - 1)
        ends = F.pad(paths, (1, 0), value=-math.inf).gather(
            1, 2 * labels + places.new_tensor([0, 1])
        )
        losses = -logsumexp(ends, 1)
        dropped = (losses == math.inf) & finite
        ctx.save_for_backward(
            log_probs, states, steps, skips, unfinished, arriving, losses, dropped
        )
        return losses.masked_fill(dropped, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        log_probs, states, steps, skips, unfinished, arriving, losses, dropped = ctx.saved_tensors
        every_state = states.expand(len(log_probs), -1, -1)
        scores, skips = log_probs.gather(2, every_state), skips.roll(-2, 1).flip(1)
        leaving = last = scores.new_zeros(states.shape).masked_fill_(unfinished, -math.inf)
        shares = torch.empty_like(scores)
        for time in reversed(range(len(scores))):
            leaving = torch.where(time < steps - 1, leaving, last)
            shares[time] = exp(arriving[time] + leaving + losses[:, None])
            leaving = _step((leaving + scores[time]).flip(1), skips).flip(1)
        used = scatter_sum(
            shares.view(-1, 1), flat_places(log_probs, 2, every_state), log_probs.numel()
        )
        # PyTorch's gradient has the first term too. A log-softmax before it cancels that.
        result = (exp(log_probs) - used.view(log_probs.shape)) * gradient[:, None]
        unused = torch.arange(len(scores), device=steps.device)[:, None, None] >= steps
        return result.masked_fill_(unused | dropped[:, None], 0), None, None, None, None


@implements("ctc_loss")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    require_float32(log_probs)
    batch = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    longest, rows, classes = batch.shape
    # A length that is worked out from a mask is negative on a probe's made-up rows.
    steps, labels = (
        cast(torch.as_tensor(each, device=batch.device), torch.int64).clamp(min=0).reshape(rows, 1)
        for each in (input_lengths, target_lengths)
    )
    if targets.ndim == 1 and log_probs.ndim == 2:
        targets = targets.expand(rows, -1)
    elif targets.ndim == 1:
        targets = pad_sequence(list(targets[: labels.sum()].split(labels[:, 0].tolist())), True)
    # Any target that is longer than the input has the same infinite loss.
    labels = checked(labels, targets.shape[1] + 1).clamp(max=longest + 1)
    targets = cast(targets[:, : longest + 1], torch.int64)
    beyond = torch.arange(targets.shape[1], device=batch.device) >= labels
    states = labels.new_full((rows, 2 * targets.shape[1] + 1), blank)
    states[:, 1::2] = targets.masked_fill(beyond, blank)
    steps, states = checked(steps, longest + 1), checked(states, classes)
    losses = _Alignments.of(batch, states, steps, labels, zero_infinity)
    if reduction == MEAN:
        losses = div(losses, labels[:, 0].clamp(min=1))
    return reduced(losses if log_probs.ndim == 3 else losses[0], reduction)
