"""Choosing a round's updates, and sharing their aggregation out over an executor's workers."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tdml.aggregation.rules import Distances, select, squared_distances
from tdml.core import Blobs, Digest
from tdml.judging.context import Stores
from tdml.modes.local_sgd.config import LocalSgdConfig
from tdml.proof.executor import Executor
from tdml.protocol.metadata import Notice
from tdml.training.aggregate import (
    Aggregation,
    NextPart,
    Updates,
    aggregate_parts,
    layer_reader,
    next_snapshot,
)
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec

MIN_CHUNK_BYTES = 8 * 2**20
"""Of weights. Less is aggregated sooner than one more worker is handed the job's spec."""


def aggregate(
    executor: Executor,
    spec: JobSpec,
    notice: Notice,
    round: int,
    start: Digest,
    losses: Mapping[int, float],
    updates: Updates,
    stores: Stores,
    sink: Blobs,
    counts: Mapping[int, float] | None = None,
    scales: Mapping[int, float] = {},
) -> tuple[Aggregation, Digest]:
    """Select among the eligible pipelines and apply the result. The new model goes to `sink`."""
    models, artifacts, chunks = stores.models, stores.artifacts, chunks_of(spec, executor.workers)

    def distances() -> Distances:
        calls = [(spec, updates, chunk, artifacts) for chunk in chunks]
        totals: Counter[tuple[int, int]] = Counter()
        for layers in executor.run_each(_layer_distances, calls):
            for layer in layers:  # in the model's order, however it was cut
                totals.update(layer)
        return totals

    candidates = spec.read_config(LocalSgdConfig).candidates(losses)
    selected = select(notice.aggregator, candidates, notice.top_k, distances)
    how = aggregation_of(spec, notice, round, selected, losses, counts, scales)
    calls = [(spec, how, start, updates, chunk, models, artifacts, sink) for chunk in chunks]
    built = {n: p for each in executor.run_each(_aggregate_chunk, calls) for n, p in each.items()}
    return how, executor.run(_write_model, start, built, models, sink)


def aggregation_of(
    spec: JobSpec,
    notice: Notice,
    round: int,
    selected: tuple[int, ...],
    losses: Mapping[int, float],
    counts: Mapping[int, float] | None,
    scales: Mapping[int, float],
) -> Aggregation:
    """`scales` shrink the updates that are clipped, and the change in their averaged buffers."""
    config = spec.read_config(LocalSgdConfig)
    weights = tuple(float(counts[pipeline]) for pipeline in selected) if counts else ()
    return Aggregation(
        rule=notice.aggregator,
        pipelines=selected,
        weights=weights if any(weights) else (),
        scales={pipeline: scales[pipeline] for pipeline in selected if pipeline in scales},
        trim=len(selected) - notice.top_k,
        best=min(selected, key=losses.__getitem__),
        momentum=float(config.momentum(notice, round)),
        outer_lr=config.outer_lr,
    )


def chunks_of(spec: JobSpec, workers: int) -> list[list[int]]:
    """The mutable parts, in runs of about equal size, at most one for each worker."""
    sizes = {n: max(1, part.size_bytes) for n, part in enumerate(spec.parts) if part.mutable}
    total, before = sum(sizes.values()), 0
    count = max(1, min(workers, total // MIN_CHUNK_BYTES))
    chunks: dict[int, list[int]] = {}
    for number, size in sizes.items():
        chunks.setdefault((before + size // 2) * count // total, []).append(number)
        before += size
    return list(chunks.values())


def _aggregate_chunk(
    spec: JobSpec,
    aggregation: Aggregation,
    start: Digest,
    updates: Updates,
    numbers: Sequence[int],
    models: Blobs,
    artifacts: Blobs,
    sink: Blobs,
) -> dict[int, NextPart]:
    snapshot = Snapshot.read(start, models)
    return aggregate_parts(spec, aggregation, snapshot, updates, numbers, models, artifacts, sink)


def _write_model(
    start: Digest, built: Mapping[int, NextPart], models: Blobs, sink: Blobs
) -> Digest:
    return next_snapshot(Snapshot.read(start, models), built).write(sink)


def _layer_distances(
    spec: JobSpec, updates: Updates, numbers: Sequence[int], artifacts: Blobs
) -> list[dict[tuple[int, int], float]]:
    found = []
    for number in numbers:
        layer = layer_reader(spec, number, updates, artifacts)
        for tensor in spec.parts[number].tensors:
            if tensor.role == "trainable":
                layers = dict(zip(sorted(updates), layer(tensor.name), strict=True))
                found.append(squared_distances(layers, spec.arithmetic))
    return found
