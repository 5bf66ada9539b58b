"""The Python values that a forward pass can change: attributes, closures and globals."""

import copy
import itertools
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdml.core import torch_internals as internals
from tdml.graph.export.objective import LOSS_LAYER, Objective, Step

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)

_MAX_DEPTH, _MAX_ITEMS, _MAX_ARRAY_BYTES = 4, 256, 2**16
_COLLECTIONS = (list, set, dict, deque)
_UNSET = object()


@dataclass(frozen=True, eq=False)
class Variable:
    layer: str
    name: str
    owner: Any
    """A dict, or else an object that has `key` as an attribute."""
    key: Any

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return dict.get(self.owner, self.key, _UNSET)
        try:
            return getattr(self.owner, self.key)
        except (AttributeError, ValueError):  # the second for a closure's empty cell
            return _UNSET

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)


def variables_of(objective: Objective) -> list[Variable]:
    seen: set[int] = set()
    roots: list[tuple[str, Any]] = [(LOSS_LAYER, objective.loss)]
    if isinstance(objective.loss, Step):
        roots += [(LOSS_LAYER, each) for each in objective.loss.code]
    for path, module in objective.named_modules():
        if module is not objective:
            layer = (path.removeprefix("model.")) if path.startswith("model") else LOSS_LAYER
            code = module.forward, type(module), *internals.forward_hooks(module)
            roots += [(layer, each) for each in (vars(module), *code)]
    return [found for layer, root in roots for found in _within(layer, "", root, seen, 0)]


def fingerprint(value: Any, depth: int = 0) -> Any:
    """Differs once the value has been changed or replaced. Hold the value while it is in use."""
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else internals.write_count(value)
    if isinstance(value, bool | int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray) and value.nbytes <= _MAX_ARRAY_BYTES:
        return value.tobytes()
    if isinstance(value, (*_COLLECTIONS, tuple)) and depth < _MAX_DEPTH:
        return len(value), [fingerprint(v, depth + 1) for v in itertools.islice(value, _MAX_ITEMS)]
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        _, words, *position = value.get_state()
        return np.asarray(words).tobytes(), position
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    return id(value)


@contextmanager
def preserved(variables: list[Variable]) -> Iterator[None]:
    """Afterwards each variable has its old value, and each collection its old items."""
    values = [each.get() for each in variables]
    held = [(v, fingerprint(v), copy.copy(v)) for v in values if type(v) in _COLLECTIONS]
    try:
        yield
    finally:
        for collection, before, items in held:
            if fingerprint(collection) != before:
                collection.clear()
                (collection.update if isinstance(items, set | dict) else collection.extend)(items)
        for variable, value in zip(variables, values, strict=True):
            if variable.get() is not value and value is not _UNSET:
                variable.set(value)


def _within(layer: str, path: str, value: Any, seen: set[int], depth: int) -> Iterator[Variable]:
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        for item in value[:_MAX_ITEMS]:
            yield from _within(layer, path, item, seen, depth + 1)
    elif isinstance(value, MethodType | partial):
        bound = (value.__self__, value.__func__) if isinstance(value, MethodType) else (value.func,)
        for each in bound:
            yield from _within(layer, path, each, seen, depth)
    elif id(value) not in seen and depth < _MAX_DEPTH:
        seen.add(id(value))
        for name, owner, key in _members(value):
            yield (variable := Variable(layer, f"{path}.{name}".lstrip("."), owner, key))
            yield from _within(layer, variable.name, variable.get(), seen, depth + 1)


def _members(value: Any) -> list[tuple[Any, Any, Any]]:
    """Each one's name, owner and key."""
    if isinstance(value, dict):
        keys = itertools.islice(dict.keys(value), _MAX_ITEMS)
        return [(k, value, k) for k in keys if not internals.is_bookkeeping(str(k))]
    if isinstance(value, nn.Module | Tensor | ModuleType):
        return []
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        found = [(name, cell, "cell_contents") for name, cell in cells]
        scope, names = value.__globals__, value.__code__.co_names
        return [*found, *((n, scope, n) for n in names if n in scope)] * _is_users(value)
    if isinstance(value, type):
        plain = (k for k, v in vars(value).items() if not hasattr(type(v), "__get__"))
        return [(k, value, k) for k in plain if not k.startswith("__")] * _is_users(value)
    own = isinstance(value, SimpleNamespace) or _is_users(type(value))
    if not own:
        return []
    slots = (k for k, v in vars(type(value)).items() if isinstance(v, MemberDescriptorType))
    fields = [(name, value, name) for name in slots if not name.startswith("__")]
    return fields + _members(getattr(value, "__dict__", {}))


def _is_users(definition: Any) -> bool:
    package = str(definition.__module__).partition(".")[0]
    return package not in {"torch", "numpy", "tdml", *sys.stdlib_module_names} - {"__main__"}
