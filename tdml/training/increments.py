"""A round's change in the model, in the compact form in which its updates were handed in.

A seat that holds the model before can build the next one from it. What it builds counts only if it
has the published digests, so nothing here is trusted, and nothing decides a bit.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from msgspec import structs

from tdml.core import Blobs, Bytes, Digest, FormatError, MissingBlobError, Record
from tdml.core.blobs import JoinedBlobs
from tdml.core.streams import split
from tdml.training.aggregate import (
    Aggregation,
    NextPart,
    Updates,
    aggregate_parts,
    next_snapshot,
    next_velocities,
    parts_read,
)
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec
from tdml.training.updates import update_specs

MAX_INCREMENTS = 8
"""A seat that is further behind fetches whole parts, since each increment costs it a whole pass."""


class Increment(Record, frozen=True):
    round: int
    attempt: int
    """With `round`, it names the vault that has the updates."""
    start: Digest
    aggregation: Aggregation
    updates: dict[int, tuple[Digest, ...]]
    """By part, the update of each of the aggregation's pipelines."""

    def __post_init__(self) -> None:
        if any(len(each) != len(self.aggregation.pipelines) for each in self.updates.values()):
            raise FormatError("An increment must have one update of a part from each pipeline.")

    def only(self, parts: Collection[int]) -> "Increment":
        return structs.replace(self, updates={n: e for n, e in self.updates.items() if n in parts})


def saved_bytes(spec: JobSpec, part: int, updates: int) -> int:
    """By fetching so many updates of a part in place of the part. It can be negative."""
    encoded = update_specs(spec.parts[part], spec.recipe.compression).values()
    return spec.parts[part].size_bytes - updates * sum(each.size_bytes for each in encoded)


@dataclass(frozen=True)
class Rebuild:
    """How some parts of `target` follow from `start`."""

    start: Snapshot
    target: Snapshot
    increments: tuple[Increment, ...]
    """From the one to the other, oldest first."""
    previous: Increment | None = None
    """The one that gave `start`."""
    behind: Mapping[int, Digest | None] = field(default_factory=dict)
    """For each part whose velocity at `start` was not stored, the velocity before `previous`."""
    parts: tuple[int, ...] = ()

    def steps_of(self, part: int) -> list[Increment]:
        """The increments that building a part reads."""
        again = [self.previous] if self.previous and part in self.behind else []
        return [*again, *self.increments]


def plan_rebuild(
    spec: JobSpec,
    whole: Rebuild,
    earlier: Snapshot | None,
    parts: Iterable[int],
    models: Blobs,
    codes: Blobs,
) -> Rebuild:
    """Choose the parts that can be built, and for which the lacking updates are the smaller.

    `earlier` is the model that `whole.previous` was applied to.
    """
    start, behind, able = whole.start, dict[int, Digest | None](), []
    for part in (n for n in parts if whole.target.parts[n] not in models):
        velocity = _velocity_read(whole.increments[0], start, part)
        if velocity and velocity not in models and whole.previous and earlier:
            velocity = behind[part] = _velocity_read(whole.previous, earlier, part)
        if start.parts[part] in models and (velocity is None or velocity in models):
            able.append(part)
    whole = replace(whole, behind=behind)

    def pays(part: int) -> bool:
        if any(part not in each.updates for each in whole.steps_of(part)):
            return False
        updates = (digest for each in whole.steps_of(part) for digest in each.updates[part])
        return saved_bytes(spec, part, sum(digest not in codes for digest in updates)) > 0

    return replace(whole, parts=tuple(filter(pays, able)))


def rebuild_parts(spec: JobSpec, plan: Rebuild, models: Blobs, codes: Blobs) -> dict[int, NextPart]:
    """By part, what it has written to `models`. Compare that with `plan.target`.

    A part is left out if a blob that it needs is lacking or damaged.
    """
    written = {}
    for part in plan.parts:
        if (inputs := _inputs_of(spec, plan, part)).issubset(plan.parts):
            with suppress(MissingBlobError):
                written[part] = _rebuild_part(spec, plan, part, sorted(inputs), models, codes)
    return written


class _Scratch:
    """Blobs on the way to a part. Only the part is checked, so they are numbered and not hashed."""

    def __init__(self) -> None:
        self.pieces: dict[Digest, list[Bytes]] = {}

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        self.pieces[name := f"{len(self.pieces):064x}"] = list(split(pieces))
        return name

    def get(self, digest: Digest) -> bytearray:
        return bytearray().join(self.pieces[digest])

    def __contains__(self, digest: Digest) -> bool:
        return digest in self.pieces


def _rebuild_part(
    spec: JobSpec, plan: Rebuild, part: int, inputs: list[int], models: Blobs, codes: Blobs
) -> NextPart:
    start, last = plan.start, _Scratch()

    def updates_in(increment: Increment) -> Updates:
        pipelines = enumerate(increment.aggregation.pipelines)
        return {p: {n: increment.updates[n][index] for n in inputs} for index, p in pipelines}

    def apply(increment: Increment, start: Snapshot, numbers: list[int]) -> dict[int, NextPart]:
        nonlocal last
        how, read, last = increment.aggregation, JoinedBlobs(last, models), _Scratch()
        return aggregate_parts(spec, how, start, updates_in(increment), numbers, read, codes, last)

    if plan.previous and part in plan.behind and inputs == [part]:
        how, updates = plan.previous.aggregation, updates_in(plan.previous)
        velocities = next_velocities(spec, how, plan.behind[part], updates, part, models, codes)
        start = Snapshot(start.parts, {part: last.put(spec.arithmetic.pack(velocities))})
        del velocities
    for increment in plan.increments[:-1]:
        start = next_snapshot(start, apply(increment, start, inputs))
    built, velocity = apply(plan.increments[-1], start, [part])[part], None
    if built.velocity and _stores_velocity(spec, plan, part):
        velocity = models.put(last.pieces[built.velocity])
    return NextPart(models.put(last.pieces[built.weights]), velocity)


def _stores_velocity(spec: JobSpec, plan: Rebuild, part: int) -> bool:
    """As a rule only every second round: it is as large as the part, and soon computed again."""
    entangled = any(tensor.merge == "iterate" for tensor in spec.program.tensors)
    due = (plan.increments[-1].round + part) % 2 == 0
    return due or entangled or len(plan.steps_of(part)) > 1


def _inputs_of(spec: JobSpec, plan: Rebuild, part: int) -> set[int]:
    """The mutable parts that must be built along with it, for a buffer that is derived."""
    inputs, found = set[int](), {part}
    while found != inputs:
        inputs = found
        read = (parts_read(spec, each.aggregation, sorted(inputs)) for each in plan.steps_of(part))
        found = {number for each in read for number in each if spec.parts[number].mutable}
    return inputs


def _velocity_read(increment: Increment, start: Snapshot, part: int) -> Digest | None:
    return start.optimizer_state.get(part) if increment.aggregation.momentum else None
