"""Error feedback: what a codec drops from one message is added to the next."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from tdml.compression.base import Codec
from tdml.core.tensors import TensorSpec


def encode_with_feedback(
    codec: Codec, name: str, owed: Tensor, max_gain: float = 1
) -> tuple[dict[str, Tensor], Tensor | None]:
    """A message for the plain codec to decode, and what it leaves owing: None if nothing can be.

    A codec that drops entries may overwrite `owed`.
    """
    spec, encoded = TensorSpec.of(owed), codec.for_feedback(max_gain).encode(name, owed)
    if codec.specs(name, spec) == {name: spec}:
        return encoded, None
    plain = spec.dtype == "float32" and owed.is_cpu and owed.is_contiguous()
    if plain and codec.share < 1 and (entries := codec.entries(name, encoded, spec)):
        with np.errstate(over="ignore", invalid="ignore"):
            np.subtract.at(owed.view(-1).numpy(), *entries)
        return encoded, owed
    return encoded, owed - codec.decode(name, encoded, spec).to(owed.device)


class ErrorFeedback:
    """Encodes a stream of gradients for the plain codec to decode. Make a new one each round.

    The residuals are its whole state, so a trace that covers them can be replayed from any step.
    """

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._residuals: dict[str, Tensor] = {}

    @property
    def residuals(self) -> dict[str, Tensor]:
        """What is still owed, by layer. Later steps do not change these tensors."""
        return dict(self._residuals)

    def restore(self, residuals: Mapping[str, Tensor]) -> None:
        self._residuals = {name: residual.clone() for name, residual in residuals.items()}

    def encode(self, name: str, delta: Tensor) -> dict[str, Tensor]:
        owed = delta.detach()
        if name in self._residuals:
            owed = owed + self._residuals[name].to(owed.device)
        elif self._codec.share < 1:
            owed = owed.clone()
        encoded, residual = encode_with_feedback(self._codec, name, owed)
        if residual is not None:
            # One overflowing step must not spoil every message after it.
            self._residuals[name] = residual.nan_to_num_(0.0, 0.0, 0.0)
        return encoded
