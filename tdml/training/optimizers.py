"""`torch.optim` optimizers as data: described by name, rebuilt for a stage, saved and restored."""

import copy
import inspect
import math
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from tdml.core import FormatError, JobError
from tdml.graph.runtime.distributed import laid_out_like
from tdml.training.recipe import MAX_LISTED_STEPS, ParameterGroup, Recipe, Setting

STATE_SLOTS = {
    "SGD": 1,
    "Adam": 2,
    "AdamW": 2,
    "Adamax": 2,
    "NAdam": 2,
    "RAdam": 2,
    "Adadelta": 2,
    "Adagrad": 1,
    "Adafactor": 1,
    "RMSprop": 3,
}
"""The optimizers that a job may name, and the parameter-sized tensors that each keeps."""

# These choose a kernel, not a result; a stage always takes the same, plain one.
_KERNEL_SETTINGS = {"foreach", "fused", "capturable", "differentiable"}


def describe_optimizer(
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    scheduler: LRScheduler | None = None,
    steps: int = 0,
) -> tuple[str, tuple[ParameterGroup, ...]]:
    """The name and parameter groups of a user's optimizer. Neither argument is changed."""
    name = type(optimizer).__name__
    if name not in STATE_SLOTS or type(optimizer) is not getattr(torch.optim, name):
        raise JobError(
            f"The optimizer {type(optimizer).__module__}.{name} cannot travel as data. "
            f"Use one of these from torch.optim: {', '.join(STATE_SLOTS)}."
        )
    names = {id(parameter): key for key, parameter in model.named_parameters()}
    if any(id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise JobError(
            "The optimizer holds a parameter that is not in the model. "
            "Build it from this model's parameters()."
        )
    _check_values(optimizer)
    rates = _tabulate(scheduler, steps) if scheduler else [()] * len(optimizer.param_groups)
    groups = zip(optimizer.param_groups, _group_settings(optimizer), rates, strict=True)
    return name, tuple(
        ParameterGroup(
            names=tuple(names[id(p)] for p in group["params"] if p.requires_grad),
            lr=float(group["lr"]),
            settings=settings,
            rates=table,
        )
        for group, settings, table in groups
    )


def _check_values(optimizer: torch.optim.Optimizer) -> None:
    """A value that was put into `param_groups` has passed none of the optimizer's own checks."""
    for group, settings in zip(optimizer.param_groups, _group_settings(optimizer), strict=True):
        given: dict[str, Any] = settings | {"lr": float(group["lr"])}
        for key, value in given.items():
            numbers = value if isinstance(value, tuple) else [value]
            if any(isinstance(each, float) and not math.isfinite(each) for each in numbers):
                raise JobError(f"The optimizer's {key} is {value}. Give a finite number.")
        try:
            type(optimizer)([torch.zeros(1, 1)], **given)
        except ValueError as error:
            raise JobError(
                f"The optimizer has a setting that it does not take, at lr={given['lr']}: {error}"
            ) from None


def held_state(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """What a user's optimizer has learnt so far, named as `StageOptimizer.state` names it."""
    named = model.named_parameters()  # Adagrad has state before its first step
    return _named_state(
        optimizer, {n: p for n, p in named if optimizer.state.get(p, {}).get("step", 1)}
    )


def _named_state(
    optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    return {
        f"{slot}/{name}": value
        for name, parameter in parameters.items()
        for slot, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor)
    }


@cache
def _settings_of(name: str) -> set[str]:
    arguments = inspect.signature(getattr(torch.optim, name)).parameters
    return set(arguments) - _KERNEL_SETTINGS - {"params", "lr"}


def _plain(value: object) -> Setting:
    if isinstance(value, tuple | list):
        return tuple(None if item is None else float(item) for item in value)
    if value is None or isinstance(value, bool | int | str):
        return value
    return float(value)  # type: ignore[arg-type]


def _tabulate(scheduler: LRScheduler, steps: int) -> list[tuple[float, ...]]:
    """Step a copy of the scheduler through the job, so that its rates travel and its code stays."""
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise JobError(
            "ReduceLROnPlateau depends on results, but a job fixes its rates in advance. "
            'Use lr_schedule="cosine" or a scheduler that depends on the step alone.'
        )
    if steps * len(groups := scheduler.optimizer.param_groups) > MAX_LISTED_STEPS:
        raise JobError(
            f"The scheduler in lr_schedule would have to list {steps * len(groups):,} rates, one "
            f"for each step and parameter group, and the limit is {MAX_LISTED_STEPS:,}. Lower "
            'epochs, rounds or steps_per_round, or use lr_schedule="cosine" or "linear".'
        )
    shared = {id(p): p for group in groups for p in group["params"]}
    twin = copy.deepcopy(scheduler, shared)
    keys, live = sorted(_settings_of(type(twin.optimizer).__name__)), twin.optimizer.param_groups
    rows, fixed = [], [list(map(group.get, keys)) for group in live]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it expects optimizer.step() in between
        for step in range(steps):
            try:
                if step:
                    twin.step()
            except ValueError as error:
                raise JobError(f"The scheduler fails at step {step} of {steps}: {error}") from None
            if [list(map(group.get, keys)) for group in live] != fixed:
                raise JobError(
                    "The scheduler changes more than the learning rate, and only rates travel. "
                    "Build it with cycle_momentum=False."
                )
            rows.append([float(group["lr"]) for group in live])
            if not math.isfinite(sum(rows[-1])):
                raise JobError(f"The scheduler in lr_schedule gives {rows[-1]} at step {step}.")
    return list(zip(*rows, strict=True))


def _group_settings(optimizer: torch.optim.Optimizer) -> list[dict[str, Setting]]:
    """All but the learning rate."""
    keys = sorted(_settings_of(type(optimizer).__name__))
    return [{k: _plain(group[k]) for k in keys if k in group} for group in optimizer.param_groups]


class StageOptimizer:
    """The job's optimizer over the parameters that one stage holds."""

    def __init__(self, recipe: Recipe, parameters: Mapping[str, Tensor]) -> None:
        if recipe.optimizer not in STATE_SLOTS:
            raise FormatError(f"The job names an unknown optimizer, {recipe.optimizer[:40]!r}.")
        self._recipe = recipe
        self._parameters = parameters
        self._groups = [g for g in recipe.groups if any(name in parameters for name in g.names)]
        known = _settings_of(recipe.optimizer)
        if any(set(group.settings) - known for group in self._groups):
            raise FormatError(f"The job gives {recipe.optimizer} a setting that it does not have.")
        groups = [
            {"params": [parameters[n] for n in g.names if n in parameters], "lr": g.lr} | g.settings
            for g in self._groups
        ]
        if any(hasattr(each, "device_mesh") for each in parameters.values()):
            groups = [group | {"foreach": False} for group in groups]  # it cannot mix the two kinds
        self._optimizer: torch.optim.Optimizer | None = (
            getattr(torch.optim, recipe.optimizer)(groups) if groups else None
        )

    def step(self, step: int, rate_scale: float = 1.0) -> None:
        if self._optimizer:
            for live, group in zip(self._optimizer.param_groups, self._groups, strict=True):
                live["lr"] = self._recipe.learning_rate(group, step) * rate_scale
            self._optimizer.step()
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        return _named_state(self._optimizer, self._parameters) if self._optimizer else {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for key, value in state.items():
            slot, _, name = key.partition("/")
            if not self._optimizer or name not in self._parameters:
                raise FormatError(f"Optimizer state {key[:80]!r} belongs to no parameter here.")
            parameter = self._parameters[name]
            if slot in ("step", "mu_product"):  # scalars that torch keeps on the CPU
                restored = value.clone()
            elif value.shape == parameter.shape:
                restored = torch.empty_like(parameter, dtype=value.dtype)
                restored.copy_(laid_out_like(parameter, value))
            else:
                restored = value.to(parameter.device, copy=True)
            self._optimizer.state[parameter][slot] = restored
