"""Portable arithmetic, as a stage sees it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from tdml.arithmetic.base import Arithmetic
from tdml.arithmetic.portable import random_stream, table


class Portable(Arithmetic):
    portable = True

    def __init__(self, name: str, bits: int) -> None:
        self.name, self.bits = name, bits

    def operator(self, name: str, native: Callable[..., Any]) -> Callable[..., Any]:
        return table.operator(name, native, self.bits)

    def seeded(self, seed: int, device: torch.device) -> AbstractContextManager[None]:
        return random_stream.seeded(seed)
