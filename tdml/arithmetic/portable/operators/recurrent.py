"""LSTM, GRU and plain recurrent layers, and their cells."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tdml.arithmetic.portable.operators.activations import relu
from tdml.arithmetic.portable.operators.base import require_float32
from tdml.arithmetic.portable.operators.dropout import dropout
from tdml.arithmetic.portable.operators.functions import sigmoid, tanh
from tdml.arithmetic.portable.operators.products import linear
from tdml.arithmetic.portable.table import implements

State = Sequence[Tensor]
"""The hidden state and, in an LSTM, the cell state."""

_MISFIT = "Its weights, state and input do not fit each other."


class _Kind(NamedTuple):
    gates: int
    states: int
    update: Callable[[Tensor, Tensor, State], State]
    """From the gates' inputs by the layer's input, those by its hidden state, and its state."""


class _Weights(NamedTuple):
    of_input: Tensor
    of_hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def _lstm(by_input: Tensor, by_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (by_input + by_hidden).tensor_split(4, -1)
    cell = sigmoid(forget) * state[1] + sigmoid(admit) * tanh(candidate)
    return sigmoid(emit) * tanh(cell), cell


def _gru(by_input: Tensor, by_hidden: Tensor, state: State) -> State:
    given, recalled = by_input.tensor_split(3, -1), by_hidden.tensor_split(3, -1)
    reset, keep = sigmoid(given[0] + recalled[0]), sigmoid(given[1] + recalled[1])
    candidate = tanh(given[2] + reset * recalled[2])
    return ((state[0] - candidate) * keep + candidate,)


_KINDS = {
    "lstm": _Kind(4, 2, _lstm),
    "gru": _Kind(3, 1, _gru),
    "rnn_tanh": _Kind(1, 1, lambda by_input, by_hidden, _: (tanh(by_input + by_hidden),)),
    "rnn_relu": _Kind(1, 1, lambda by_input, by_hidden, _: (relu(by_input + by_hidden),)),
}


def _step(kind: _Kind, by_input: Tensor, state: State, weights: _Weights, bits: int) -> State:
    by_hidden = linear(state[0], weights.of_hidden, weights.hidden_bias, bits=bits)
    # Nothing may broadcast below, since PyTorch would sum its gradient.
    gates = (*state[-1].shape[:-1], kind.gates * state[-1].shape[-1])
    if not by_input.shape == by_hidden.shape == gates:
        raise ValueError(_MISFIT)
    hidden, *rest = kind.update(by_input, by_hidden, state)
    if weights.projection is not None:
        hidden = linear(hidden, weights.projection, bits=bits)
    return hidden, *rest


def _states_in(kind: _Kind, hx: Tensor | State, dimensions: int) -> State:
    states = [hx] if isinstance(hx, Tensor) else hx
    if [each.ndim for each in states] != [dimensions] * kind.states:
        raise ValueError(_MISFIT)
    require_float32(*states)
    return states


def _cell(
    kind: _Kind,
    x: Tensor,
    hx: Tensor | State,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    *,
    bits: int,
) -> Tensor | State:
    by_input, weights = linear(x, w_ih, b_ih, bits=bits), _Weights(w_ih, w_hh, b_ih, b_hh)
    state = _step(kind, by_input, _states_in(kind, hx, 2), weights, bits)
    return state if len(state) > 1 else state[0]


def _run(
    kind: _Kind, sequence: Tensor, state: State, weights: _Weights, backwards: bool, bits: int
) -> tuple[Tensor, State]:
    steps = linear(sequence, weights.of_input, weights.input_bias, bits=bits).unbind()
    outputs = []
    for by_input in reversed(steps) if backwards else steps:
        state = _step(kind, by_input, state, weights, bits)
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if backwards else outputs), state


def _layers(
    kind: _Kind,
    x: Tensor,
    hx: Tensor | State,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    rate: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    bits: int,
) -> tuple[Tensor, ...]:
    states, directions = _states_in(kind, hx, 3), (False, True) if bidirectional else (False,)
    projects = states[0].shape[-1] != states[-1].shape[-1]
    runs, count = num_layers * len(directions), 2 + 2 * has_biases + projects
    if x.ndim != 3 or {len(each) for each in states} != {runs} or len(params) != runs * count:
        raise ValueError(_MISFIT)
    sequence = x.transpose(0, 1) if batch_first else x
    starts = list(zip(*(each.unbind() for each in states), strict=True))
    ends: list[State] = []
    for layer in range(num_layers):
        if layer and train and rate:
            sequence = dropout(sequence, rate, True)
        outputs = []
        for backwards in directions:
            own = params[len(ends) * count :][:count]
            weights = _Weights(*own[: count - projects])
            if projects:
                weights = weights._replace(projection=own[-1])
            output, end = _run(kind, sequence, starts[len(ends)], weights, backwards, bits)
            outputs.append(output)
            ends.append(end)
        sequence = torch.cat(outputs, -1) if bidirectional else outputs[0]
    last = (torch.stack(each) for each in zip(*ends, strict=True))
    return sequence.transpose(0, 1) if batch_first else sequence, *last


for _name, _kind in _KINDS.items():
    implements(f"{_name}.input")(partial(_layers, _kind))
    implements(f"{_name}_cell")(partial(_cell, _kind))
