"""Wraps the kernels that could let stray memory into a result, which no replay would reproduce."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tdml.core.torch_internals import sample_dirichlet

RECURRENT_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}

_UNINITIALISED = frozenset({"empty", "empty_like", "new_empty"})
_MAX_POOLS = {f"max_pool{n}d{form}": n for n in (1, 2, 3) for form in ("", "_with_indices")}
_UNPOOLS = {"max_unpool2d": 2, "max_unpool3d": 3}


def guarded(family: str, call: Callable[..., Any]) -> Callable[..., Any]:
    if family in _UNINITIALISED:
        return lambda *args, **kwargs: call(*args, **kwargs).zero_()
    if family == "embedding_bag":
        # Its other results are scratch space for the backward pass.
        return lambda *args, **kwargs: call(*args, **kwargs)[:1]
    if family in RECURRENT_GATES:
        return partial(_recurrent, call, RECURRENT_GATES[family])
    if family == "_sample_dirichlet":
        return sample_dirichlet
    if family in _MAX_POOLS:
        return partial(_max_pool, call, _MAX_POOLS[family])
    if family in _UNPOOLS:
        return partial(_max_unpool, _UNPOOLS[family])
    return partial(_GUARDS[family], call) if family in _GUARDS else call


def _bincount(
    call: Callable[..., Tensor], values: Tensor, weights: Tensor | None = None, minlength: int = 0
) -> Tensor:
    """The dry run has planned for `minlength` bins."""
    if values.numel() and (largest := int(values.max())) >= minlength:
        raise ValueError(f"bincount is given {largest}, and its minlength is only {minlength}.")
    return call(values, weights, minlength)


def _finite(call: Callable[..., Tensor], *parameters: Tensor) -> Tensor:
    """A sampler that draws until it accepts might never stop."""
    if not all(each.is_meta or each.isfinite().all() for each in parameters):
        raise ValueError("A distribution has a parameter that is not finite.")
    return call(*parameters)


def _fractional_pool(
    call: Callable[..., Any], images: Tensor, kernel: Any, size: Any, samples: Tensor
) -> Any:
    """The kernel places its windows by the samples, and does not look where that is."""
    if not samples.is_meta and not ((samples >= 0) & (samples < 1)).all():
        raise ValueError("Its random samples must be at least 0, and less than 1.")
    dimensions = samples.shape[-1]
    if images.ndim not in (dimensions + 1, dimensions + 2):
        raise ValueError("Its random samples do not fit its input.")
    windows = zip(kernel, size, images.shape[-dimensions:], strict=True)
    if not all(width > 0 and 0 < count <= room - width + 1 for width, count, room in windows):
        raise ValueError("Its windows do not fit in its input.")
    return call(images, kernel, size, samples)


def _max_pool(
    call: Callable[..., Any], dimensions: int, images: Tensor, *settings: Any, **named: Any
) -> Any:
    """For a window that holds only padding, the backward kernel writes outside its tensor."""
    names = "kernel_size", "stride", "padding", "dilation"
    given = dict(zip(names, settings, strict=False)) | named

    def by_dimension(setting: int | list[int]) -> list[int]:
        listed = [setting] if isinstance(setting, int) else setting
        return listed * dimensions if len(listed) == 1 else listed

    result = call(images, *settings, **named)
    pooled = result if isinstance(result, Tensor) else result[0]
    for size, windows, stride, padding, dilation in zip(
        images.shape[-dimensions:],
        pooled.shape[-dimensions:],
        by_dimension(given.get("stride") or given["kernel_size"]),
        by_dimension(given.get("padding", 0)),
        by_dimension(given.get("dilation", 1)),
        strict=True,
    ):
        starts = range(-padding, 0, stride)[:windows]  # of the windows that begin in the padding
        if dilation > size and any(start % dilation >= size for start in starts):
            raise ValueError(
                "Its dilation is wider than its input, and a window lies outside that."
            )
    return result


def _max_unpool(
    dimensions: int, values: Tensor, indices: Tensor, size: list[int], *_: object
) -> Tensor:
    """PyTorch's kernel lets threads race for a place that several windows name."""
    if values.shape != indices.shape or len(size) != dimensions or min(size) < 0:
        raise ValueError("Its values, indices and size do not fit each other.")
    leading = values.shape[:-dimensions]
    blank = values.new_zeros((*leading, math.prod(size)))
    filled = blank.scatter(-1, indices.flatten(-dimensions), values.flatten(-dimensions))
    return filled.reshape((*leading, *size))


