"""A framework's batches, read later with the random numbers that they would have met now."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from tdml.core import JobError

_END = object()


class Generators:
    """A private copy of the global generators of PyTorch, NumPy and Python, as they are now."""

    def __init__(self) -> None:
        self._states = _states()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Draws inside advance the copy, and leave the global generators as they were."""
        outer = _states()
        _restore(self._states)
        try:
            yield
        finally:
            self._states = _states()
            _restore(outer)


class Batches(DataLoader[Any]):
    """Gives `read(epoch)`. Each time that it starts over at epoch 0, so do its random numbers."""

    def __init__(
        self, source: Any, read: Callable[[int], Iterable[Any]], length: int | None
    ) -> None:
        batching = getattr(source, "batch_sampler", None)
        super().__init__(source.dataset, batch_size=getattr(batching, "batch_size", None))
        owners = source, source.sampler, batching, getattr(batching, "sampler", None)
        held = (getattr(each, "generator", None) for each in owners)
        self.own_generators = [each for each in held if isinstance(each, torch.Generator)]
        self.read, self._length, self._epoch = read, length, 0
        self._start = self._generators = Generators()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The loader has no length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self._epoch:
            self._generators = copy.copy(self._start)
        generators = self._generators
        with generators.in_use():
            batches = iter(self.read(self._epoch))
        while True:
            with generators.in_use():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch


class ValidationDraws:
    """Takes the random numbers that a pass over the validation data would.

    Every pass takes some, and so changes the order or the augmentation of later training batches.
    """

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read, self._only_at_start = read, False

    def take(self) -> None:
        batches = iter(self._read())
        next(batches, None)
        if not self._only_at_start:
            before = _marks()
            for _ in batches:
                pass
            self._only_at_start = _marks() == before


def first_batch(batches: Batches, label: str) -> Any:
    """Reading it changes no later batch."""
    with ExitStack() as stack:
        for generator in batches.own_generators:
            stack.callback(generator.set_state, generator.get_state())
        batches.set_epoch(0)
        if (batch := next(iter(batches), None)) is None:
            raise JobError(f"{label} gives no batch. Check its Dataset and drop_last.")
        return batch


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _states() -> tuple[Any, Any, Any]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _restore(states: tuple[Any, Any, Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


def _marks() -> object:
    of_torch, (_, words, *position), of_python = _states()
    return of_torch.numpy().tobytes(), words.tobytes(), position, of_python
