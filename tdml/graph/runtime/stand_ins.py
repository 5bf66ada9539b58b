"""Results of the right shape, for the kernels that cannot give one without values.

A dry run has no values, so it calls these. A selection then takes every item, which is the most
that it can. The tracer uses those whose shapes are fixed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _nonzero(mask: Tensor) -> Tensor:
    return mask.new_empty((mask.numel(), mask.ndim), dtype=torch.int64)


def _coordinates(mask: Tensor) -> tuple[Tensor, ...]:
    return _nonzero(torch.atleast_1d(mask)).unbind(1)


def _masked_select(values: Tensor, mask: Tensor) -> Tensor:
    return values.masked_fill(mask, 0).flatten()


def _bincount(values: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    floats = torch.float32 if getattr(weights, "dtype", None) == torch.float32 else torch.float64
    return values.new_empty((minlength,), dtype=torch.int64 if weights is None else floats)


def _histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    return values.new_empty((bins,))


def _median(values: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Its meta kernel takes itself for CUDA's, which a node refuses as not deterministic."""
    return values.max(dim, keepdim)


def _fractional_pool(images: Tensor, kernel: Any, size: Any, samples: Tensor) -> tuple[Tensor, ...]:
    leading = images.shape[: -len(size)]
    largest = images.amax(tuple(range(-len(size), 0)), keepdim=True).expand(*leading, *size).clone()
    return largest, torch.empty_like(largest, dtype=torch.int64)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    losses = (log_probs * log_probs).sum((0, -1))
    if log_probs.is_meta:  # the kernel keeps a table of every alignment, and its gradient another
        steps = len(log_probs)
        table = losses.new_empty((2 * steps, 2 * min(targets.shape[-1], steps + 1) + 1))
        losses = (losses[..., None, None] + table).exp().sum((-2, -1))
    return losses.sum() if reduction else losses


def _multilabel_margin_loss(scores: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    losses = (scores * target).sum(-1)
    return losses.sum() if reduction else losses


FIXED_SHAPES: dict[str, Callable[..., Any]] = {
    "bincount.default": _bincount,
    "ctc_loss.Tensor": _ctc_loss,
    "ctc_loss.IntList": _ctc_loss,
    "fractional_max_pool3d.default": _fractional_pool,
    "multilabel_margin_loss.default": _multilabel_margin_loss,
    "_sample_dirichlet.default": lambda concentration, generator=None: concentration.exp(),
    "binomial.default": lambda count, prob, generator=None: (count * prob).detach(),
}
_STAND_INS: dict[str, Callable[..., Any]] = FIXED_SHAPES | {
    "histc.default": _histc,
    "median.dim": _median,
    "nonzero.default": _nonzero,
    "argwhere.default": _nonzero,
    "nonzero_numpy.default": _coordinates,
    "where.default": _coordinates,
    "masked_select.default": _masked_select,
}


def with_stand_in(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    if (stand_in := _STAND_INS.get(name)) is None:
        return call
    return lambda *args, **kwargs: (stand_in if args[0].is_meta else call)(*args, **kwargs)
