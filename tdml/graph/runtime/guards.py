"""Wraps the kernels that could let stray memory into a result, which no replay would reproduce."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

RECURRENT_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}

_UNINITIALISED = frozenset({"empty", "empty_like", "new_empty"})


def guarded(family: str, call: Callable[..., Any]) -> Callable[..., Any]:
    if family in _UNINITIALISED:
        return lambda *args, **kwargs: call(*args, **kwargs).zero_()
    if family == "embedding_bag":
        # Its other results are scratch space for the backward pass.
        return lambda *args, **kwargs: call(*args, **kwargs)[:1]
    if family in RECURRENT_GATES:
        return partial(_recurrent, call, RECURRENT_GATES[family])
    return partial(_weight_norm, call) if family == "_weight_norm" else call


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
    has_biases, layers, _dropout, _train, bidirectional, batch_first = settings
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
    return call(sequence, hidden, weights, *settings)
