"""Warnings for a learning-rate schedule that does not fit the job's number of steps."""

from collections.abc import Callable
from itertools import pairwise

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from tdml.core import warn
from tdml.core.torch_internals import parts_of
from tdml.training.recipe import Recipe

_ZERO = 1e-6
"""A rate below this share of the highest is as good as none."""
_SLACK = 0.02
"""The share of a schedule that may go unused, as the odd short batch would leave."""
_HORIZON, _STRIDE = 1000, 1.01
"""A function is followed for up to so many times the job's length, in growing strides."""
_ADVICE = (
    'A schedule advances with each step, or with each epoch if lr_interval="epoch". Set that as in '
    "your loop, and give the job your loop's epochs and its DataLoader or global_batch_size."
)
_SHORT_EPOCH_STEPS, _STEEP_DECAY = 4, 0.005


def warn_of_schedule(
    recipe: Recipe, schedule: object, epochs: int | None = None, interval: str | None = None
) -> None:
    """`interval` is the job's `lr_interval`, or None if that was left out."""
    steps, unit = recipe.total_steps, "steps"
    if epochs and interval == "epoch":
        steps, unit = epochs, "epochs"
    length = _length(schedule, steps) if isinstance(schedule, LRScheduler) else recipe.warmup_steps
    if length * (1 - _SLACK) > steps + 1:
        warn(
            f"The learning-rate schedule runs for about {length:,} {unit}, and the job has "
            f"{steps:,}, so it will be cut short. {_ADVICE}"
        )
    if idle := _idle_rounds(recipe):
        warn(
            f"The learning rate is 0, or all but 0, throughout {len(idle):,} of the job's "
            f"{recipe.rounds:,} rounds, from round {idle[0]}. They would be paid for and change "
            f"nothing. The job has {steps:,} {unit}. {_ADVICE}"
        )
    elif isinstance(schedule, lr_scheduler.CosineAnnealingLR) and length * (1 + _SLACK) < steps - 1:
        warn(
            f"The cosine schedule ends after {length:,} {unit}, and the job has {steps:,}, so the "
            f"rate will rise again. {_ADVICE}"
        )
    elif interval is None and epochs and _seems_by_epoch(schedule, epochs, steps):
        warn(
            f"The {type(schedule).__name__} seems built to advance once an epoch, and the job will "
            f'advance it with each of its {steps:,} steps. Give lr_interval="epoch", or "step" to '
            "silence this."
        )


def _seems_by_epoch(schedule: object, epochs: int, steps: int) -> bool:
    """Whether its lengths are as small as the count of epochs, or its decay far too steep."""
    if epochs == 1 or steps < _SHORT_EPOCH_STEPS * epochs:
        return False
    if isinstance(schedule, lr_scheduler.StepLR | lr_scheduler.ExponentialLR):
        drops = steps / getattr(schedule, "step_size", 1)
        return bool(min(schedule.gamma, 1) ** drops < _STEEP_DECAY)
    if isinstance(schedule, lr_scheduler.CosineAnnealingWarmRestarts):
        return epochs >= schedule.T_0
    return isinstance(schedule, lr_scheduler.MultiStepLR) and _length(schedule, steps) <= epochs


def _idle_rounds(recipe: Recipe) -> list[int]:
    groups, rounds = [group for group in recipe.groups if group.names], range(1, recipe.rounds + 1)
    if not any(group.rates for group in groups):  # a named schedule has no round at 0
        return [] if any(group.lr for group in groups) else list(rounds)
    floors = [(group.rates, _ZERO * max(group.rates)) for group in groups]
    return [
        round
        for round, steps in ((round, recipe.steps_in(round)) for round in rounds)
        if all(max(rates[steps.start : steps.stop]) <= floor for rates, floor in floors)
    ]


def _length(scheduler: LRScheduler, steps: int) -> int:
    """How many more steps the scheduler was built for, or 0 if it has no end."""
    if parts := parts_of(scheduler):
        done = getattr(scheduler, "last_epoch", 0)
        waits = ((part, max(first - done, 0)) for part, first in parts)
        return max(wait + _length(part, max(steps - wait, 1)) for part, wait in waits)
    done = max(scheduler.last_epoch, 0)
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        return max(_end_of(each, done + steps) for each in scheduler.lr_lambdas) - done
    ends = [getattr(scheduler, name, 0) for name in ("T_max", "total_steps", "total_iters")]
    return int(max(*ends, *getattr(scheduler, "milestones", ()))) - done


def _end_of(factor: Callable[[int], float], stop: int) -> int:
    """Where, from `stop` on, a function reaches 0, levels out or turns back up."""
    points, step = [stop - 1], 0
    while points[-1] < _HORIZON * stop:
        points.append(max(points[-1] + 1, int(points[-1] * _STRIDE)))
    try:
        last, fell = factor(stop - 1), False
        for (step, value), (_, after) in pairwise((point, factor(point)) for point in points):
            if value <= 0 or after == value or (fell and after > value):
                return step
            if value < _ZERO * last and 0 < factor(2 * step) < value:
                break  # it only fades, as an exponential does
            fell = after < value
    except (ArithmeticError, LookupError, TypeError, ValueError):  # it is not defined so far out
        return step
    return 0
