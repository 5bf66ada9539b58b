"""The sizes in which one batch differs from the next."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from tdml.core.tensors import TensorSpec
from tdml.graph.ir import Column


class BatchShape(NamedTuple):
    rows: int
    lengths: tuple[int, ...] = ()
    """One for each set of axes that vary together, such as those of token ids and their mask."""

    def __str__(self) -> str:
        lengths = " and ".join(map(str, self.lengths))
        return f"{self.rows} rows" + f" of length {lengths}" * bool(lengths)


def shape_of(columns: Sequence[Column], batch: Mapping[str, Tensor]) -> BatchShape:
    return BatchShape(
        len(batch[columns[0].name]), _lengths(columns, {n: c.shape[1:] for n, c in batch.items()})
    )


def longest(columns: Sequence[Column]) -> tuple[int, ...]:
    """The most that each length can be."""
    return _lengths(columns, {column.name: column.spec.shape for column in columns})


def _lengths(columns: Sequence[Column], rows: Mapping[str, Sequence[int]]) -> tuple[int, ...]:
    found = {n: rows[each.name][axis] for each in columns for axis, n in each.lengths.items()}
    return tuple(found[number] for number in sorted(found))


def sizes_of(column: Column, shape: BatchShape) -> tuple[int, ...]:
    """Those of a batch of the column, its rows first."""
    row = enumerate(column.spec.shape)
    lengths = column.lengths
    return shape.rows, *(shape.lengths[lengths[n]] if n in lengths else size for n, size in row)


def spec_of(column: Column, shape: BatchShape) -> TensorSpec:
    return TensorSpec(column.spec.dtype, sizes_of(column, shape))


def costliest(columns: Sequence[Column], shapes: Collection[BatchShape]) -> list[BatchShape]:
    """The few that need the most memory: the largest batch, and the longest in each length."""

    def values(shape: BatchShape) -> int:
        return sum(math.prod(sizes_of(column, shape)) for column in columns)

    ranked = sorted(shapes, key=lambda shape: (values(shape), shape), reverse=True)
    count = len(ranked[0].lengths)
    by_length = [max(ranked, key=lambda shape: shape.lengths[n]) for n in range(count)]
    return list(dict.fromkeys([ranked[0], *by_length]))
