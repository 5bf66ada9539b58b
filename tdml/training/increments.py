"""A round's change in the model, in the compact form in which its updates were handed in.

A seat that holds the model before can build the next one from it. What it builds counts only if it
has the published digests, so nothing here is trusted, and nothing decides a bit.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec import structs

from tdml.core import Blobs, Digest, FormatError, MissingBlobError, Record
from tdml.training.aggregate import Aggregation, NextPart, aggregate_parts, parts_read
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


def apply_increment(
    spec: JobSpec, increment: Increment, start: Snapshot, models: Blobs, codes: Blobs, sink: Blobs
) -> dict[int, NextPart]:
    """Build those of its parts for which all that is read is at hand, and sound."""
    how, built = increment.aggregation, {}
    updates = {
        pipeline: {number: each[index] for number, each in increment.updates.items()}
        for index, pipeline in enumerate(how.pipelines)
    }
    for number in increment.updates:
        inputs = parts_read(spec, how, [number])
        if all(n in increment.updates or not spec.parts[n].mutable for n in inputs):
            with suppress(MissingBlobError):
                built |= aggregate_parts(spec, how, start, updates, [number], models, codes, sink)
    return built


def cheaper_parts(
    spec: JobSpec, increments: Sequence[Increment], parts: Collection[int], held: Collection[Digest]
) -> list[int]:
    """Those for which the updates that are not `held` are smaller than the part itself."""

    def lacking(part: int) -> int:
        return sum(digest not in held for each in increments for digest in each.updates[part])

    listed = (part for part in parts if all(part in each.updates for each in increments))
    return [part for part in listed if saved_bytes(spec, part, lacking(part)) > 0]
