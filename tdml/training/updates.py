"""What a stage hands in: the change in its parameters, and the final value of its buffers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tdml.blobs import Blobs
from tdml.compression import codec
from tdml.digests import Digest
from tdml.records import Record
from tdml.tensors import TensorSpec, unpack, whole
from tdml.training.parts import Part


class Update(Record, frozen=True):
    """Its digest is the gradient hash on the chain."""

    parts: dict[int, Digest]
    rows: int = 0
    """In a federated job, how many rows the trainer says that it has."""


def _delta_spec(spec: TensorSpec) -> TensorSpec:
    # The difference of two 16-bit weights is exact in float32, and often not in 16 bits.
    return TensorSpec("float32", spec.shape) if spec.dtype in ("float16", "bfloat16") else spec


def update_specs(part: Part, compression: str | None) -> dict[str, TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for tensor in part.tensors:
        if tensor.role == "trainable":
            specs |= codec(compression).specs(tensor.name, _delta_spec(tensor.spec))
        else:
            specs[tensor.name] = tensor.spec
    return specs


@torch.no_grad()
def encode_part(
    part: Part, start: Mapping[str, Tensor], final: Mapping[str, Tensor], compression: str | None
) -> dict[str, Tensor]:
    """Encode one part of an update. `start` is used up: it is overwritten to save a copy."""
    encoded: dict[str, Tensor] = {}
    for tensor in part.tensors:
        value = whole(final[tensor.name].detach()).cpu()
        if tensor.role == "trainable":
            delta = start[tensor.name].to(_delta_spec(tensor.spec).torch_dtype)
            torch.sub(value.to(delta.dtype), delta, out=delta)
            encoded |= codec(compression).encode(tensor.name, delta)
        else:
            encoded[tensor.name] = value
    return encoded


def decode_part(
    part: Part, digest: Digest, blobs: Blobs, compression: str | None
) -> dict[str, Tensor]:
    """Deltas for the part's parameters and values for its buffers; else `FormatError`."""
    encoded = unpack(blobs.get(digest), update_specs(part, compression))
    return {
        tensor.name: codec(compression).decode(tensor.name, encoded, _delta_spec(tensor.spec))
        if tensor.role == "trainable"
        else encoded[tensor.name]
        for tensor in part.tensors
    }
