"""Encoding a round's change in the weights, with error feedback in a sparse job.

What an update leaves out is its residual, which the pipeline carries and adds to its next change.
A pipeline that starts afresh loses it. One whose update is left out of the aggregate keeps it.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tdml.compression import codec, encode_with_feedback
from tdml.core.tensors import whole
from tdml.training.parts import Part
from tdml.training.spec import Task
from tdml.training.state_codec import RESIDUAL, StateCodec, by_parameter
from tdml.training.updates import delta_spec

DECAY = 0.9
"""The share of a residual that reaches the next update."""
HEAD_START = 0.5
"""The share of it that a pipeline adds to the model before it trains. With none, it learns the same
thing again in every round until that is sent. With all, it trains a model that nobody else has."""
MAX_GAIN, GAIN_FALL = 1.5, 0.3
"""An entry waits for its turn, so it is sent enlarged, and the residual owes the excess back. That
fades out over this last share of the rounds, since no update follows the last to correct it."""
MAX_RESIDUAL = 2
"""As a multiple of its layer's largest weight. A larger one stems from a round that all but
diverged, and would fill the updates of many more."""


class UpdateEncoder:
    """Serves one round of one stage. Only one layer's residual is ever held at full size."""

    def __init__(self, task: Task, states: StateCodec, residuals: Mapping[str, Tensor]) -> None:
        """`residuals` are those that the round begins with, as they are stored."""
        self._recipe, self._place = task.spec.recipe, task.assignment
        self._states, self._before = states, by_parameter(residuals)
        self._codec = codec(self._recipe.compression, task.spec.arithmetic)
        self.residuals: dict[str, Tensor] = {}
        """Those that it ends with, for the parts that have been encoded."""

    def with_head_start(self, name: str, weights: Tensor) -> Tensor:
        """Where training begins, given the round's model. `weights` is overwritten."""
        residual = self._residual(name, weights)
        return weights if residual is None else weights.add_(residual.mul_(HEAD_START))

    @torch.no_grad()
    def encode(
        self, part: Part, start: Mapping[str, Tensor], final: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """`start` is that part of the round's model. It is overwritten to save a copy."""
        encoded: dict[str, Tensor] = {}
        for tensor in part.tensors:
            name, value = tensor.name, whole(final[tensor.name].detach()).cpu()
            if tensor.role != "trainable":
                encoded[name] = value
                continue
            residual = self._residual(name, start[name])
            delta = start[name].to(delta_spec(tensor.spec).torch_dtype)
            torch.sub(value.to(delta.dtype), delta, out=delta)
            if residual is not None:  # whose head start is in the change already
                delta.add_(residual.mul_(DECAY - HEAD_START))
            del residual
            encoded |= self._encode_layer(name, delta)
        return encoded

    def keep(self, name: str, residual: Tensor) -> None:
        self.residuals |= self._states.encode({f"{RESIDUAL}/{name}": residual}, self._place)

    def _encode_layer(self, name: str, owed: Tensor) -> dict[str, Tensor]:
        if not self._recipe.error_feedback:
            return self._codec.encode(name, owed)
        left = (self._recipe.rounds - self._place.round) / self._recipe.rounds
        gain = 1 + (MAX_GAIN - 1) * min(1, left / GAIN_FALL)
        encoded, residual = encode_with_feedback(self._codec, name, owed, gain)
        # An update that is not finite is left out, and must not spoil the next one.
        if residual is not None and math.isfinite(_peak(residual)):
            self.keep(name, residual)
        return encoded

    def _residual(self, name: str, weights: Tensor) -> Tensor | None:
        """A private copy of the layer's, if it has one that is of any use."""
        stored = {f"{slot}/{name}": value for slot, value in self._before.get(name, {}).items()}
        if (residual := dict(self._states.decode(stored)).get(key := f"{RESIDUAL}/{name}")) is None:
            return None
        if _peak(residual) > MAX_RESIDUAL * _peak(weights):
            return None
        return residual.clone() if key in stored else residual


def _peak(tensor: Tensor) -> float:
    """The largest magnitude, or NaN."""
    return float(torch.stack([tensor.amin(), tensor.amax()]).abs().max())
