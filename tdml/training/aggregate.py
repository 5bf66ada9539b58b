"""From a round's updates to the next model, a part at a time and with the same bits anywhere.

The validator publishes the model that this gives, and a trainer that holds the old parts can build
the new ones for itself.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice

from torch import Tensor

from tdml.aggregation.layers import Layer, dense
from tdml.aggregation.rules import RULES, combine, outer_step, shrink
from tdml.core import Blobs, Digest, FormatError, Record
from tdml.core.tensors import unpack
from tdml.graph.buffers import iterate, iteration_inputs
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec
from tdml.training.updates import read_layers

Updates = Mapping[int, Mapping[int, Digest]]
"""By pipeline, and then by part."""


class Aggregation(Record, frozen=True, kw_only=True):
    """How one round's updates become the next model."""

    rule: str
    pipelines: tuple[int, ...]
    """Those that were selected, ascending."""
    weights: tuple[float, ...] = ()
    """What each of them counts for in a mean; empty if all count alike."""
    scales: dict[int, float] = {}  # noqa: RUF012
    """By pipeline, what a clipped update is multiplied by."""
    trim: int
    best: int
    """The pipeline that gives the buffers which cannot be averaged."""
    momentum: float
    outer_lr: float | None = None

    def __post_init__(self) -> None:
        ascending = list(self.pipelines) == sorted(set(self.pipelines))
        weighed = len(self.weights) in (0, len(self.pipelines))
        if not (self.rule in RULES and ascending and weighed and self.best in self.pipelines):
            raise FormatError("An aggregation's rule, pipelines and weights do not fit together.")

    @property
    def keeps_buffers(self) -> bool:
        """One pipeline's own buffers fit its own weights, so none is derived anew."""
        return len(self.pipelines) == 1 and not (self.momentum or self.outer_lr or self.scales)


class NextPart(Record, frozen=True):
    weights: Digest
    velocity: Digest | None = None


def aggregate_parts(
    spec: JobSpec,
    aggregation: Aggregation,
    start: Snapshot,
    updates: Updates,
    numbers: Sequence[int],
    models: Blobs,
    artifacts: Blobs,
    sink: Blobs,
) -> dict[int, NextPart]:
    """Write some mutable parts of the next model to `sink`, with their velocities.

    Of each of `parts_read`, it takes the weights and velocity from `models`, and each selected
    pipeline's update from `artifacts`.
    """

    def merged(number: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return _merge(spec, aggregation, start, updates, number, models, artifacts)

    part_of, pack = _part_numbers(spec), spec.arithmetic.pack
    names = _derived_names(spec, aggregation, numbers)
    derived = iterate(spec.program, names, lambda n: merged(part_of[n])[0][n], spec.arithmetic)
    built = {}
    for number in numbers:
        tensors, velocities = merged(number)
        built[number] = NextPart(
            sink.put(pack({name: derived.get(name, value) for name, value in tensors.items()})),
            sink.put(pack(velocities)) if velocities else None,
        )
        del tensors, velocities
    return built


def next_velocities(
    spec: JobSpec,
    how: Aggregation,
    held: Digest | None,
    updates: Updates,
    number: int,
    models: Blobs,
    artifacts: Blobs,
) -> dict[str, Tensor]:
    """A part's, as `aggregate_parts` gives them from those that are `held`. It reads no weights."""
    layer = layer_reader(spec, number, {n: updates[n] for n in how.pipelines}, artifacts)
    before, velocities = unpack(models.get(held)) if held else {}, {}
    for name in (each.name for each in spec.parts[number].tensors if each.role == "trainable"):
        merged = _combine(how, layer(name), None)
        # A velocity does not depend on the weights, so any tensor of their shape will do.
        _, moving = outer_step(merged, merged, before.get(name), how.momentum, how.outer_lr or 1)
        if moving is not None:
            velocities[name] = moving
    return velocities


def parts_read(spec: JobSpec, aggregation: Aggregation, numbers: Sequence[int]) -> list[int]:
    """Those parts, and any others, frozen ones too, from which their buffers are derived."""
    inputs = iteration_inputs(spec.program, _derived_names(spec, aggregation, numbers))
    return sorted({*numbers, *map(_part_numbers(spec).__getitem__, inputs)})


def next_snapshot(start: Snapshot, built: Mapping[int, NextPart]) -> Snapshot:
    """`built` must have every mutable part."""
    parts = (built[n].weights if n in built else old for n, old in enumerate(start.parts))
    velocities = {n: each.velocity for n, each in sorted(built.items()) if each.velocity}
    return Snapshot(tuple(parts), velocities)


def layer_reader(
    spec: JobSpec, number: int, updates: Updates, artifacts: Blobs
) -> Callable[[str], Iterator[Layer]]:
    """Gives a tensor of that part from each update in turn."""
    part = spec.parts[number]

    def decode(pipeline: int) -> dict[str, Layer]:
        return read_layers(part, updates[pipeline][number], artifacts, spec.recipe.compression)

    # A part of many tensors is small. A part of one may be huge, and is read one at a time.
    read = cache(decode) if len(part.tensors) > 1 else decode
    return lambda name: (read(pipeline)[name] for pipeline in sorted(updates))


def _merge(
    spec: JobSpec,
    how: Aggregation,
    start: Snapshot,
    updates: Updates,
    number: int,
    models: Blobs,
    artifacts: Blobs,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A part's next tensors, and their velocities."""
    part = spec.parts[number]
    tensors, velocities = part.read(start.parts[number], models), dict[str, Tensor]()
    if not part.mutable:
        return tensors, velocities
    layer = layer_reader(spec, number, {n: updates[n] for n in how.pipelines}, artifacts)
    held = start.optimizer_state.get(number) if how.momentum else None
    before = unpack(models.get(held)) if held else {}
    for tensor in part.tensors:
        name, values = tensor.name, layer(tensor.name)
        if tensor.merge:
            tensors[name] = dense(next(islice(values, how.pipelines.index(how.best), None)))
            continue
        origin = tensors[name] if tensor.role == "buffer" else None
        merged = _combine(how, values, origin)
        if tensor.role == "buffer":
            tensors[name] = merged
            continue
        tensors[name], moving = outer_step(
            tensors[name], merged, before.pop(name, None), how.momentum, how.outer_lr or 1
        )
        if moving is not None:
            velocities[name] = moving
    return tensors, velocities


def _combine(how: Aggregation, values: Iterable[Layer], origin: Tensor | None) -> Tensor:
    clipped = (
        shrink(value, origin, how.scales[pipeline]) if pipeline in how.scales else value
        for pipeline, value in zip(how.pipelines, values, strict=True)
    )
    return combine(how.rule, clipped, trim=how.trim, weights=how.weights or None)


def _derived_names(spec: JobSpec, how: Aggregation, numbers: Iterable[int]) -> list[str]:
    tensors = (tensor for number in numbers for tensor in spec.parts[number].tensors)
    return [] if how.keeps_buffers else [each.name for each in tensors if each.merge == "iterate"]


def _part_numbers(spec: JobSpec) -> dict[str, int]:
    return {tensor.name: n for n, part in enumerate(spec.parts) for tensor in part.tensors}
