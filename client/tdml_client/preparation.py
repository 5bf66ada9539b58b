"""Turning a `Job` into data: a graph, a recipe, sealed shards, and the rules to judge it by."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from tdml.blobs import Blobs
from tdml.digests import Digest
from tdml.errors import FormatError, JobError
from tdml.model.costs import measure
from tdml.model.export import export
from tdml.model.graph import Program
from tdml.model.plan import Machine
from tdml.model.stage import Stage
from tdml.protocol.hiring import plan_for
from tdml.protocol.notices import Notice
from tdml.protocol.terms import MAX_TRAINERS
from tdml.records import encode
from tdml.training.data import Batch, epoch_sizes
from tdml.training.optimizers import describe_optimizer
from tdml.training.parts import Snapshot, lay_out, write_parts
from tdml.training.recipe import Recipe, segments_for
from tdml.training.spec import JobSpec
from tdml.wire.job_vaults import FOLDS, MODELS, SPEC, shard_name
from tdml_client.job import Job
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


def prepare(job: Job, pipelines: int, vault: Callable[[str], Blobs]) -> Prepared:
    """Find any reason why the job cannot run, or else write its blobs to the named vaults."""
    doubles = any(each.dtype == torch.float64 for each in job.model.parameters())
    train = Rows(job.train, "train", keep_doubles=doubles)
    validation = (
        None if job.validation is None else Rows(job.validation, "validation", keep_doubles=doubles)
    )
    rows = train.count - (0 if validation else held_out_rows(train))
    if rows < pipelines * min(2, job.batch_size):
        raise JobError(
            f"There are {rows} rows to train on, too few for {pipelines} pipelines. "
            "Lower pipelines or add rows."
        )
    recipe = _recipe(job, rows // pipelines)
    with _training_only(job.model, {name for group in recipe.groups for name in group.names}):
        program, tensors = export(job.model, job.loss, train.sample, keywords=train.keywords)
    _check_weights(program, tensors)
    micro_rows, cuttable = recipe.micro_sizes(recipe.batch_size)[0], job.stages != 1
    try:
        blocks, eval_blocks = (
            measure(program, graph, micro_rows, cuttable=cuttable)
            for graph in (program.train or program.eval, program.eval)
        )
    except FormatError as error:
        raise JobError(str(error)) from None
    whole = Stage(program, program.eval, 0, len(program.eval.nodes))

    @torch.no_grad()
    def try_row(row: Batch) -> object:
        return whole.forward(
            {name: tensors[name].cpu() for name in whole.tensors}, row, {}, 1, seed=0
        )

    names = [shard_name(pipeline) for pipeline in range(pipelines)]
    with torch.random.fork_rng(devices=[]):
        shards, folds = deal(
            train, validation, [vault(name) for name in names], vault(FOLDS), job.seed, try_row
        )
    parts = lay_out(program.tensors, blocks)
    spec = JobSpec(
        program, recipe, blocks, eval_blocks, parts, shards, folds, secrets.token_hex(16)
    )
    notice = _notice(job, spec)
    snapshot = Snapshot(write_parts(parts, tensors, vault(MODELS)))
    spec_digest, model_digest = vault(SPEC).put(encode(spec)), snapshot.write(vault(MODELS))
    blobs = {name: shard.digests for name, shard in zip(names, shards, strict=True)} | {
        SPEC: [spec_digest],
        MODELS: [model_digest, *snapshot.digests],
        FOLDS: [digest for fold in folds for digest in fold.digests],
    }
    return Prepared(spec, notice, spec_digest, model_digest, blobs)


def _recipe(job: Job, shard_rows: int) -> Recipe:
    steps = job.steps_per_round or min(
        epoch_sizes(shard_rows, job.batch_size)[0], MAX_DEFAULT_STEPS
    )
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
def _training_only(model: nn.Module, names: set[str]) -> Iterator[None]:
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


def _notice(job: Job, spec: JobSpec) -> Notice:
    pipelines = len(spec.shards)
    if job.top_k and job.top_k > pipelines:
        raise JobError(
            f"top_k is {job.top_k}, and the network can staff only {pipelines} pipelines. "
            "Lower top_k, or set pipelines to wait for more."
        )
    stages = None if job.stages == "auto" else job.stages
    # This also refuses a model that has fewer cuts than the job wants stages.
    plan = plan_for(spec, stages, [Machine(2**60, 1)] * (stages or MAX_TRAINERS))
    return Notice(
        name=type(job.model).__name__[:100] if job.name is None else job.name,
        stages=stages,
        memory_bytes=plan.stages[0].memory_bytes if stages == 1 else 0,
        replay=job.replay,
        audit_rate=job.audit_rate,
        aggregator=job.aggregator,
        top_k=job.top_k or (pipelines if pipelines <= 2 else pipelines - round(0.3 * pipelines)),
        outer_momentum=job.outer_momentum,
    )
