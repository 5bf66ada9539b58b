"""From a job's settings to its recipe: the batches, the steps, the rounds and the rates."""

import torch
from msgspec import structs
from torch.optim.lr_scheduler import LRScheduler

from tdml.core import JobError
from tdml.core.defaults import is_given
from tdml.modes.base import Mode
from tdml.training.optimizers import describe_optimizer
from tdml.training.recipe import Recipe, segments_for
from tdml_client.job import Job

MAX_DEFAULT_STEPS = 500
"""No round is longer than this unless the user says so. A fault has a whole round done again."""
_FEW_ROUNDS, _SHORT_ROUND_STEPS = 10, 30
_MAX_STEPS = 2**31 - 1


def recipe_for(job: Job, mode: type[Mode], rows: int, shards: int, pipelines: int) -> Recipe:
    """`rows` are those to train on, which are dealt into `shards`."""
    recipe = Recipe(
        optimizer="",
        groups=(),
        batch_size=int(job.batch_size),
        rounds=int(job.rounds),
        steps_per_round=1,
        segments=1,
        micro_batches=job.micro_batches,
        lr_schedule=job.lr_schedule if isinstance(job.lr_schedule, str) else "constant",
        warmup_steps=job.warmup_steps,
        clip_norm=job.clip_norm,
        compression=job.compression,
        seed=job.seed,
    )
    if job.epochs or job.global_batch_size:
        recipe = _with_the_loops_batches(recipe, job, rows, shards)
    if job.epochs:
        recipe = _with_rounds(recipe, job, mode, job.epochs, pipelines)
    else:
        one_pass = recipe.epoch(rows // max(1, shards)).count
        steps = job.steps_per_round or min(one_pass, MAX_DEFAULT_STEPS)
        recipe = structs.replace(recipe, steps_per_round=steps)
    trainable = [each for each in job.model.parameters() if each.requires_grad]
    if not trainable:
        raise JobError("The model has nothing to train: no parameter requires a gradient.")
    optimizer, groups = describe_optimizer(
        job.optimizer or torch.optim.AdamW(trainable, lr=1e-3),
        job.model,
        job.lr_schedule if isinstance(job.lr_schedule, LRScheduler) else None,
        recipe.total_steps,
    )
    segments = segments_for(recipe.steps_per_round, job.audit_rate)
    return structs.replace(recipe, optimizer=optimizer, groups=groups, segments=segments)


def _with_the_loops_batches(recipe: Recipe, job: Job, rows: int, shards: int) -> Recipe:
    """An epoch has as many steps as `len(DataLoader(train, batch_size=global_batch_size))`."""
    whole = job.global_batch_size or recipe.batch_size * shards
    steps = -(-rows // whole)
    if rows // shards < steps:
        raise JobError(
            f"{rows} rows in batches of {whole} leave some of {shards} pipelines no row for a "
            "step. Raise global_batch_size or lower pipelines."
        )
    return structs.replace(
        recipe,
        batch_size=-(-whole // shards),
        steps_per_epoch=steps,
        batch_shares=shards if job.global_batch_size else 1,
    )


def _with_rounds(recipe: Recipe, job: Job, mode: type[Mode], epochs: int, pipelines: int) -> Recipe:
    steps = epochs * (recipe.steps_per_epoch or 1)
    if steps > _MAX_STEPS:
        raise JobError(f"{epochs:,} epochs make {steps:,} steps, and the limit is {_MAX_STEPS:,}.")
    if job.steps_per_round:
        rounds = -(-steps // job.steps_per_round)
    elif is_given(job.rounds):
        rounds = job.rounds
    else:
        least = mode.round_steps(steps, pipelines)
        by_epoch = min(epochs, max(_FEW_ROUNDS, steps // _SHORT_ROUND_STEPS))
        rounds = max(steps // least if least else by_epoch, -(-steps // MAX_DEFAULT_STEPS))
    if rounds > steps or (is_given(job.rounds) and rounds != job.rounds):
        length = f" of {job.steps_per_round} steps" if job.steps_per_round else ""
        raise JobError(
            f"{epochs} epoch(s) make {steps} steps, which do not fit {job.rounds} rounds{length}. "
            "Leave rounds out."
        )
    longest = min(job.steps_per_round or -(-steps // rounds), steps)
    return structs.replace(recipe, rounds=rounds, steps_per_round=longest, steps=steps)
