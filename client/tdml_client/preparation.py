"""Turning a `Job` into data: a graph, a recipe, encrypted shards, and the rules to judge it by."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import msgspec
import torch
from torch import Tensor, nn

from tdml.core import Blobs, Digest, FormatError, JobError, encode
from tdml.core.units import UNLIMITED_BYTES
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.graph.export.hooks import check_hooks
from tdml.graph.export.program import export
from tdml.graph.ir import Program
from tdml.graph.planning.costs import measure
from tdml.graph.planning.plan import Machine
from tdml.modes import mode_named, mode_of
from tdml.modes.base import Layout
from tdml.modes.placement import plan_for
from tdml.protocol.metadata import Notice
from tdml.protocol.terms import MAX_PIPELINES, MAX_TRAINERS
from tdml.services.job_vaults import FOLDS, MODELS, SPEC, shard_name
from tdml.training.data import Shard
from tdml.training.optimizers import held_state
from tdml.training.partition import Partition
from tdml.training.parts import lay_out, write_optimizer_state, write_parts
from tdml.training.recipe import Recipe
from tdml.training.spec import JobSpec
from tdml_client.differences import (
    warn_of_autocast,
    warn_of_chosen_pipelines,
    warn_of_split_batches,
)
from tdml_client.job import Job, mode_name
from tdml_client.preflight import (
    allowing_single_rows,
    check_scores,
    check_weights,
    runner_of,
    trains_on_one_row,
)
from tdml_client.recipe import recipe_for
from tdml_client.rows import Rows
from tdml_client.schedules import warn_of_schedule
from tdml_client.sharding import deal, held_out_rows


@dataclass(frozen=True)
class Prepared:
    spec: JobSpec
    notice: Notice
    spec_digest: Digest
    model_digest: Digest
    blobs: dict[str, list[Digest]]
    """What was written, by vault."""
    pipelines: int
    """As the chain counts them: in gradient mode, one for each server."""


@dataclass(frozen=True)
class Target:
    """What the network allows a job."""

    pipelines: int
    """As `Job` counts them."""
    servers: int = MAX_PIPELINES
    """How many could be hired."""
    execution_version: int = EXECUTION_VERSIONS[-1]


Vaults = Callable[[str], Blobs]


def prepare(job: Job, target: Target, vault: Vaults) -> Prepared:
    """Find any reason why the job cannot run, or else write its blobs to the named vaults."""
    name, pipelines, version = mode_name(job), target.pipelines, target.execution_version
    mode = mode_named(name)
    layout = mode.lay_out(job, pipelines, target.servers)
    read = partial(Rows.for_model, job.model)
    validation = None if job.validation is None else read(job.validation, "validation")
    train = None if isinstance(job.train, str) else read(job.train, "train")
    hold_out = not validation and not job.epochs
    rows = train.count - hold_out * held_out_rows(train) if train else 0
    if rows < layout.shards * min(2, job.batch_size):
        raise JobError(
            f"There are {rows} rows to train on, too few for {pipelines} pipelines. "
            "Lower pipelines or add rows."
        )
    recipe = recipe_for(job, mode, rows, layout.shards, pipelines)
    warn_of_chosen_pipelines(job, mode, pipelines)
    warn_of_schedule(recipe, job.lr_schedule)
    warn_of_autocast()
    check_hooks(job.model, job.optimizer)
    example = train or validation or read(job.train, "train")
    with training_only(job.model, {name for group in recipe.groups for name in group.names}):
        program, tensors = export(
            job.model,
            job.loss,
            example.sample,
            keywords=example.keywords,
            execution_version=version,
        )
    check_weights(program, tensors)
    shard_rows = Partition.even(rows, max(1, layout.shards)).sizes
    works = partial(trains_on_one_row, program, tensors, example.sample)
    recipe = allowing_single_rows(recipe, shard_rows, works)
    warn_of_split_batches(program, recipe)
    state: Mapping[str, Tensor] = {}
    if version > 1:
        if job.optimizer and job.optimizer_state == "keep":
            state = held_state(job.optimizer, job.model)
        layout, recipe, state = mode.adapt(job, layout, recipe, state)
    stores = [vault(shard_name(shard)) for shard in range(layout.shards)]
    run = runner_of(program, tensors)
    with torch.random.fork_rng(devices=[]):
        shards, folds = deal(train, validation, stores, vault(FOLDS), job.seed, run, hold_out)
    if program.coupled:
        check_scores(run, folds, vault(FOLDS), recipe.batch_size * recipe.batch_shares)
    made = layout, program, tensors, recipe, shards, folds, state
    return write_job(job, target, vault, name, *made)


def write_job(
    job: Job,
    target: Target,
    vault: Vaults,
    mode: str,
    layout: Layout,
    program: Program,
    tensors: Mapping[str, Tensor],
    recipe: Recipe,
    shards: tuple[Shard, ...],
    folds: tuple[Shard, ...] = (),
    optimizer_state: Mapping[str, Tensor] = {},
) -> Prepared:
    """Write the spec and the model beside the rows, which are in their vaults already."""
    micro_rows, cuttable = recipe.micro_sizes(recipe.batch_size)[0], job.stages != 1
    try:
        blocks, eval_blocks = (
            measure(program, graph, micro_rows, cuttable=cuttable)
            for graph in (program.train or program.eval, program.eval)
        )
    except FormatError as error:
        raise JobError(str(error)) from None
    one_each = mode_named(mode).placement_type.servers_compute
    parts = lay_out(program.tensors, blocks, one_each=one_each)
    spec = JobSpec(
        *(program, recipe, blocks, eval_blocks, parts, shards, folds),
        salt=secrets.token_hex(16),
        execution_version=target.execution_version,
        mode=mode,
        config=msgspec.to_builtins(layout.config) if layout.config else {},
    )
    notice = _notice(job, spec, layout.pipelines)
    snapshot = mode_of(spec).first_snapshot(
        write_parts(parts, tensors, vault(MODELS)),
        write_optimizer_state(parts, optimizer_state, vault(MODELS)),
    )
    spec_digest, model_digest = vault(SPEC).put(encode(spec)), snapshot.write(vault(MODELS))
    blobs = {shard_name(number): shard.digests for number, shard in enumerate(spec.shards)} | {
        SPEC: [spec_digest],
        MODELS: [model_digest, *snapshot.digests],
        FOLDS: [digest for fold in spec.folds for digest in fold.digests],
    }
    return Prepared(spec, notice, spec_digest, model_digest, blobs, layout.pipelines)


@contextmanager
def training_only(model: nn.Module, names: set[str]) -> Iterator[None]:
    """A parameter that the optimizer does not hold is as good as frozen, and travels once."""
    idle = [p for name, p in model.named_parameters() if p.requires_grad and name not in names]
    for parameter in idle:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in idle:
            parameter.requires_grad_(True)


def _notice(job: Job, spec: JobSpec, pipelines: int) -> Notice:
    if job.top_k and job.top_k > pipelines:
        raise JobError(
            f"top_k is {job.top_k}, and the network can staff only {pipelines} pipelines. "
            "Lower top_k, or set pipelines to wait for more."
        )
    private = mode_named(spec.mode).private_rows
    stages = None if job.stages == "auto" else job.stages
    # This also refuses a model that has fewer cuts than the job wants stages.
    plan = plan_for(spec, stages, [Machine(UNLIMITED_BYTES, 1)] * (stages or MAX_TRAINERS))
    return Notice(
        name=type(job.model).__name__[:100] if job.name is None else job.name,
        stages=stages,
        memory_bytes=plan.stages[0].memory_bytes if stages == 1 else 0,
        replay=job.replay,
        audit_rate=0.0 if private else job.audit_rate,
        aggregator=str(job.aggregator),
        top_k=job.top_k or mode_of(spec).default_top_k(pipelines),
        outer_momentum=float(job.outer_momentum),
        dataset=job.train if private else None,
        execution_version=spec.execution_version,
    )
