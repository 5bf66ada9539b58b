"""PyTorch's own kernels, whose bits depend on the build, the device and the threads."""

import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.arithmetic.base import Arithmetic, Optimizer
from tdml.core import FormatError

# Kernels draw from the process's one generator, so seeding it and drawing must not be parted.
_GENERATOR_LOCK = threading.Lock()
# These choose a kernel, not a result; a stage always takes the same, plain one.
_KERNEL_SETTINGS = {"foreach", "fused", "capturable", "differentiable"}
ADAGRAD_START = "initial_accumulator_value"
"""The one setting that PyTorch takes from the constructor, and not from a parameter group."""


@cache
def settings_of(name: str) -> set[str]:
    arguments = inspect.signature(getattr(torch.optim, name)).parameters
    return set(arguments) - _KERNEL_SETTINGS - {"params", "lr"}


class _Native(Arithmetic):
    name, portable = "native", False

    def operator(self, name: str, native: Callable[..., Any]) -> Callable[..., Any]:
        return native

    @contextmanager
    def seeded(self, seed: int, device: torch.device) -> Iterator[None]:
        generator = torch.default_generator
        if device.type == "cuda":
            card = torch.cuda.current_device() if device.index is None else device.index
            generator = torch.cuda.default_generators[card]
        with _GENERATOR_LOCK:
            generator.manual_seed(seed)
            yield

    def optimizer(self, kind: str, groups: list[dict[str, Any]]) -> Optimizer:
        if any(set(group) - settings_of(kind) - {"params", "lr"} for group in groups):
            raise FormatError(f"The job gives {kind} a setting that it does not have.")
        # A card's default, foreach, needs a copy of all the weights that no plan allows for.
        plain = [group | {"foreach": False} for group in groups]
        start = {name: value for name, value in groups[0].items() if name == ADAGRAD_START}
        built: Optimizer = getattr(torch.optim, kind)(plain, **start)
        return built

    def noise(self, count: int) -> Tensor:
        return torch.rand(count, generator=torch.Generator().manual_seed(0))

    def total(self, values: Iterable[float]) -> float:
        return sum(values)

    def power(self, base: float, exponent: float) -> float:
        result: float = base**exponent
        return result

    def cos_pi(self, turn: float) -> float:
        return math.cos(math.pi * turn)

    def norm(self, tensor: Tensor, dtype: torch.dtype) -> float:
        wide = torch.promote_types(tensor.dtype, dtype)
        return float(torch.linalg.vector_norm(tensor, dtype=wide))

    def array_sum(self, array: NDArray[np.float64], axis: Any = None) -> NDArray[np.float64]:
        return np.asarray(array.sum(axis=axis))

    def sum_of_squares(self, vector: NDArray[np.float32]) -> float:
        return float(np.einsum("i,i->", vector, vector, dtype=np.float64))

    def for_hashing(self, tensor: Tensor) -> Tensor:
        return tensor


NATIVE: Arithmetic = _Native()
