"""The hooks that a loop runs in and after its backward pass. None of them can travel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from tdml.core import JobError, warn
from tdml.core import torch_internals as internals


def check_hooks(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
    """Refuse those that run after the backward pass and change anything, and warn of the rest.

    Hooks within the backward pass are judged by their gradients, when the model is exported.
    """
    calls = [
        (f"The hook on {name!r}", partial(hook, parameter))
        for name, parameter in model.named_parameters()
        for hook in internals.accumulation_hooks(parameter)
    ]
    if optimizer is not None:
        hooks = internals.step_hooks(optimizer)
        calls += [("The optimizer's hook", partial(h, optimizer, (optimizer,), {})) for h in hooks]
    for label, call in calls:
        if not _only_looks(call, model, optimizer):
            raise JobError(
                f"{label} changes gradients, weights or the optimizer, and Python code cannot "
                "travel. Remove it. To freeze a layer use requires_grad_(False), and to clip use "
                "clip_norm."
            )
    owners = (*model.named_modules(), *model.named_parameters())
    within = [f"The hook on {n or 'model'!r}" for n, o in owners if internals.has_backward_hooks(o)]
    if labels := [label for label, _ in calls] + within:
        others = f", and {len(labels) - 1} more," * (len(labels) > 1)
        warn(f"{labels[0]}{others} will not run in the job: Python code cannot travel.")


class _WriteError(BaseException):
    """No `Exception`, which a hook might catch."""


class _ReadOnly(internals.TorchDispatchMode):
    """Stops a write to any tensor that was there before."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._made: list[object] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        schema = internals.schema_of(func)
        if schema.is_mutable and not any(args[0] is made for made in self._made):
            raise _WriteError
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self._made.append(result)
        return result


def _only_looks(
    call: Callable[[], object], model: nn.Module, optimizer: torch.optim.Optimizer | None
) -> bool:
    parameters = [each for each in model.parameters() if each.requires_grad]
    groups = optimizer.param_groups if optimizer else []
    saved, settings = [(each.data, each.grad) for each in parameters], list(map(dict, groups))

    def layout() -> list[object]:
        tensors = [(each.data_ptr(), id(each.grad), each.requires_grad) for each in parameters]
        return [*tensors, *([id(value) for value in group.values()] for group in groups)]

    # Huge, so that a hook which acts only on large gradients shows itself. They take no memory.
    gradients = [each.new_full((), 6e4).expand_as(each) for each in parameters]
    try:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        before = layout()
        with torch.no_grad(), _ReadOnly():
            call()
        return layout() == before
    except (_WriteError, Exception):
        return False
    finally:
        for parameter, (data, held) in zip(parameters, saved, strict=True):
            parameter.data, parameter.grad, parameter.requires_grad = data, held, True
        for group, old in zip(groups, settings, strict=False):
            group.update(old)
