"""One layer of an update, whole or as the few entries that a sparse code keeps."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_BFLOAT16_BITS, _FLOAT64_BITS = 8, 53


@dataclass(frozen=True, eq=False)
class SparseLayer:
    """A float32 layer. Whatever takes one gives the bits that it would for the `dense` tensor."""

    shape: torch.Size
    positions: NDArray[np.intp]
    """Ascending, in the flattened layer. All other values are zero."""
    values: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def at(self, positions: NDArray[np.intp]) -> Tensor:
        found = np.zeros(len(positions), np.float32)
        if len(self.positions):
            nearest = np.searchsorted(self.positions, positions).clip(max=len(self.positions) - 1)
            kept = self.positions[nearest] == positions
            found[kept] = self.values.numpy()[nearest[kept]]
        return torch.from_numpy(found)

    @cached_property
    def exact_squared_norm(self) -> float | None:
        """The sum of its squares, if no order of summing them in float64 would round.

        A square of a bfloat16 value has 16 bits, so that holds unless they differ vastly in size.
        """
        values = self.values.numpy()
        if not len(values) or (values.view(np.uint32) & 0xFFFF).any():
            return None
        total = float(np.einsum("i,i->", values, values, dtype=np.float64))
        least = float(np.abs(values).min())
        # Every value is a multiple of this, so every partial sum is a multiple of its square.
        unit = 2.0 ** (math.frexp(least)[1] - _BFLOAT16_BITS)
        return total if least and total < unit**2 * 2 ** (_FLOAT64_BITS - 1) else None


Layer = Tensor | SparseLayer


def dense(layer: Layer) -> Tensor:
    if isinstance(layer, Tensor):
        return layer
    flat = np.zeros(layer.shape.numel(), np.float32)
    flat[layer.positions] = layer.values.numpy()
    return torch.from_numpy(flat).view(layer.shape)
