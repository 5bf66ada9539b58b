"""A loader's batches, stored as distinct rows without their padding, and put together again.

A chunk has two tensors for each column: "values/NAME", its rows flattened and laid end to end,
and "sizes/NAME", the shape of each. A padded column has its padded axis first.
"""

from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdml.core import Blobs, FormatError
from tdml.core.tensors import pack, unpack
from tdml.graph.ir import Column
from tdml.graph.shapes import BatchShape, sizes_of
from tdml.training.data import Batch, BatchList, Chunk, Padding, Shard, read_chunk

CHUNK_BYTES = 256 * 2**10
"""Small, since a shuffled batch may take each of its rows from another chunk."""
ORDER_ROWS = 2**16
_HELD_BYTES = 32 * 2**20


class Cell(NamedTuple):
    """One column of one row."""

    sizes: tuple[int, ...]
    data: bytes


Row = tuple[Cell, ...]


def rows_of(batch: Batch, padding: Mapping[str, Padding]) -> list[Row]:
    return list(zip(*(_cells(c, padding.get(name)) for name, c in batch.items()), strict=True))


def padded_counts(column: Tensor, padding: Padding) -> Tensor:
    """For each row, how many places at its padded end hold nothing but the padding value."""
    blank = (column == padding.value).movedim(padding.axis + 1, 1)
    blank = blank.flatten(2).all(2) if blank.ndim > 2 else blank
    return (blank if padding.left else blank.flip(1)).cumprod(1).sum(1)


