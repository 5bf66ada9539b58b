"""A few rows of the data, and what an export must know of all the rest."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from tdml.core import JobError
from tdml.core.tensors import TensorSpec
from tdml.graph.export.inventory import check_portable
from tdml.graph.export.structure import Leaf, Structure, leaves_of
from tdml.graph.ir import Column
from tdml.graph.shapes import BatchShape, shape_of, sizes_of


@dataclass(frozen=True)
class Sample:
    batch: dict[str, Tensor]
    structure: Structure
    lengths: Mapping[str, dict[int, int]] = field(default_factory=dict)
    """By column, as in `Column.lengths`."""
    shapes: Collection[BatchShape] = ()
    """If lengths vary, those of all the batches that the program will meet."""

    @staticmethod
    def flat(batch: Mapping[str, Tensor], *, keywords: bool) -> "Sample":
        """Columns that are passed by name if `keywords`, and otherwise in order."""
        leaves = {name: Leaf(name) for name in batch}
        return Sample(dict(batch), Structure(leaves if keywords else tuple(leaves.values())))

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        greatest = [max(each) for each in zip(*(s.lengths for s in self.shapes), strict=True)]
        leaves = leaves_of(self.structure.template).values()
        whole = {
            each.column for each in leaves if isinstance(each, Leaf) and each.extent == "batch"
        }
        columns = []
        for name, values in self.batch.items():
            spec, lengths = TensorSpec.of(values[0]), self.lengths.get(name, {})
            sizes = (greatest[lengths[n]] if n in lengths else s for n, s in enumerate(spec.shape))
            columns.append(
                Column(name, TensorSpec(spec.dtype, tuple(sizes)), lengths, name in whole)
            )
        return tuple(columns)

    @property
    def shape(self) -> BatchShape:
        return shape_of(self.columns, self.batch)

    def traceable(self) -> "Sample":
        """With no size of one that varies, which the tracer would take for a constant."""
        rows = {len(column) if column.ndim else 0 for column in self.batch.values()}
        if len(rows) != 1 or 0 in rows:
            shapes = {name: tuple(column.shape) for name, column in self.batch.items()}
            raise JobError(
                f"Each column needs the same number of rows, at least one. Got {shapes}."
            )
        for name, column in self.batch.items():
            check_portable(f"Column {name!r}", column)
        lengths = tuple(max(length, 2) for length in self.shape.lengths)
        return replace(self, batch=self.resized(BatchShape(max(self.shape.rows, 2), lengths)))

    def rows(self, numbers: Iterable[int]) -> dict[str, Tensor]:
        picked = torch.tensor(list(numbers))
        return {name: column[picked % len(column)] for name, column in self.batch.items()}

    def resized(self, shape: BatchShape) -> dict[str, Tensor]:
        """A batch of another shape, made by cutting or repeating this one."""
        batch = {}
        for column in self.columns:
            values = self.batch[column.name].detach()
            for axis, size in enumerate(sizes_of(column, shape)):
                if size != (held := values.shape[axis]):
                    values = values.index_select(axis, torch.arange(size) % held)
            batch[column.name] = values
        return batch
