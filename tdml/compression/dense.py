"""Codecs that keep every entry, at a lower precision."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from tdml.compression.base import Form, Lossy, Rounded, Verbatim
from tdml.core.tensors import TensorSpec

_BLOCK_SIZE = 256
_LEVELS = 127


class Bf16(Lossy):
    def _weight_form(self, spec: TensorSpec) -> Form:
        return Rounded() if spec.torch_dtype.itemsize > 2 else Verbatim()


class Int8(Lossy):
    def _weight_form(self, spec: TensorSpec) -> Form:
        return Quantised()


class Quantised(Form):
    """A byte an entry, and a scale for each block so that an outlier coarsens only its own."""

    def specs(self, name: str, spec: TensorSpec) -> dict[str, TensorSpec]:
        size = math.prod(spec.shape)
        return {
            name: TensorSpec("int8", (size,)),
            f"{name}.scales": TensorSpec("float32", (-(-size // _BLOCK_SIZE),)),
        }

    def pack(self, name: str, delta: Tensor) -> dict[str, Tensor]:
        blocks = _blocks(delta).float()
        scales = torch.maximum(blocks.amax(1), -blocks.amin(1)).abs() / blocks.new_tensor(_LEVELS)
        # A block of zeros divides to NaN, as does one that is not finite; its scale tells which.
        levels = (blocks / scales[:, None]).nan_to_num_(0.0).round_().clamp_(-_LEVELS, _LEVELS)
        return {name: levels.to(torch.int8).view(-1)[: delta.numel()], f"{name}.scales": scales}

    def unpack(self, name: str, encoded: Mapping[str, Tensor], spec: TensorSpec) -> Tensor:
        blocks = _blocks(encoded[name]).float().mul_(encoded[f"{name}.scales"][:, None])
        return blocks.view(-1)[: encoded[name].numel()]


def _blocks(tensor: Tensor) -> Tensor:
    flat, padding = tensor.reshape(-1), -tensor.numel() % _BLOCK_SIZE
    return (F.pad(flat, (0, padding)) if padding else flat).reshape(-1, _BLOCK_SIZE)
