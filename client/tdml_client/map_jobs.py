"""Map jobs: inference, validation and preprocessing, audited and paid as training is."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from tdml.core import JobError, warn
from tdml.graph.export.program import export
from tdml.graph.export.sample import Sample
from tdml.graph.weighting import Piece, combined_loss
from tdml.modes import mode_named
from tdml.modes.base import Layout
from tdml.modes.batch_inference.mode import BatchInference, Evaluate, Predict
from tdml.modes.batch_inference.results import read_results
from tdml.protocol.state import JobState
from tdml.services.job_vaults import shard_name
from tdml.training.evaluation import accuracy_of
from tdml.training.recipe import Recipe, segments_for
from tdml_client.data.rows import Data, Rows
from tdml_client.data.sharding import deal_in_order
from tdml_client.following.downloads import Downloads
from tdml_client.job import Job, portable_name
from tdml_client.portability import check_portability
from tdml_client.preflight import runner_of
from tdml_client.preparation import Prepared, Target, Vaults, training_only, write_job
from tdml_client.probe_rows import with_fillers
from tdml_client.results import Evaluation

SETTINGS = frozenset(
    {"name", "batch_size", "pipelines", "stages", "audit_rate", "validator", "panel", "allow"}
    | {"standby", "seed", "budget", "bond", "round_timeout", "hire_timeout", "appeal_window"}
    | {"arithmetic"}
)
"""Those of a `Job` that a map job takes."""
MAX_MAP_STEPS = 100
"""The most batches that a pipeline maps in a round, which is what a fault has done again."""


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *columns: Tensor, **named: Tensor) -> Tensor:
        return self._function(*columns, **named)


def map_job(model: Callable[..., Any], data: Data, loss: Any, settings: dict[str, Any]) -> Job:
    if unknown := sorted(set(settings) - SETTINGS):
        raise JobError(
            f"A map job has no setting {unknown[0]!r}. It has: {', '.join(sorted(SETTINGS))}."
        )
    if callable(model) and not isinstance(model, nn.Module):
        model, settings = _Function(model), {"name": "Transform"} | settings
    return Job(model, train=data, loss=loss, **settings)


def prepare_map(mode: str, job: Job, target: Target, vault: Vaults) -> Prepared:
    """`prepare` for a map job, whose rows are `job.train`."""
    kind = cast(type[BatchInference], mode_named(mode))
    rows = Rows.for_model(job.model, job.train, "data")
    pipelines = min(target.pipelines, rows.count)
    batches = math.ceil(math.ceil(rows.count / pipelines) / job.batch_size)
    rounds = math.ceil(batches / MAX_MAP_STEPS)
    steps = math.ceil(batches / rounds)
    recipe = Recipe(
        optimizer="SGD",
        groups=(),
        batch_size=int(job.batch_size),
        rounds=rounds,
        steps_per_round=steps,
        segments=segments_for(steps, job.audit_rate),
        seed=job.seed,
        arithmetic=portable_name(job),
    )
    scored, sample = kind is Evaluate, Sample(rows.sample, rows.structure)
    with training_only(job.model, ()):
        program, tensors = export(
            *(job.model, job.loss, sample),
            train=False,
            scored=scored,
            execution_version=target.execution_version,
        )
    check_portability(job.arithmetic, program, tensors, sample.batch)
    if program.coupled:
        warn(
            "The loss couples the rows of a batch, as a contrastive one does. The result is its "
            f"mean over batches of {job.batch_size} rows, which need not be neighbours."
        )
    run = runner_of(program, tensors)
    if target.execution_version > 1:
        program = with_fillers(program, run, sample)
    with torch.random.fork_rng(devices=[]):
        layout = Layout(pipelines, pipelines, kind.configure(program, run, rows.sample))
        shards = deal_in_order(rows, [vault(shard_name(shard)) for shard in range(pipelines)], run)
    return write_job(job, target, vault, mode, layout, program, tensors, recipe, shards)


def collect_results(job: JobState, downloads: Downloads) -> Tensor | Evaluation:
    """What `predict`, `transform` or `evaluate` returns, for a job that has completed."""
    mode = mode_named(downloads.spec.mode)
    if not issubclass(mode, BatchInference):
        raise JobError(f"Job {job.id} trains a model. Call wait() for that.")
    batches = [
        (torch.tensor(rows) * len(context.spec.shards) + shard, found)  # indices in the data
        for context, deliveries in downloads.rounds(job)
        for pipeline in context.attempt.pipelines
        for shard, rows, found in read_results(
            context, deliveries, context.group(pipeline.index)[-1]
        )
    ]
    if mode is Predict:
        indices = torch.cat([rows for rows, _ in batches])
        return torch.cat([results["output"] for _, results in batches])[indices.argsort()]
    pieces = [Piece(results, len(rows)) for rows, results in batches]
    loss = combined_loss(pieces, 1, downloads.spec.arithmetic)
    return Evaluation(loss, accuracy_of(pieces), sum(p.rows for p in pieces))
