"""All that a job asks of an arithmetic: every operation in which machines could round apart."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.core.digests import Bytes
from tdml.core.tensors import pack


class Optimizer(Protocol):
    """What a stage uses of a `torch.optim.Optimizer`."""

    param_groups: list[dict[str, Any]]

    @property
    def state(self) -> dict[Tensor, Any]: ...

    def step(self) -> None: ...


class Arithmetic(ABC):
    name: str
    portable: bool
    """Whether every machine gives the same bits. Otherwise only those of one profile do."""
    scratch_copies: int = 0
    """How many more copies of its operands and result an operator needs than PyTorch's does."""

    @abstractmethod
    def operator(self, name: str, native: Callable[..., Any]) -> Callable[..., Any]:
        """What runs a graph's operator, such as `add.Tensor`, in place of `native`."""

    @abstractmethod
    def seeded(self, seed: int, device: torch.device) -> AbstractContextManager[None]:
        """Within it, the random numbers that operators draw depend only on `seed`."""

    @abstractmethod
    def optimizer(self, kind: str, groups: list[dict[str, Any]]) -> Optimizer:
        """The one that `torch.optim` calls `kind`. `FormatError` if it lacks a setting."""

    @abstractmethod
    def noise(self, count: int) -> Tensor:
        """Values from 0 to 1, the same at every call."""

    @abstractmethod
    def total(self, values: Iterable[float]) -> float: ...

    @abstractmethod
    def power(self, base: float, exponent: float) -> float: ...

    @abstractmethod
    def cos_pi(self, turn: float) -> float:
        """cos(pi * turn)"""

    @abstractmethod
    def norm(self, tensor: Tensor, dtype: torch.dtype) -> float:
        """The Euclidean norm of all its values, summed in `dtype` or a wider one."""

    @abstractmethod
    def array_sum(self, array: NDArray[np.float64], axis: Any = None) -> NDArray[np.float64]: ...

    @abstractmethod
    def sum_of_squares(self, vector: NDArray[np.float32]) -> float:
        """In float64."""

    @abstractmethod
    def for_hashing(self, tensor: Tensor) -> Tensor:
        """The tensor with none of the bits that honest machines may differ in. Often no copy."""

    def pack(self, tensors: Mapping[str, Tensor]) -> Iterator[Bytes]:
        """The bytes of computed tensors, for whatever is hashed or sent."""
        return pack({name: self.for_hashing(tensor) for name, tensor in tensors.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        from tdml.arithmetic import arithmetic_named  # which imports this module

        return arithmetic_named, (self.name,)
