"""Portable arithmetic, as a stage sees it."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.arithmetic.base import Arithmetic, Optimizer
from tdml.arithmetic.portable import examples, random_stream, scalars, table
from tdml.arithmetic.portable.definition.optimizers import sum_of_squares
from tdml.arithmetic.portable.definition.sums import sum_over
from tdml.arithmetic.portable.dtypes import with_plain_nans
from tdml.arithmetic.portable.optimizers import PortableOptimizer


class Portable(Arithmetic):
    portable = True
    scratch_copies = 3  # a float64 copy of each, and a float32 one on the way there

    def __init__(self, name: str, bits: int) -> None:
        self.name, self.bits = name, bits

    def operator(self, name: str, native: Callable[..., Any]) -> Callable[..., Any]:
        return table.operator(name, native, self.bits)

    def seeded(self, seed: int, device: torch.device) -> AbstractContextManager[None]:
        return random_stream.seeded(seed)

    def optimizer(self, kind: str, groups: list[dict[str, Any]]) -> Optimizer:
        return PortableOptimizer(kind, groups, self.bits)

    def noise(self, count: int) -> Tensor:
        return examples.noise(count).abs_()

    def total(self, values: Iterable[float]) -> float:
        return scalars.total(values)

    def power(self, base: float, exponent: float) -> float:
        return scalars.power(base, exponent)

    def cos_pi(self, turn: float) -> float:
        return scalars.cos_pi(turn)

    def norm(self, tensor: Tensor, dtype: torch.dtype) -> float:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return math.sqrt(float(sum_of_squares(real.detach())))

    def array_sum(self, array: NDArray[np.float64], axis: Any = None) -> NDArray[np.float64]:
        """NumPy's own order depends on the strides, and on the size of its buffers."""
        values = torch.from_numpy(np.asarray(array))
        named = range(values.ndim) if axis is None else np.atleast_1d(axis).tolist()
        dims = sorted(each % values.ndim for each in named)
        return np.asarray(sum_over(values, dims).squeeze(dims).numpy())

    def sum_of_squares(self, vector: NDArray[np.float32]) -> float:
        return float(sum_of_squares(torch.from_numpy(vector)))

    def for_hashing(self, tensor: Tensor) -> Tensor:
        return with_plain_nans(tensor)
