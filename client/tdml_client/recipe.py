"""From a job's settings to its recipe: the batches, the steps, the rounds and the rates."""

from dataclasses import dataclass
from itertools import chain, repeat

import torch
from msgspec import structs

from tdml.core import JobError
from tdml.core.defaults import is_given
from tdml.modes.base import Mode
from tdml.privacy.plan import Privacy
from tdml.protocol.terms import MAX_ROUNDS
from tdml.training.data import Shard
from tdml.training.optimizer_export import check_rate_count, describe_optimizers
from tdml.training.recipe import Recipe, segments_for
from tdml_client.job import Job, audit_name, portable_name
from tdml_client.settings import check_round_length, optimizers_of, schedulers_of
from tdml_client.steps import TrainingStep

MAX_DEFAULT_STEPS = 500
"""No round is longer than this unless the user says so. A fault has a whole round done again."""
_FEW_ROUNDS, _SHORT_ROUND_STEPS = 10, 30
_MAX_STEPS = 2**31 - 1


@dataclass(frozen=True)
class Listed:
    """The batches that a job's loader gave."""

    shards: tuple[Shard, ...]
    epoch_steps: tuple[int, ...]
    """The steps in each epoch."""

    @property
    def steps(self) -> int:
        return sum(self.epoch_steps)


def recipe_for(
    job: Job, mode: type[Mode], data: int | Listed, shards: int, pipelines: int
) -> Recipe:
    """`data` is a loader's batches, or else how many rows are dealt into `shards`."""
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
        arithmetic=portable_name(job),
        audit=audit_name(job),
        privacy=_privacy_of(job),
    )
    if isinstance(data, Listed):
        recipe = _with_listed_batches(recipe, job, data)
        one_pass, steps, epochs = data.epoch_steps[0], data.steps, len(data.epoch_steps)
    else:
        if job.epochs or job.global_batch_size:
            recipe = _with_the_loops_batches(recipe, job, data, shards)
        one_pass = recipe.epoch(data // max(1, shards)).count
        steps, epochs = one_pass * (job.epochs or 1), job.epochs or 1
    if job.epochs:
        recipe = _with_rounds(recipe, job, mode, steps, epochs, pipelines)
    else:
        longest = job.steps_per_round or min(one_pass, MAX_DEFAULT_STEPS)
        recipe = structs.replace(recipe, steps_per_round=longest)
    check_round_length(job, recipe.steps_per_round)
    trainable = [each for each in job.model.parameters() if each.requires_grad]
    if not trainable:
        raise JobError("The model has nothing to train: no parameter requires a gradient.")
    by_epoch = job.lr_interval == "epoch"
    if by_epoch:
        check_rate_count(steps * sum(len(each.param_groups) for each in optimizers_of(job)))
    optimizer, groups = describe_optimizers(
        optimizers_of(job) or [torch.optim.AdamW(trainable, lr=1e-3)],
        job.model,
        schedulers_of(job),
        epochs if by_epoch else recipe.total_steps,
    )
    if by_epoch:
        lengths = data.epoch_steps if isinstance(data, Listed) else (one_pass,) * epochs
        rates = (tuple(chain(*map(repeat, group.rates, lengths))) for group in groups)
        groups = tuple(structs.replace(g, rates=own) for g, own in zip(groups, rates, strict=True))
    segments = segments_for(recipe.steps_per_round, job.audit_rate)
    return structs.replace(recipe, optimizer=optimizer, groups=groups, segments=segments)


def _privacy_of(job: Job) -> Privacy | None:
    if job.epsilon is None or job.delta is None:
        return None
    return Privacy(job.epsilon, job.delta, float(job.max_grad_norm))


def _with_listed_batches(recipe: Recipe, job: Job, listed: Listed) -> Recipe:
    step = job.loss if isinstance(job.loss, TrainingStep) else None
    accumulation = step.accumulation if step else 1
    lists = [shard.batches for shard in listed.shards if shard.batches]
    return structs.replace(
        recipe,
        batch_size=max(sum(b.shapes[n].rows for n in own) for b in lists for own in set(b.steps)),
        batch_shares=len(lists),
        micro_batches=job.micro_batches * accumulation,
        micro_weights=step.micro_weights if step and accumulation > 1 else None,
    )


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


def _with_rounds(
    recipe: Recipe, job: Job, mode: type[Mode], steps: int, epochs: int, pipelines: int
) -> Recipe:
    if steps > _MAX_STEPS:
        raise JobError(f"{epochs:,} epochs make {steps:,} steps, and the limit is {_MAX_STEPS:,}.")
    if job.steps_per_round:
        rounds = -(-steps // job.steps_per_round)
    elif is_given(job.rounds):
        rounds = job.rounds
    else:
        least = mode.round_steps(steps, pipelines)
        rounds = max(steps // least, 1) if least else _rounds_by_epoch(job, steps, epochs)
        rounds = max(rounds, -(-steps // MAX_DEFAULT_STEPS))
    if rounds > MAX_ROUNDS:
        raise JobError(
            f"{epochs:,} epochs make {rounds:,} rounds, and the limit is {MAX_ROUNDS:,}. "
            "Lower epochs or raise steps_per_round."
        )
    if rounds > steps or (is_given(job.rounds) and rounds != job.rounds):
        length = f" of {job.steps_per_round} steps" if job.steps_per_round else ""
        raise JobError(
            f"{epochs} epoch(s) make {steps} steps, which do not fit {job.rounds} rounds{length}. "
            "Leave rounds out."
        )
    longest = min(job.steps_per_round or -(-steps // rounds), steps)
    return structs.replace(
        recipe,
        rounds=rounds,
        steps_per_round=longest,
        steps=steps,
        full_rounds=bool(job.steps_per_round),
    )


def _rounds_by_epoch(job: Job, steps: int, epochs: int) -> int:
    """Each epoch ends with a round, unless epochs are many and short, and none is looked for."""
    worthwhile = max(_FEW_ROUNDS, steps // _SHORT_ROUND_STEPS)
    if epochs > worthwhile and not job.patience and job.keep == "last":
        return worthwhile
    return epochs * -(-steps // (epochs * MAX_DEFAULT_STEPS))