def _cells(column: Tensor, padding: Padding | None) -> list[Cell]:
    counts = padded_counts(column, padding).tolist() if padding else []
    column = column.movedim(padding.axis + 1, 1) if padding else column
    sizes, flat = tuple(column.shape[1:]), column.new_empty(column.shape).copy_(column).view(-1)
    raw = flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)
    rows = raw.reshape(len(column), raw.size // len(column))
    if not padding:
        return [Cell(sizes, row.tobytes()) for row in rows]
    cells, place_bytes = [], rows.shape[1] // max(sizes[0], 1)
    for row, count in zip(rows, counts, strict=True):
        kept = row[count * place_bytes :] if padding.left else row[: len(row) - count * place_bytes]
        cells.append(Cell((sizes[0] - count, *sizes[1:]), kept.tobytes()))
    return cells


class BatchWriter:
    """Writes one shard, holding about a chunk of it at a time."""

    def __init__(self, blobs: Blobs, dtypes: Mapping[str, torch.dtype]) -> None:
        self._blobs, self._dtypes = blobs, dtypes
        self._chunks: list[Chunk] = []
        self._pages: list[Chunk] = []
        self._rows: list[Row] = []
        self._order = array("i")
        self._count = self._pending_bytes = 0

    def store(self, row: Row) -> int:
        """Returns its number."""
        self._rows.append(row)
        self._pending_bytes += sum(len(cell.data) + 8 * len(cell.sizes) for cell in row)
        if self._pending_bytes >= CHUNK_BYTES:
            self._flush_rows()
        self._count += 1
        return self._count - 1

    def append(self, numbers: Sequence[int]) -> None:
        """The rows of the next micro-batch."""
        self._order.extend(numbers)
        while len(self._order) >= ORDER_ROWS:
            self._flush_order()

    def finish(
        self,
        shapes: Sequence[BatchShape],
        steps: Sequence[tuple[int, ...]],
        padding: Mapping[str, Padding],
        cut_short: bool,
    ) -> Shard:
        self._flush_rows()
        self._flush_order()
        listed = BatchList(
            tuple(shapes), tuple(steps), tuple(self._pages), dict(padding), cut_short
        )
        return Shard(tuple(self._chunks), listed)

    def _flush_rows(self) -> None:
        if not self._rows:
            return
        tensors: dict[str, Tensor] = {}
        columns = zip(*self._rows, strict=True)
        for (name, dtype), cells in zip(self._dtypes.items(), columns, strict=True):
            data = bytearray().join(cell.data for cell in cells)
            values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            sizes = torch.tensor([cell.sizes for cell in cells], dtype=torch.int32)
            tensors |= {f"values/{name}": values, f"sizes/{name}": sizes}
        self._chunks.append(Chunk(self._blobs.put(pack(tensors)), len(self._rows)))
        self._rows, self._pending_bytes = [], 0

    def _flush_order(self) -> None:
        if page := self._order[:ORDER_ROWS]:
            numbers = torch.frombuffer(page, dtype=torch.int32)
            self._pages.append(Chunk(self._blobs.put(pack({"rows": numbers})), len(page)))
            del self._order[:ORDER_ROWS]


class _Cells(NamedTuple):
    """One column of a chunk."""

    values: Tensor
    sizes: np.ndarray
    starts: np.ndarray

    def row(self, number: int) -> Tensor:
        return self.values[self.starts[number] : self.starts[number + 1]].view(
            self.sizes[number].tolist()
        )


class StoredBatches:
    """Any step's micro-batches can be read directly. After the last step comes the first."""

    def __init__(self, shard: Shard, columns: Sequence[Column], blobs: Blobs) -> None:
        if shard.batches is None:
            raise FormatError("The shard lists no batches.")
        self._list, self._chunks, self._columns = shard.batches, shard.chunks, columns
        self._blobs, shapes = blobs, self._list.shapes
        rows = (sum(shapes[place].rows for place in step) for step in self._list.steps)
        self._step_starts = list(accumulate(rows, initial=0))
        self._chunk_starts = list(accumulate((c.rows for c in shard.chunks), initial=0))
        pages = self._list.order
        self._page_starts = list(accumulate((page.rows for page in pages), initial=0))
        self._page = lru_cache(2)(lambda n: read_chunk(pages[n], blobs))
        self._held: dict[int, tuple[int, dict[str, _Cells]]] = {}
        self._held_bytes = 0

    def micro_batches(self, step: int) -> list[Batch]:
        step %= len(self._list.steps)
        position, batches = self._step_starts[step], []
        for shape in (self._list.shapes[place] for place in self._list.steps[step]):
            try:
                batches.append(self._batch(self._numbers(position, position + shape.rows), shape))
            except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
                raise FormatError(
                    f"The rows of step {step} do not fit their list: {error}"
                ) from None
            position += shape.rows
        return batches

    def _numbers(self, start: int, stop: int) -> list[int]:
        numbers: list[int] = []
        while (position := start + len(numbers)) < stop:
            page = bisect_right(self._page_starts, position) - 1
            offset = self._page_starts[page]
            numbers += self._page(page)["rows"][position - offset : stop - offset].tolist()
        return numbers

    def _batch(self, numbers: list[int], shape: BatchShape) -> Batch:
        batch, targets = {}, {}
        for column in self._columns:
            padding = self._list.padding.get(column.name)
            batch[column.name] = values = torch.full(
                sizes_of(column, shape),
                padding.value if padding else 0,
                dtype=column.spec.torch_dtype,
            )
            targets[column.name] = values.movedim(padding.axis + 1, 1) if padding else values
        for place, number in sorted(enumerate(numbers), key=lambda pair: pair[1]):
            chunk = bisect_right(self._chunk_starts, number) - 1
            for name, cells in self._read(chunk).items():
                row, target = cells.row(number - self._chunk_starts[chunk]), targets[name][place]
                if padding := self._list.padding.get(name):
                    target = target.narrow(
                        0, len(target) - len(row) if padding.left else 0, len(row)
                    )
                target.copy_(row)
        return batch

    def _read(self, chunk: int) -> dict[str, _Cells]:
        if chunk not in self._held:
            data = self._blobs.get(self._chunks[chunk].digest)
            tensors, cells = unpack(data), {}
            for name in (column.name for column in self._columns):
                sizes = tensors[f"sizes/{name}"].numpy()
                starts = np.concatenate([[0], sizes.prod(1, dtype=np.int64).cumsum()])
                cells[name] = _Cells(tensors[f"values/{name}"], sizes, starts)
            while self._held and self._held_bytes + len(data) > _HELD_BYTES:
                self._held_bytes -= self._held.pop(next(iter(self._held)))[0]
            self._held[chunk] = len(data), cells
            self._held_bytes += len(data)
        return self._held[chunk][1]
