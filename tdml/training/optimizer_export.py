"""A user's optimizers and schedulers, as the data that a recipe holds."""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from tdml.arithmetic.native import ADAGRAD_START, settings_of
from tdml.core import JobError
from tdml.training.optimizers import OPTIMIZERS, named_state
from tdml.training.recipe import MAX_LISTED_STEPS, ParameterGroup, Setting


def describe_optimizers(
    optimizers: Sequence[torch.optim.Optimizer],
    model: nn.Module,
    schedulers: Sequence[LRScheduler],
    steps: int,
) -> tuple[str, tuple[ParameterGroup, ...]]:
    """The first one's name, and the groups of them all."""
    groups: list[ParameterGroup] = []
    first = type(optimizers[0]).__name__
    for optimizer in optimizers:
        scheduler = next((each for each in schedulers if each.optimizer is optimizer), None)
        name, own = describe_optimizer(optimizer, model, scheduler, steps)
        for group in own:
            rates = group.rates or (group.lr,) * (steps if schedulers else 0)
            groups.append(
                structs.replace(group, rates=rates, optimizer=None if name == first else name)
            )
    names = [name for group in groups for name in set(group.names)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise JobError(f"Two optimizers hold the parameter {twice!r}. Give it to one of them.")
    return first, tuple(groups)


def describe_optimizer(
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    scheduler: LRScheduler | None = None,
    steps: int = 0,
) -> tuple[str, tuple[ParameterGroup, ...]]:
    """The name and parameter groups of a user's optimizer. Neither argument is changed."""
    name = type(optimizer).__name__
    if name not in OPTIMIZERS or type(optimizer) is not getattr(torch.optim, name):
        raise JobError(
            f"The optimizer {type(optimizer).__module__}.{name} cannot travel as data. "
            f"Use one of these from torch.optim: {', '.join(OPTIMIZERS)}."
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


def check_rate_count(count: int) -> None:
    if count > MAX_LISTED_STEPS:
        raise JobError(
            f"The scheduler in lr_schedule would have to list {count:,} rates, one for each step "
            f"and parameter group, and the limit is {MAX_LISTED_STEPS:,}. Lower epochs, rounds or "
            'steps_per_round, or use lr_schedule="cosine" or "linear".'
        )


def held_state(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """What a user's optimizer has learnt so far, named as `StageOptimizer.state` names it."""
    named = model.named_parameters()  # Adagrad has state before its first step
    stepped = {n: p for n, p in named if optimizer.state.get(p, {}).get("step", 1)}
    return {key: value.to_dense() for key, value in named_state(optimizer, stepped).items()}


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
    check_rate_count(steps * len(groups := scheduler.optimizer.param_groups))
    shared = {id(p): p for group in groups for p in group["params"]}
    twin = copy.deepcopy(scheduler, shared)
    keys, live = sorted(settings_of(type(twin.optimizer).__name__)), twin.optimizer.param_groups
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
    keys = sorted(settings_of(type(optimizer).__name__))
    start = {name: value for name, value in optimizer.defaults.items() if name == ADAGRAD_START}
    groups = (group | start for group in optimizer.param_groups)
    return [{k: _plain(group[k]) for k in keys if k in group} for group in groups]
