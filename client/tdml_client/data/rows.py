"""A user's data, in any of the usual shapes, as a stream of column batches."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from tdml.core import JobError
from tdml.core.tensors import TensorSpec
from tdml.graph.export.structure import Leaf, Structure, leaves_of, map_leaves
from tdml.training.data import Batch
from tdml_client.data.columns import as_array, as_tensor, is_frame, keeps_doubles

Data = Any
"""A `DataLoader`, a `Dataset`, or a tuple or dict of arrays with one row for each example."""

_BLOCK_BYTES = 2**20


class Rows:
    """Reads a block at a time, so that a data set need not fit in memory."""

    def __init__(self, data: Data, label: str, *, keep_doubles: bool) -> None:
        self.label, self._keep_doubles = label, keep_doubles
        _check_kind(data, label)
        data = data.tensors if isinstance(data, TensorDataset) else data
        data = (data,) if isinstance(data, Tensor | np.ndarray) else data
        self._data, self._columns = data, _as_columns(data, label)
        if self._columns is not None:
            self.structure = _structure(data)
            lengths = set(map(len, self._columns.values()))
            if len(lengths) > 1:
                raise JobError(f"The columns of {label} differ in length: {sorted(lengths)}.")
            self.count = lengths.pop() if lengths else 0
        elif isinstance(data, IterableDataset):
            self.count = sum(1 for _ in data)
        elif isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, str):
            self.count = len(data)
        else:
            raise JobError(
                f"{label} is a {type(data).__name__}. Give a DataLoader, a Dataset, "
                "or a tuple of tensors with the target last."
            )
        if not self.count:
            raise JobError(f"{label} has no rows.")
        if self._columns is None:
            first = next(iter(data), None) if isinstance(data, IterableDataset) else data[0]
            self.structure = _structure(first)
        self.specs: dict[str, TensorSpec] = {}
        self.sample = next(self._read(np.arange(min(self.count, 4)), 4))[1]
        self.specs = {name: TensorSpec.of(column[0]) for name, column in self.sample.items()}

    @staticmethod
    def for_model(model: nn.Module, data: Data, label: str) -> "Rows":
        return Rows(data, label, keep_doubles=keeps_doubles(model))

    @property
    def shuffles(self) -> bool:
        return not isinstance(self._data, IterableDataset)

    def blocks(self, seed: int | None) -> Iterator[tuple[np.ndarray, Batch]]:
        """Every row once, with its index: shuffled by `seed` if the data allows that."""
        order = np.arange(self.count)
        if seed is not None and self.shuffles:
            order = np.random.RandomState(seed % 2**32).permutation(self.count)
        row_bytes = sum(spec.size_bytes for spec in self.specs.values())
        return self._read(order, min(max(1, _BLOCK_BYTES // max(1, row_bytes)), 4096))

    def _read(self, order: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, Batch]]:
        stream = iter(self._data) if isinstance(self._data, IterableDataset) else None
        for first in range(0, len(order), size):
            indices = order[first : first + size]
            if self._columns is not None:
                yield indices, {n: self._tensor(c[indices], n) for n, c in self._columns.items()}
                continue
            source = stream or (self._data[int(index)] for index in indices)
            items = list(islice(source, len(indices)))
            if len(items) != len(indices):
                raise JobError(
                    f"{self.label} gave fewer rows on its second pass. It must be repeatable."
                )
            yield indices, self._collate(indices, items)

    def _collate(self, indices: np.ndarray, items: Sequence[Any]) -> Batch:
        named = (leaves_of(item, _nests).items() for item in items)
        rows = [{name: self._tensor(value, name) for name, value in each} for each in named]
        expected = self.specs or {name: TensorSpec.of(value) for name, value in rows[0].items()}
        for index, row in zip(indices, rows, strict=True):
            if (found := {name: TensorSpec.of(value) for name, value in row.items()}) != expected:
                raise JobError(
                    f"Row {index} of {self.label} is {describe(found)}, and the first row is "
                    f"{describe(expected)}. Make the rows one shape and type, or give a "
                    "DataLoader whose collate_fn pads each batch."
                )
        return {name: torch.stack([row[name] for row in rows]) for name in expected}

    def _tensor(self, value: Any, column: str) -> Tensor:
        if (tensor := as_tensor(value, keep_doubles=self._keep_doubles)) is None:
            raise JobError(
                f"Column {column} of {self.label} holds a {type(value).__name__} that is not "
                "numbers. Convert it to tensors first, or drop it."
            )
        return tensor


def describe(specs: Mapping[str, TensorSpec]) -> str:
    return ", ".join(f"{name}: {spec.dtype}{list(spec.shape)}" for name, spec in specs.items())


def _nests(value: Any) -> bool:
    return isinstance(value, Mapping)


def _structure(item: Any) -> Structure:
    return Structure(map_leaves(item, lambda name, _: Leaf(name), _nests))


def _check_kind(data: Data, label: str) -> None:
    """Refuse, with the way out, what users pass that looks like rows and is not."""
    if is_frame(data):
        raise JobError(
            f"{label} is a DataFrame, and nothing says which column is the target. Pass (X, y), "
            'such as (frame.drop(columns="price"), frame["price"]).'
        )
    if isinstance(data, DataLoader):
        raise JobError(f"{label} is a DataLoader, and a map job takes rows. Give its .dataset.")
    if isinstance(data, Mapping) and any(
        isinstance(each, Dataset) or hasattr(each, "column_names") for each in data.values()
    ):
        raise JobError(
            f"{label} holds the splits {', '.join(map(repr, data))}. Pick one, such as "
            f"data[{next(iter(data))!r}]."
        )


def _as_columns(data: Data, label: str) -> dict[str, Any] | None:
    """The data by column if it was given so, and None if it was given by row."""
    by_column = isinstance(data, tuple | Mapping) or (
        isinstance(data, list)
        and len(data) > 0
        and all(isinstance(each, Tensor | np.ndarray) or hasattr(each, "iloc") for each in data)
    )
    if not by_column:
        return None
    given = leaves_of(data, _nests).items()
    columns = {name: as_array(column, f"column {name} of {label}") for name, column in given}
    if any(column.ndim == 0 for column in columns.values()):
        raise JobError("Each column needs one row for each example, and one is a single value.")
    return columns
