"""Runs a model eagerly, and finds what it relies on that no graph would hold.

A trace fixes whatever Python decided while it ran. Comparing results would notice that only by
luck, so these checks watch what the forward pass touches instead.
"""

import os
import random
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.core import JobError, warn
from tdml.graph.export import tracing
from tdml.graph.export.objective import LOSS_LAYER, Objective, Step
from tdml.graph.export.python_state import (
    GENERATORS,
    Variable,
    fingerprint,
    variables_of,
)
from tdml.graph.export.unknown_values import first_needed

_ADVANCING = (Iterator, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
"""These change from step to step in ways that one call need not show."""


def check_side_effects(objective: Objective, columns: list[Tensor], modes: Sequence[bool]) -> None:
    """Refuse state and random numbers outside PyTorch, and pass on the model's own warnings."""
    raised: dict[object, warnings.WarningMessage] = {}
    devices: dict[str, str] = {}
    for train in modes:
        with tracing.eager(objective, train):
            with warnings.catch_warnings(record=True, action="always") as caught:
                tracing.call(objective, columns)  # this also fills any caches
            raised |= {(w.category, re.sub(r"\d+", "", str(w.message))): w for w in caught or ()}
            devices |= _check_second_call(objective, columns)
            _check_counters(objective, columns)
    for each in raised.values():
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    for device, layer in devices.items():
        warn(
            f'Layer {layer!r} uses autocast for "{device}", and the job will run without it. '
            'A model is traced on the CPU: use torch.autocast("cpu", ...), which then holds on '
            "any device."
        )


def _advances(value: object) -> bool:
    items = value[:8] if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, _ADVANCING) for item in items)


def _check_second_call(objective: Objective, columns: list[Tensor]) -> dict[str, str]:
    """Returns the layers that turn autocast on for other devices, by device."""
    variables = variables_of(objective)
    before = [(value, fingerprint(value)) for value in (each.get() for each in variables)]
    watch = _Watch(objective)
    with watch.running():
        tracing.call(objective, columns)
    pairs = zip(variables, before, strict=True)
    changing = [each for each, (_, mark) in pairs if fingerprint(each.get()) != mark]
    drawing = [each.layer for each in changing if isinstance(each.get(), GENERATORS)]
    if layers := drawing + watch.drawing:
        raise JobError(
            f"Cannot export layer {layers[0]!r}: it draws random numbers from Python or NumPy, or "
            "from a generator of its own, and a graph would keep one draw for good. Use "
            "torch.rand, with torch.where in place of `if`."
        )
    changing += [each for each in variables if _advances(each.get())]
    check_unread(objective, columns, changing)
    return watch.autocasts


def check_unread(objective: Objective, columns: list[Tensor], changing: list[Variable]) -> None:
    """Call it inside `tracing.eager`."""
    if changing and (read := first_needed(objective, columns, changing)):
        raise JobError(
            f"Cannot export layer {read.layer!r}: it remembers something outside its buffers. "
            f"{read.name!r} changes from step to step, and a graph would keep its first value. "
            "Make it a tensor with register_buffer, and use torch.where in place of `if`."
        )


def _check_counters(objective: Objective, columns: list[Tensor]) -> None:
    """Validation may branch on a counter, as it does to draw its first batch: it trains nothing."""
    owned = objective.loss.counters if isinstance(objective.loss, Step) else ()
    counters = [Variable(LOSS_LAYER, name, owner, name) for owner, name in owned]

    def needs(some: list[Variable]) -> bool:
        return bool(first_needed(objective, columns, some, any_branch=not objective.training))

    if counters and needs(counters):
        name = next((each for each in counters if needs([each])), counters[0]).name
        raise JobError(
            f"The {'training' if objective.training else 'validation'} step depends on {name}, and "
            "a graph would keep one value of that for good. Use it only to log, or count steps in "
            "a tensor made with register_buffer, and use torch.where in place of `if`."
        )


class _Watch:
    """Notices, in this thread alone, draws from Python's and NumPy's generators, and autocast."""

    def __init__(self, objective: Objective) -> None:
        self.drawing: list[str] = []
        self.autocasts: dict[str, str] = {}
        self._objective, self._numpy = objective, self._numpy_state()

    @contextmanager
    def running(self) -> Iterator[None]:
        previous = sys.getprofile()
        sys.setprofile(self._event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)

    def _event(self, frame: FrameType, event: str, function: Any) -> None:
        drawn = False
        if event == "c_call":
            owner = getattr(function, "__self__", None)
            drawn = function is os.urandom or isinstance(owner, random.Random)
        elif frame.f_code is torch.autocast.__init__.__code__ and event == "call":
            if (device := frame.f_locals["device_type"]) != "cpu" and frame.f_locals["enabled"]:
                self.autocasts[device] = tracing.layer_at(self._objective, frame)
        elif frame.f_code.co_name in ("forward", "score") and event in ("call", "return"):
            # NumPy's functions raise no event, so its state is compared between layers.
            drawn = not self.drawing and self._numpy_state() != self._numpy
            frame = (event == "call" and frame.f_back) or frame
        if drawn:
            self.drawing.append(tracing.layer_at(self._objective, frame))

    @staticmethod
    def _numpy_state() -> object:
        state = np.random.get_state(legacy=False)["state"]
        return [np.asarray(value).tolist() for value in state.values()]
