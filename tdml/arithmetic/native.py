"""PyTorch's own kernels, whose bits depend on the build, the device and the threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tdml.arithmetic.base import Arithmetic

# Kernels draw from the process's one generator, so seeding it and drawing must not be parted.
_GENERATOR_LOCK = threading.Lock()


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


NATIVE: Arithmetic = _Native()
