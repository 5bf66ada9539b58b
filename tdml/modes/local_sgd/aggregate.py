"""From a round's updates to the next model, a part at a time and with the same bits anywhere."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache

from torch import Tensor

from tdml.aggregation.rules import Distances, combine, outer_step, select, squared_distances
from tdml.core import Blobs, Digest
from tdml.core.tensors import pack, unpack
from tdml.judging.context import Stores
from tdml.protocol.metadata import Notice
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec
from tdml.training.updates import decode_part

Updates = Mapping[int, Mapping[int, Digest]]
"""By pipeline, and then by part."""


def aggregate(
    spec: JobSpec,
    notice: Notice,
    start: Digest,
    losses: Mapping[int, float],
    updates: Updates,
    stores: Stores,
    sink: Blobs,
    rows: Mapping[int, float] | None = None,
) -> tuple[tuple[int, ...], Digest]:
    """Select among the eligible pipelines and apply the result. The new model goes to `sink`."""
    rule, artifacts = notice.aggregator, stores.artifacts
    selected = select(rule, losses, notice.top_k, lambda: _distances(spec, updates, artifacts))
    chosen = {pipeline: updates[pipeline] for pipeline in selected}
    weights = [rows[pipeline] for pipeline in selected] if rows else None
    trim = len(chosen) - notice.top_k
    snapshot = Snapshot.read(start, stores.models)
    parts, velocities = list(snapshot.parts), {}
    for number, part in enumerate(spec.parts):
        if not part.mutable:
            continue
        layer = _layer_reader(spec, number, chosen, artifacts)
        merged = {
            tensor.name: combine(rule, layer(tensor.name), trim=trim, weights=weights)
            for tensor in part.tensors
        }
        tensors = part.read(snapshot.parts[number], stores.models)
        held = snapshot.optimizer_state.get(number)
        velocity = unpack(stores.models.get(held)) if held else {}
        for tensor in part.tensors:
            name = tensor.name
            if tensor.role == "buffer":
                tensors[name] = merged.pop(name)
                continue
            tensors[name], moving = outer_step(
                tensors[name], merged.pop(name), velocity.get(name), notice.outer_momentum
            )
            if moving is not None:
                velocity[name] = moving
        parts[number] = sink.put(pack(tensors))
        if velocity:
            velocities[number] = sink.put(pack(velocity))
    return selected, Snapshot(tuple(parts), velocities).write(sink)


def _layer_reader(
    spec: JobSpec, number: int, updates: Updates, artifacts: Blobs
) -> Callable[[str], Iterator[Tensor]]:
    """Gives a tensor of that part from each update in turn."""
    part = spec.parts[number]

    def decode(pipeline: int) -> dict[str, Tensor]:
        return decode_part(part, updates[pipeline][number], artifacts, spec.recipe.compression)

    # A part of many tensors is small. A part of one may be huge, and is read one at a time.
    read = cache(decode) if len(part.tensors) > 1 else decode
    return lambda name: (read(pipeline)[name] for pipeline in sorted(updates))


def _distances(spec: JobSpec, updates: Updates, artifacts: Blobs) -> Distances:
    totals: Counter[tuple[int, int]] = Counter()
    for number, part in enumerate(spec.parts):
        layer = _layer_reader(spec, number, updates, artifacts)
        for tensor in part.tensors:
            if tensor.role == "trainable":
                layers = dict(zip(sorted(updates), layer(tensor.name), strict=True))
                totals.update(squared_distances(layers))
    return totals
