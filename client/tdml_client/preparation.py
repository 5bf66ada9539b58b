"""Turning a `Job` into data: a graph, a recipe, encrypted shards, and the rules to judge it by."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

import msgspec
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tdml.core import Blobs, Digest, FormatError, JobError, encode
from tdml.core.defaults import is_given
from tdml.core.units import UNLIMITED_BYTES, format_bytes
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.graph.export.hooks import check_hooks
from tdml.graph.export.program import export
from tdml.graph.export.sample import Sample
from tdml.graph.ir import Program
from tdml.graph.planning.costs import measure
from tdml.graph.planning.plan import Machine
from tdml.modes import mode_named, mode_of
from tdml.modes.base import Layout
from tdml.modes.placement import plan_for
from tdml.protocol.metadata import Notice
from tdml.protocol.terms import MAX_PIPELINES, MAX_TRAINERS
from tdml.services.job_vaults import FOLDS, MODELS, SPEC, shard_name
from tdml.training.batching import shapes_in
from tdml.training.data import Shard
from tdml.training.optimizer_export import held_state
from tdml.training.partition import Partition
from tdml.training.parts import Snapshot, lay_out, write_optimizer_state, write_parts
from tdml.training.recipe import Recipe
from tdml.training.spec import MAX_SPEC_BYTES, JobSpec
from tdml_client.data.training_data import TrainingData
from tdml_client.differences import (
    warn_of_autocast,
    warn_of_chosen_pipelines,
    warn_of_few_sparse_rounds,
    warn_of_quorum,
    warn_of_scoring_on_training_rows,
    warn_of_split_batches,
)
from tdml_client.job import Job, mode_name
from tdml_client.portability import check_portability
from tdml_client.preflight import (
    allowing_single_rows,
    check_first_loss,
    check_scores,
    check_single_rows,
    check_sparse_gradients,
    check_weights,
    runner_of,
    trains_on_one_row,
)
from tdml_client.pretrained import attachment_of
from tdml_client.private_training import check_rows_apart
from tdml_client.probe_rows import with_fillers
from tdml_client.recipe import recipe_for
from tdml_client.schedules import warn_of_schedule
from tdml_client.settings import check_training_step, optimizers_of, schedulers_of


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
    check_training_step(job)
    for optimizer in tuple(optimizers_of(job)) or (None,):
        check_hooks(job.model, optimizer)
    stores = [vault(shard_name(shard)) for shard in range(layout.shards)]
    data = TrainingData(job, stores, vault(FOLDS), partial(_export, job, version))
    if mode.private_rows and data.sample.lengths:
        raise JobError("A federated job's rows must all have one shape. Pad those of validation.")
    if not data.listed and data.rows < layout.shards * min(2, job.batch_size):
        raise JobError(
            f"There are {data.rows} rows to train on, too few for {pipelines} pipelines. "
            "Lower pipelines or add rows."
        )
    recipe = recipe_for(job, mode, data.listed or data.rows, layout.shards, pipelines)
    warn_of_chosen_pipelines(job, mode, pipelines)
    for schedule in tuple(schedulers_of(job)) or (job.lr_schedule,):
        warn_of_schedule(
            recipe, schedule, job.epochs, job.lr_interval if is_given(job.lr_interval) else None
        )
    warn_of_autocast(job)
    warn_of_scoring_on_training_rows(job)
    program, tensors = _export(job, version, data.sample)
    check_weights(program, tensors)
    check_sparse_gradients(program, recipe)
    check_portability(job.arithmetic, program, tensors, data.sample.batch)
    works = partial(trains_on_one_row, program, tensors, data.sample.batch)
    if data.listed:
        check_single_rows(shapes_in(recipe, data.listed.shards), works)
    else:
        shard_rows = Partition.even(data.rows, max(1, layout.shards)).sizes
        recipe = allowing_single_rows(recipe, shard_rows, works)
    warn_of_split_batches(program, recipe, job.micro_batches)
    state: Mapping[str, Tensor] = {}
    if version > 1:
        for each in optimizers_of(job) if job.optimizer_state == "keep" else ():
            state = {**state, **held_state(each, job.model)}
        compared = job.patience or job.metrics or job.keep != "last"
        scores_all = bool(compared) or isinstance(job.validation, DataLoader)
        recipe = msgspec.structs.replace(recipe, scores_all=scores_all)
        layout, recipe, state = mode.adapt(job, layout, recipe, state)
    run = runner_of(program, tensors)
    if version > 1:
        program = with_fillers(program, run, data.sample)
    with torch.random.fork_rng(devices=[]):
        shards, folds = data.finish(run)
    check_first_loss(program, tensors, data.sample.batch)
    if recipe.privacy:
        check_rows_apart(program, works)
    if program.coupled:
        check_scores(run, recipe, program, folds, vault(FOLDS))
    made = layout, program, tensors, recipe, shards, folds, state
    return write_job(job, target, vault, name, *made)


def _export(job: Job, version: int, sample: Sample) -> tuple[Program, dict[str, Tensor]]:
    groups = [group["params"] for each in optimizers_of(job) for group in each.param_groups]
    with training_only(job.model, chain(*groups) if groups else job.model.parameters()):
        return export(job.model, job.loss, sample, execution_version=version)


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
    try:
        blocks, eval_blocks = (
            measure(program, graph, shapes_in(recipe, rows), job.stages != 1, recipe.computes_in)
            for graph, rows in ((program.train or program.eval, shards), (program.eval, folds))
        )
    except FormatError as error:
        raise JobError(f"{error} Lower batch_size, or raise micro_batches.") from None
    one_each = mode_named(mode).placement_type.servers_compute
    parts = lay_out(program.tensors, blocks, one_each=one_each)
    attachment = attachment_of(job) if folds and target.execution_version > 1 else None
    spec = JobSpec(
        *(program, recipe, blocks, eval_blocks, parts, shards, folds),
        salt=secrets.token_hex(16),
        execution_version=target.execution_version,
        mode=mode,
        config=msgspec.to_builtins(layout.config) if layout.config else {},
        attachment=vault(FOLDS).put(attachment) if attachment else None,
    )
    notice = _notice(job, spec, layout.pipelines)
    snapshot = mode_of(spec).first_snapshot(
        write_parts(parts, tensors, vault(MODELS)),
        write_optimizer_state(parts, optimizer_state, vault(MODELS)),
    )
    return write_spec(spec, notice, snapshot, layout.pipelines, vault)


def write_spec(
    spec: JobSpec, notice: Notice, snapshot: Snapshot, pipelines: int, vault: Vaults
) -> Prepared:
    if spec.least_version > spec.execution_version:
        raise JobError(
            f"The model needs execution version {spec.least_version}, and too few nodes run that. "
            "Nothing was paid. Their operators must upgrade TDML."
        )
    if len(encoded := encode(spec)) > MAX_SPEC_BYTES:
        raise JobError(
            f"The job's description takes {format_bytes(len(encoded))}, and the limit is "
            f"{format_bytes(MAX_SPEC_BYTES)}. It grows with the steps and the data: lower epochs "
            "or rounds, and extend the job later."
        )
    if spec.execution_version > 1:
        notice = mode_of(spec).announced(notice)
    spec_digest, model_digest = vault(SPEC).put(encoded), snapshot.write(vault(MODELS))
    blobs = {shard_name(number): shard.digests for number, shard in enumerate(spec.shards)} | {
        SPEC: [spec_digest],
        MODELS: [model_digest, *snapshot.digests],
        FOLDS: spec.fold_digests,
    }
    return Prepared(spec, notice, spec_digest, model_digest, blobs, pipelines)


@contextmanager
def training_only(model: nn.Module, trained: Iterable[Tensor]) -> Iterator[None]:
    """A parameter that the optimizer does not hold is as good as frozen, and travels once."""
    held = set(map(id, trained))
    idle = [each for each in model.parameters() if each.requires_grad and id(each) not in held]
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
    top_k = job.top_k or mode_of(spec).default_top_k(pipelines)
    warn_of_quorum(job, top_k)
    warn_of_few_sparse_rounds(spec.recipe, mode_of(spec))
    return Notice(
        name=type(job.model).__name__[:100] if job.name is None else job.name,
        stages=stages,
        memory_bytes=plan.stages[0].memory_bytes if stages == 1 else 0,
        replay=job.replay,
        audit_rate=0.0 if private else job.audit_rate,
        aggregator=str(job.aggregator),
        top_k=top_k,
        outer_momentum=float(job.outer_momentum),
        dataset=job.train if private else None,
        execution_version=spec.execution_version,
        patience=job.patience,
        arithmetic=spec.recipe.arithmetic,
        audit=spec.recipe.audit,
        epsilon=privacy.epsilon if (privacy := spec.recipe.privacy) else None,
        delta=privacy.delta if privacy else None,
    )
