"""The calls that a step makes to torchmetrics.

Most of them branch on the data, and cannot be traced. So each is run once for real, and from then
on gives NaN in the same shape, which shows at once if the loss depends on it.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric, MetricCollection

from tdml.graph.export.structure import leaves_of


@dataclass(frozen=True, eq=False)
class Call:
    metric: Any
    """A `Metric`, a `MetricCollection` or a function."""
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class MetricCalls:
    def __init__(self, module: nn.Module, code: Sequence[Callable[..., Any]]) -> None:
        kinds = (Metric, MetricCollection)
        self._objects = [each for each in module.modules() if isinstance(each, kinds)]
        self._functions = list(_functions_in(code))
        self._results: dict[tuple[int, str], Any] = {}
        self.skipped: set[tuple[int, str]] = set()

    @property
    def seen(self) -> set[tuple[int, str]]:
        return set(self._results)

    def learn(self, calls: list[Call]) -> None:
        for call in calls:
            shapes = apply_to_collection(call.result, Tensor, _Shape)
            self._results[id(call.metric), call.method] = shapes

    @contextmanager
    def watching(self, learn: bool) -> Iterator[list[Call]]:
        """Gives the outermost calls, as they are made. With `learn`, none is skipped."""
        calls: list[Call] = []
        running = False

        def call(metric: Any, method: str, real: Any, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal running
            key = id(metric), method
            if running:
                return real(*args, **kwargs)
            if key in self.skipped and not learn:
                result = apply_to_collection(self._results[key], _Shape, _Shape.unknown)
            else:
                running = True
                try:
                    result = real(*args, **kwargs)
                finally:
                    running = False
            calls.append(Call(metric, method, args, kwargs, result))
            return result

        with ExitStack() as stack:
            for each in self._objects:
                for name in ("forward", "update", "compute"):
                    watched = partial(call, each, name, getattr(each, name))
                    stack.enter_context(patch.object(each, name, watched))
            for scope, name in self._functions:
                stack.callback(scope.__setitem__, name, real := scope[name])
                scope[name] = partial(call, real, "", real)
            yield calls


class _Shape:
    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.shape

    def unknown(self) -> Tensor:
        return torch.full(self._shape, torch.nan)


def unwrapped(value: Any, calls: list[Call]) -> Any:
    """A `MeanMetric` stands for the number that it was just given."""
    given = [call.args[0] for call in calls if call.metric is value and call.args]
    return given[-1] if isinstance(value, MeanMetric) and given else value


def recomputation(value: Any, call: Call) -> Callable[[Tensor, Tensor], Any] | None:
    """How to get a logged value from a whole set's first two arguments, if `call` gave it."""
    members = list(call.metric.modules()) if isinstance(call.metric, nn.Module) else []
    if any(value is each for each in members):
        return partial(_computed, value, call)
    for path, leaf in leaves_of([call.result]).items():
        if leaf is value:
            return lambda *given: leaves_of([_computed(call.metric, call, *given)])[path]
    return None


def _computed(metric: Any, call: Call, output: Tensor, target: Tensor) -> Any:
    if not isinstance(metric, nn.Module):
        return metric(output, target, *call.args[2:], **call.kwargs)
    fresh: Any = copy.deepcopy(metric).cpu()
    fresh.reset()
    fresh.update(output, target)
    return fresh.compute()


def _functions_in(code: Sequence[Callable[..., Any]]) -> Iterator[tuple[dict[str, Any], str]]:
    """Where the code finds functions of torchmetrics: in its globals, or in a module there."""
    seen = set[tuple[int, str]]()
    for function in map(inspect.unwrap, code):
        names, scopes = function.__code__.co_names, [function.__globals__]
        for scope in scopes:
            for name in (name for name in names if (id(scope), name) not in seen):
                value = scope.get(name)
                if isinstance(value, ModuleType) and value.__name__.startswith("torchmetrics"):
                    scopes += [vars(value)] * all(vars(value) is not each for each in scopes)
                elif inspect.isfunction(value) and value.__module__.startswith("torchmetrics.func"):
                    seen.add((id(scope), name))
                    yield scope, name
