"""What every codec promises, and the tensors that all of them treat alike."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.core import FormatError
from tdml.core.tensors import TensorSpec

MAX_VECTOR_SIZE = 4096
"""Vectors up to this size, such as biases and running statistics, keep every entry."""

Entries = tuple[NDArray[np.intp], NDArray[np.float32]]
"""Ascending positions in a flattened layer, and the values there. All others are zero."""


class Codec(ABC):
    """Turns one layer's update into tensors whose names, dtypes and shapes its spec alone fixes.

    Equal updates give equal bits, decoding gives the same bits on any machine, and an update that
    is not finite never decodes to one that is. Results may share memory with their inputs.
    """

    share: float = 1.0
    """Of a large layer's entries, those that it keeps."""

    def encode(self, name: str, delta: Tensor) -> dict[str, Tensor]:
        return self._form(TensorSpec.of(delta)).pack(name, delta.detach())

    def specs(self, name: str, spec: TensorSpec) -> dict[str, TensorSpec]:
        """Exactly what `encode` yields for a tensor of this spec."""
        return self._form(spec).specs(name, spec)

    def decode(self, name: str, encoded: Mapping[str, Tensor], spec: TensorSpec) -> Tensor:
        """Rebuild a layer from untrusted tensors. `encoded` may hold other layers' too."""
        form = self._checked_form(name, encoded, spec)
        return form.unpack(name, encoded, spec).to(spec.torch_dtype).reshape(spec.shape)

    def entries(self, name: str, encoded: Mapping[str, Tensor], spec: TensorSpec) -> Entries | None:
        """What `decode` would scatter, with the same checks. None if the layer is not sparse."""
        return self._checked_form(name, encoded, spec).entries(name, encoded)

    def for_feedback(self, max_gain: float = 1) -> "Codec":
        """An encoder of this format that enlarges what it keeps at most so many times.

        Below a gain of 2, its error is always smaller than its input.
        """
        return self

    def _checked_form(self, name: str, encoded: Mapping[str, Tensor], spec: TensorSpec) -> "Form":
        form = self._form(spec)
        for key, expected in form.specs(name, spec).items():
            found = TensorSpec.of(encoded[key]) if key in encoded else "missing"
            if found != expected:
                raise FormatError(f"In this update, {key} is {found}; it must be {expected}.")
        return form

    @abstractmethod
    def _form(self, spec: TensorSpec) -> "Form": ...


class Form(ABC):
    """One way to lay a tensor out. A codec picks a form for each layer by its spec."""

    @abstractmethod
    def specs(self, name: str, spec: TensorSpec) -> dict[str, TensorSpec]: ...

    @abstractmethod
    def pack(self, name: str, delta: Tensor) -> dict[str, Tensor]: ...

    @abstractmethod
    def unpack(self, name: str, encoded: Mapping[str, Tensor], spec: TensorSpec) -> Tensor:
        """The values in any shape and dtype, from tensors that are known to match `specs`."""

    def entries(self, name: str, encoded: Mapping[str, Tensor]) -> Entries | None:
        return None


class Verbatim(Form):
    def specs(self, name: str, spec: TensorSpec) -> dict[str, TensorSpec]:
        return {name: spec}

    def pack(self, name: str, delta: Tensor) -> dict[str, Tensor]:
        return {name: delta}

    def unpack(self, name: str, encoded: Mapping[str, Tensor], spec: TensorSpec) -> Tensor:
        return encoded[name]


class Rounded(Verbatim):
    def specs(self, name: str, spec: TensorSpec) -> dict[str, TensorSpec]:
        return {name: TensorSpec("bfloat16", spec.shape)}

    def pack(self, name: str, delta: Tensor) -> dict[str, Tensor]:
        return {name: delta.to(torch.bfloat16)}


class Truncated(Rounded):
    """Rounds toward zero, so that a change never overshoots and a variance stays positive."""

    def pack(self, name: str, delta: Tensor) -> dict[str, Tensor]:
        values = delta.float()
        truncated = (values.view(torch.int32) & -(1 << 16)).view(torch.float32)
        return {name: torch.where(values.isnan(), values, truncated).to(torch.bfloat16)}


class Identity(Codec):
    def _form(self, spec: TensorSpec) -> Form:
        return Verbatim()


class Lossy(Codec):
    """Spares the tensors that must not be approximated, or are too small to be worth it."""

    def _form(self, spec: TensorSpec) -> Form:
        dtype, size = spec.torch_dtype, math.prod(spec.shape)
        if not dtype.is_floating_point or dtype.itemsize == 1 or size == 0:
            return Verbatim()
        if len(spec.shape) < 2 and size <= MAX_VECTOR_SIZE:
            return Truncated() if dtype.itemsize > 2 else Verbatim()
        return self._weight_form(spec)

    @abstractmethod
    def _weight_form(self, spec: TensorSpec) -> Form: ...
