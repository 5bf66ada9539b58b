"""From a round's updates to the next model, a part at a time and with the same bits anywhere."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import islice

from torch import Tensor

from tdml.aggregation.rules import Distances, combine, outer_step, select, shrink, squared_distances
from tdml.core import Blobs, Digest
from tdml.core.tensors import unpack
from tdml.graph.buffers import iterate
from tdml.judging.context import Stores
from tdml.modes.local_sgd.config import LocalSgdConfig
from tdml.protocol.metadata import Notice
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec
from tdml.training.updates import decode_part

Updates = Mapping[int, Mapping[int, Digest]]
"""By pipeline, and then by part."""


def aggregate(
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
) -> tuple[tuple[int, ...], Digest]:
    """Select among the eligible pipelines and apply the result. The new model goes to `sink`.

    `scales` shrink the updates that are clipped, and the change in their averaged buffers.
    """
    rule, artifacts, config = notice.aggregator, stores.artifacts, spec.read_config(LocalSgdConfig)
    distances = partial(_distances, spec, updates, artifacts)
    selected = select(rule, config.candidates(losses), notice.top_k, distances)
    chosen = {pipeline: updates[pipeline] for pipeline in selected}
    best = selected.index(min(selected, key=losses.__getitem__))
    weights = [counts[pipeline] for pipeline in selected] if counts else []
    trim, momentum = len(chosen) - notice.top_k, config.momentum(notice, round)
    snapshot = Snapshot.read(start, stores.models)

    def merged_part(number: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Its tensors, and their velocities."""
        part, layer = spec.parts[number], _layer_reader(spec, number, chosen, artifacts)
        tensors, velocities = part.read(snapshot.parts[number], stores.models), {}
        held = snapshot.optimizer_state.get(number)
        before = unpack(stores.models.get(held)) if held else {}
        for tensor in part.tensors if part.mutable else ():
            name, values = tensor.name, layer(tensor.name)
            if tensor.merge:
                tensors[name] = next(islice(values, best, None))
                continue
            origin = tensors[name] if tensor.role == "buffer" else None
            values = (
                shrink(value, origin, scales[pipeline]) if pipeline in scales else value
                for pipeline, value in zip(sorted(chosen), values, strict=True)
            )
            merged = combine(rule, values, trim=trim, weights=weights if any(weights) else None)
            if tensor.role == "buffer":
                tensors[name] = merged
                continue
            tensors[name], moving = outer_step(
                tensors[name], merged, before.pop(name, None), momentum, config.outer_lr or 1
            )
            if moving is not None:
                velocities[name] = moving
        return tensors, velocities

    # One pipeline's own buffers fit its own weights.
    own = len(selected) == 1 and not (momentum or config.outer_lr or selected[0] in scales)
    part_of = {tensor.name: n for n, part in enumerate(spec.parts) for tensor in part.tensors}

    def merged_tensor(name: str) -> Tensor:
        return merged_part(part_of[name])[0][name]

    derived = {} if own else iterate(spec.program, merged_tensor, spec.arithmetic)
    parts, states, pack = list(snapshot.parts), {}, spec.arithmetic.pack
    for number in (n for n, part in enumerate(spec.parts) if part.mutable):
        tensors, velocities = merged_part(number)
        parts[number] = sink.put(pack({name: derived.get(name, v) for name, v in tensors.items()}))
        if velocities:
            states[number] = sink.put(pack(velocities))
        del tensors, velocities
    return selected, Snapshot(tuple(parts), states).write(sink)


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
                totals.update(squared_distances(layers, spec.arithmetic))
    return totals
