"""The shapes of all of a job's batches, and from them which axes vary, and which vary together."""

from collections.abc import Mapping
from functools import cached_property

from torch import Tensor

from tdml.core import JobError
from tdml.core.tensors import TensorSpec
from tdml.graph.export.sample import Sample
from tdml.graph.export.structure import Structure
from tdml.graph.limits import MAX_LENGTHS
from tdml.graph.shapes import BatchShape
from tdml.training.data import Batch
from tdml_client.data.rows import describe

RowShapes = tuple[tuple[int, ...], ...]
"""For each column, the shape of one row."""

_SAMPLE_ROWS = 4


class Survey:
    """Show it every batch with `note`, and only then ask it anything else."""

    def __init__(self) -> None:
        self._first: dict[str, TensorSpec] = {}
        self._seen: dict[RowShapes, set[int]] = {}
        """With the row counts of the micro-batches that have each."""
        self._sample: tuple[tuple[int, ...], Batch] | None = None

    def note(self, batch: Mapping[str, Tensor], label: str) -> RowShapes:
        specs = {name: TensorSpec.of(column[0]) for name, column in batch.items()}
        self._first = first = self._first or specs
        if _kinds(specs) != _kinds(first):
            raise JobError(
                f"A row of {label} is {describe(specs)}, and the first row is {describe(first)}. "
                "Lengths may differ, but not names, types or the number of dimensions. If "
                "training has soft labels, as with mixup, give validation "
                "F.one_hot(labels, classes).float()."
            )
        shapes = tuple(specs[name].shape for name in first)
        if shapes not in self._seen:
            self._seen[shapes] = set()
            # Sizes that are 1, or equal by chance, could lead a trace down a special path.
            sizes = [size for shape in shapes for size in shape]
            merit = -sum(size < 2 for size in sizes), len(set(sizes) - {_SAMPLE_ROWS}), -sum(sizes)
            if self._sample is None or merit > self._sample[0]:
                self._sample = merit, {name: batch[name][:_SAMPLE_ROWS].clone() for name in first}
        return shapes

    def note_rows(self, shapes: RowShapes, rows: int) -> None:
        self._seen[shapes].add(rows)

    def lengths(self, shapes: RowShapes) -> tuple[int, ...]:
        return tuple(shapes[column][axis] for (column, axis), *_ in self._groups)

    def sample(self, structure: Structure) -> Sample:
        names, lengths = list(self._first), dict[str, dict[int, int]]()
        for number, group in enumerate(self._groups):
            for column, axis in group:
                lengths.setdefault(names[column], {})[axis] = number
        seen = self._seen.items() if lengths else ()
        shapes = {BatchShape(n, self.lengths(each)) for each, rows in seen for n in rows or {1}}
        return Sample(self._sample[1] if self._sample else {}, structure, lengths, shapes)

    @cached_property
    def _groups(self) -> list[list[tuple[int, int]]]:
        """For each length, the columns and axes that have it."""
        groups: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for column, spec in enumerate(self._first.values()):
            for axis in range(len(spec.shape)):
                if len(set(sizes := tuple(each[column][axis] for each in self._seen))) > 1:
                    groups.setdefault(sizes, []).append((column, axis))
        if len(groups) > MAX_LENGTHS:
            raise JobError(
                f"The batches vary in {len(groups)} lengths, each on its own, and the limit is "
                f"{MAX_LENGTHS}. Pad some columns to a fixed length."
            )
        return list(groups.values())


def _kinds(specs: Mapping[str, TensorSpec]) -> dict[str, tuple[str, int]]:
    return {name: (spec.dtype, len(spec.shape)) for name, spec in specs.items()}
