"""All that a stage asks of an arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch


class Arithmetic(ABC):
    name: str
    portable: bool
    """Whether every machine gives the same bits. Otherwise only those of one profile do."""

    @abstractmethod
    def operator(self, name: str, native: Callable[..., Any]) -> Callable[..., Any]:
        """What runs a graph's operator, such as `add.Tensor`, in place of `native`."""

    @abstractmethod
    def seeded(self, seed: int, device: torch.device) -> AbstractContextManager[None]:
        """Within it, the random numbers that operators draw depend only on `seed`."""