def _multilabel_margin_loss(
    call: Callable[..., Tensor], scores: Tensor, target: Tensor, reduction: int = 1
) -> Tensor:
    if scores.shape != target.shape or not scores.numel() or reduction not in (0, 1, 2):
        raise ValueError("Its scores and targets do not fit each other.")
    return call(scores, target, reduction)


def _ctc_loss(
    call: Callable[..., Tensor],
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | list[int],
    target_lengths: Tensor | list[int],
    *settings: Any,
    **named: Any,
) -> Tensor:
    """The kernel indexes by the targets unchecked, and its memory grows with the longest."""
    steps, classes = len(log_probs), log_probs.shape[-1]
    # A length that is worked out from a mask is negative on a probe's made-up rows.
    inputs, lengths = (
        torch.as_tensor(each).long().clamp(min=0).flatten()
        for each in (input_lengths, target_lengths)
    )
    if log_probs.ndim == 2 and targets.ndim == 1:
        targets = targets[None]
    if targets.ndim == 1:
        targets = pad_sequence(list(targets[: lengths.sum()].split(lengths.tolist())), True)
    if len(targets) != len(lengths) or (lengths > targets.shape[1]).any():
        raise ValueError("Its target lengths do not fit its targets.")
    # Any target that is longer than the input has the same infinite loss.
    lengths, targets = lengths.clamp(max=steps + 1), targets[:, : steps + 1].long()
    targets = F.pad(targets * (torch.arange(targets.shape[1]) < lengths[:, None]), (0, 1))
    if ((targets < 0) | (targets >= classes)).any():
        raise ValueError(f"A target is none of its {classes} classes.")
    if not isinstance(input_lengths, Tensor):
        return call(log_probs, targets, inputs.tolist(), lengths.tolist(), *settings, **named)
    return call(log_probs, targets, inputs, lengths, *settings, **named)


def _weight_norm(call: Callable[..., Tensor], v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    # The fused kernel reads one gain for each slice, however few there are.
    if g.numel() != (1 if dim == -1 else v.shape[dim]) or not v.numel():
        raise ValueError(f"{g.numel()} gains do not fit weights of shape {tuple(v.shape)}.")
    return call(v, g, dim)


def _recurrent(
    call: Callable[..., Any],
    gates: int,
    sequence: Tensor,
    hidden: Tensor | list[Tensor],
    weights: list[Tensor],
    *settings: Any,
) -> Any:
    """The fused kernels leave it to `nn.RNNBase` to see that these shapes fit each other."""
    has_biases, layers, _dropout, train, bidirectional, batch_first = settings
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    directions, rows = 2 if bidirectional else 1, sequence.shape[0 if batch_first else 1]
    out, size = states[0].shape[-1], states[-1].shape[-1]
    expected: list[tuple[int, ...]] = []
    for layer in range(min(layers, len(weights))):
        matrices = [(gates * size, out * directions if layer else sequence.shape[-1])]
        matrices.append((gates * size, out))
        biases = [(gates * size,)] * 2 if has_biases else []
        projection = [(out, size)] if out != size else []
        expected += [*matrices, *biases, *projection] * directions
    if (
        sequence.ndim != 3
        or not expected
        or [tuple(weight.shape) for weight in weights] != expected
        or any(state.shape[:-1] != (layers * directions, rows) for state in states)
        or any(tensor.dtype != sequence.dtype for tensor in (*states, *weights))
    ):
        raise ValueError("Its weights, state and input do not fit each other.")
    if sequence.is_cuda and not train and torch.is_grad_enabled():
        # cuDNN has a backward pass only in training, which without dropout computes the same.
        settings = has_biases, layers, 0.0, True, bidirectional, batch_first
    return call(sequence, hidden, weights, *settings)


_GUARDS: dict[str, Callable[..., Any]] = {
    "_weight_norm": _weight_norm,
    "bincount": _bincount,
    "binomial": _finite,
    "poisson": _finite,
    "ctc_loss": _ctc_loss,
    "fractional_max_pool2d": _fractional_pool,
    "fractional_max_pool3d": _fractional_pool,
    "multilabel_margin_loss": _multilabel_margin_loss,
}
