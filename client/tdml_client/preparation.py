"""Turning a `Job` into data: a graph, a recipe, encrypted shards, and the rules to judge it by."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import msgspec
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from tdml.core import Blobs, Digest, FormatError, JobError, encode
from tdml.core.units import UNLIMITED_BYTES
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.graph.export.program import export
from tdml.graph.ir import Program
from tdml.graph.planning.costs import measure
from tdml.graph.planning.plan import Machine
from tdml.graph.runtime.stage import Stage
from tdml.modes import mode_named
from tdml.modes.base import Layout
from tdml.modes.placement import plan_for
from tdml.protocol.metadata import Notice
from tdml.protocol.terms import MAX_PIPELINES, MAX_TRAINERS
from tdml.services.job_vaults import FOLDS, MODELS, SPEC, shard_name
from tdml.training.data import Batch, Shard, epoch_sizes, rows_in
from tdml.training.optimizers import describe_optimizer
from tdml.training.parts import Snapshot, lay_out, write_parts
from tdml.training.recipe import Recipe, segments_for
from tdml.training.spec import JobSpec
from tdml_client.job import Job, mode_name
from tdml_client.rows import Rows
from tdml_client.sharding import deal, held_out_rows

MAX_DEFAULT_STEPS = 500
"""By default a round is one pass over a shard, but no longer than this."""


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
    name, pipelines = mode_name(job), target.pipelines
    layout = mode_named(name).lay_out(job, pipelines, target.servers)
    read = partial(Rows.for_model, job.model)
    validation = None if job.validation is None else read(job.validation, "validation")
    train = None if isinstance(job.train, str) else read(job.train, "train")
    rows = train.count - (0 if validation else held_out_rows(train)) if train else 0
    if rows < layout.shards * min(2, job.batch_size):
        raise JobError(
            f"There are {rows} rows to train on, too few for {pipelines} pipelines. "
            "Lower pipelines or add rows."
        )
    recipe = _recipe(job, rows // max(1, layout.shards))
    example = train or validation or read(job.train, "train")
    with training_only(job.model, {name for group in recipe.groups for name in group.names}):
        program, tensors = export(job.model, job.loss, example.sample, keywords=example.keywords)
    _check_weights(program, tensors)
    stores = [vault(shard_name(shard)) for shard in range(layout.shards)]
    run = runner_of(program, tensors)
    with torch.random.fork_rng(devices=[]):
        shards, folds = deal(train, validation, stores, vault(FOLDS), job.seed, run)
    return write_job(job, target, vault, name, layout, program, tensors, recipe, shards, folds)


def runner_of(program: Program, tensors: Mapping[str, Tensor]) -> Callable[[Batch], Batch]:
    stage = Stage(program, program.eval, 0, len(program.eval.nodes))

    @torch.no_grad()
    def run(batch: Batch) -> Batch:
        state = {name: tensors[name].cpu() for name in stage.tensors}
        return stage.forward(state, batch, {}, rows_in(batch), seed=0)

    return run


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
    snapshot = Snapshot(write_parts(spec.parts, tensors, vault(MODELS)))
    spec_digest, model_digest = vault(SPEC).put(encode(spec)), snapshot.write(vault(MODELS))
    blobs = {shard_name(number): shard.digests for number, shard in enumerate(spec.shards)} | {
        SPEC: [spec_digest],
        MODELS: [model_digest, *snapshot.digests],
        FOLDS: [digest for fold in spec.folds for digest in fold.digests],
    }
    return Prepared(spec, notice, spec_digest, model_digest, blobs, layout.pipelines)


def _recipe(job: Job, shard_rows: int) -> Recipe:
    one_pass, _ = epoch_sizes(shard_rows, job.batch_size)
    steps = job.steps_per_round or min(one_pass, MAX_DEFAULT_STEPS)
    trainable = [each for each in job.model.parameters() if each.requires_grad]
    if not trainable:
        raise JobError("The model has nothing to train: no parameter requires a gradient.")
    schedule = job.lr_schedule
    optimizer, groups = describe_optimizer(
        job.optimizer or torch.optim.AdamW(trainable, lr=1e-3),
        job.model,
        schedule if isinstance(schedule, LRScheduler) else None,
        job.rounds * steps,
    )
    return Recipe(
        optimizer=optimizer,
        groups=groups,
        batch_size=job.batch_size,
        rounds=job.rounds,
        steps_per_round=steps,
        segments=segments_for(steps, job.audit_rate),
        micro_batches=job.micro_batches,
        lr_schedule=schedule if isinstance(schedule, str) else "constant",
        warmup_steps=job.warmup_steps,
        clip_norm=job.clip_norm,
        compression=job.compression,
        seed=job.seed,
    )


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


def _check_weights(program: Program, tensors: Mapping[str, Tensor]) -> None:
    trainable = [tensor.name for tensor in program.tensors if tensor.role == "trainable"]
    if not trainable:
        raise JobError("The loss depends on none of the parameters that the optimizer holds.")
    for name in trainable:
        if not tensors[name].isfinite().all():
            raise JobError(f"The parameter {name} holds NaN or infinity. Initialise it first.")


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
        aggregator=job.aggregator,
        top_k=job.top_k or (pipelines if pipelines <= 2 else pipelines - round(0.3 * pipelines)),
        outer_momentum=job.outer_momentum,
        dataset=job.train if private else None,
        execution_version=spec.execution_version,
    )
