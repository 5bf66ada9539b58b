"""A kernel: its definition, its known answer, and the backends that this machine may use for it."""

import logging
import math
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, update_wrapper
from importlib.util import find_spec
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from tdml.arithmetic.portable.errors import SelfTestError
from tdml.arithmetic.portable.examples import Examples, answer_of, on_device
from tdml.arithmetic.portable.modules import import_all

P = ParamSpec("P")
R = TypeVar("R")

KERNELS: list["Kernel[..., Any]"] = []

_NO_BACKENDS: frozenset[str] = frozenset()
_COMPILED = "fused"
_NAMES = frozenset({_COMPILED, "int8"})
_compiled_allowed = True
_DENORMAL = math.ulp(0.0)
_testing = threading.RLock()
_log = logging.getLogger(__name__)


def backends_named(listed: str | None) -> frozenset[str] | None:
    """Those that `TDML_BACKENDS` allows, or None for all."""
    if listed is None:
        return None
    names = frozenset(listed.replace(",", " ").split())
    for name in sorted(names - _NAMES - {"none"}):
        choices = ", ".join(sorted(_NAMES))
        _log.warning("TDML_BACKENDS names %r, which is no backend. Use %s or none.", name, choices)
    return names & _NAMES


_LISTED = backends_named(os.environ.get("TDML_BACKENDS"))
_allowed = ContextVar("allowed", default=_LISTED)


@dataclass(frozen=True)
class Backend:
    name: str
    run: Callable[..., Any]
    """It returns `NotImplemented`, with nothing changed, for arguments that it does not take."""
    devices: Collection[str]
    examples: Examples
    when: Callable[..., bool] | None
    """Whether it is worth calling. Its test calls it regardless, so the examples can be small."""


class Kernel(Generic[P, R]):
    """A function of tensors, with no autograd. Its first argument gives the device.

    Nothing runs on a device until it has passed its known-answer test there.
    """

    def __init__(self, definition: Callable[P, R], examples: Examples, answer: str) -> None:
        self.definition, self.examples, self.answer = definition, examples, answer
        self.name = definition.__name__
        self.backends: list[Backend] = []
        self._chosen: dict[tuple[torch.device, frozenset[str] | None, bool], list[Backend]] = {}
        update_wrapper(self, definition)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # Each thread has its own setting, and loading a library can change it after the tests.
        if not _DENORMAL + _DENORMAL:
            raise SelfTestError(
                "This thread flushes denormal numbers to zero, which portable arithmetic forbids. "
                "Call torch.set_flush_denormal(False)."
            )
        for backend in self.backends_on(cast(Tensor, args[0]).device):
            if backend.when and not backend.when(*args, **kwargs):
                continue
            if (result := backend.run(*args, **kwargs)) is not NotImplemented:
                return cast(R, result)
        return self.definition(*args, **kwargs)

    def backend(
        self,
        name: str,
        *,
        devices: Collection[str] = ("cpu",),
        examples: Examples = tuple,
        when: Callable[P, bool] | None = None,
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Offer a faster form. Compiled ones are tried first, and otherwise the latest offered.

        `examples` reach its own paths, and each loop that it may compile.
        """

        def register(run: Callable[P, R]) -> Callable[P, R]:
            self.backends.insert(0, Backend(name, run, devices, examples, when))
            return run

        return register

    def backends_on(self, device: torch.device) -> list[Backend]:
        """Those that pass their tests, or a `SelfTestError` if the definition fails its own."""
        allowed = _allowed.get()
        key = device, allowed, _compiled_allowed and allowed != _NO_BACKENDS
        if (chosen := self._chosen.get(key)) is None:
            with _testing, torch.no_grad():
                if (chosen := self._chosen.get(key)) is None:
                    chosen = self._chosen[key] = [] if device.type == "meta" else self._choose(*key)
        return chosen

    def answer_on(self, device: torch.device) -> str:
        """What the definition alone makes of the examples."""
        with only_backends(()):
            return answer_of(self.definition, on_device(self.examples(), device))

    def _choose(
        self, device: torch.device, allowed: frozenset[str] | None, compiled: bool
    ) -> list[Backend]:
        if allowed == _NO_BACKENDS:
            if (answer := self.answer_on(device)) != self.answer:
                raise SelfTestError(
                    f"PyTorch {torch.__version__} on {device} gives {answer} for the portable "
                    f"kernel {self.name}, whose known answer is {self.answer}. Turn off flushing "
                    "of denormal numbers, or install another build of PyTorch."
                )
            return []
        with only_backends(()):
            self.backends_on(device)
        import_all("backends")
        if compiled and device.type == "cpu" and (allowed is None or _COMPILED in allowed):
            _load_compiled()
        return [
            each
            for each in sorted(self.backends, key=lambda each: each.name != _COMPILED)
            if (allowed is None or each.name in allowed)
            and (compiled or each.name != _COMPILED)
            and device.type in each.devices
            and self._passes(each, device)
        ]

    def _passes(self, backend: Backend, device: torch.device) -> bool:
        def examples() -> Iterable[tuple[Any, ...]]:
            return on_device([*self.examples(), *backend.examples()], device)

        taken = False
        try:
            for ours, theirs in zip(examples(), examples(), strict=True):
                if (result := backend.run(*theirs)) is NotImplemented:
                    continue
                with only_backends(()):
                    expected = answer_of(self.definition, [ours])
                if answer_of(lambda *_, given=result: given, [theirs]) != expected:
                    _log.warning("The %s backend of %s is wrong here.", backend.name, self.name)
                    return False
                taken = True
        except Exception as error:  # the definition can always take its place
            _log.warning("The %s backend of %s fails here: %s", backend.name, self.name, error)
            return False
        return taken


def kernel(examples: Examples, answer: str) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """`answer` is the digest of what the function gives for `examples`, on every machine."""

    def register(definition: Callable[P, R]) -> Kernel[P, R]:
        KERNELS.append(made := Kernel(definition, examples, answer))
        return made

    return register


@contextmanager
def only_backends(names: Iterable[str]) -> Iterator[None]:
    """In this thread, use no others. `TDML_BACKENDS` does that for a whole process."""
    token = _allowed.set(frozenset(names))
    try:
        yield
    finally:
        _allowed.reset(token)


def allow_compiled(allowed: bool) -> None:
    """In every thread. Compiling takes a while, unless another process has filled numba's cache."""
    global _compiled_allowed
    _compiled_allowed = allowed


@cache
def _load_compiled() -> None:
    try:
        if find_spec("numba"):
            import_all("backends.fused")
    except Exception as error:  # such as a numba that is too old for its NumPy
        _log.warning("Portable jobs will be slower, since numba does not load: %s", error)


def self_test(device: str) -> dict[str, list[str]]:
    """Test every kernel now. Gives the backends that each will use, or raises `SelfTestError`."""
    import_all("definition")
    place = torch.empty(0, device=device).device
    return {each.name: [b.name for b in each.backends_on(place)] for each in KERNELS}


def _unlock() -> None:
    """The thread that held the lock does not exist in a forked child."""
    global _testing
    _testing = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)
