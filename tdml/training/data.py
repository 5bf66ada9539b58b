"""Rows stored as chunks, and the order in which a pipeline reads them."""

from collections.abc import Iterator, Mapping
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from tdml.core import Blobs, Digest, FormatError, Record, derive_seed
from tdml.core.tensors import pack, unpack
from tdml.graph.limits import MAX_SHAPES
from tdml.graph.shapes import BatchShape
from tdml.training.partition import Partition

CHUNK_BYTES = 2 * 2**20
WINDOW_CHUNKS = 16
"""Rows are shuffled within a window of this many chunks, which bounds a reader's memory."""

Batch = dict[str, Tensor]


class Chunk(Record, frozen=True, array_like=True):
    digest: Digest
    rows: Annotated[int, Meta(ge=1, le=2**31)]


class Padding(Record, frozen=True):
    """What a collator added to a column's rows. They are stored without it."""

    axis: Annotated[int, Meta(ge=0)]
    """Within a row."""
    value: int | float
    left: bool = False


class BatchList(Record, frozen=True):
    """The batches that a client's loader gave, in their order."""

    shapes: Annotated[tuple[BatchShape, ...], Meta(min_length=1, max_length=MAX_SHAPES)]
    steps: Annotated[tuple[tuple[int, ...], ...], Meta(min_length=1)]
    """For each step, its micro-batches, as places in `shapes`. A middle stage needs no more."""
    order: tuple[Chunk, ...]
    """The number in the shard of each row of each micro-batch, end to end."""
    padding: dict[str, Padding] = {}  # noqa: RUF012
    cut_short: bool = False
    """Whether they stop within an epoch, so that some of the data was never stored."""

    @property
    def rows(self) -> int:
        return sum(self.shapes[place].rows for step in self.steps for place in step)


class Shard(Record, frozen=True):
    """One pipeline's training rows, or one fold of the validation set."""

    chunks: Annotated[tuple[Chunk, ...], Meta(min_length=1)]

    # From execution version 2 on.
    batches: BatchList | None = None
    """Without it, whoever reads the rows makes the batches."""
    lengths: tuple[int, ...] = ()
    """Without `batches`, those of every row, if the program takes several."""

    @property
    def rows(self) -> int:
        """Those that are stored."""
        return sum(chunk.rows for chunk in self.chunks)

    @property
    def digests(self) -> list[Digest]:
        order = self.batches.order if self.batches else ()
        return [chunk.digest for chunk in (*self.chunks, *order)]


def rows_in(batch: Mapping[str, Tensor]) -> int:
    return len(next(iter(batch.values())))


def join(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


class ShardWriter:
    """Turns a stream of rows into chunks, holding about one chunk at a time."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._chunks: list[Chunk] = []
        self._pending: list[Batch] = []
        self._pending_bytes = 0

    def add(self, batch: Batch) -> None:
        if rows_in(batch):
            self._pending.append(batch)
            self._pending_bytes += sum(column.nbytes for column in batch.values())
        if self._pending_bytes >= CHUNK_BYTES:
            self._flush()

    def finish(self) -> Shard:
        self._flush()
        return Shard(tuple(self._chunks))

    def _flush(self) -> None:
        if self._pending:
            batch = join(self._pending)
            self._chunks.append(Chunk(self._blobs.put(pack(batch)), rows_in(batch)))
            self._pending, self._pending_bytes = [], 0


def read_chunk(chunk: Chunk, blobs: Blobs) -> Batch:
    batch = unpack(blobs.get(chunk.digest))
    if not batch or any(column.shape[:1] != (chunk.rows,) for column in batch.values()):
        raise FormatError(f"Chunk {chunk.digest} does not hold the {chunk.rows} rows it lists.")
    return batch


def read_in_order(shard: Shard, blobs: Blobs, batch_size: int) -> Iterator[Batch]:
    for chunk in shard.chunks:
        rows = read_chunk(chunk, blobs)
        for first in range(0, chunk.rows, batch_size):
            yield {name: c[first : first + batch_size].clone() for name, c in rows.items()}


def read_rows(shard: Shard, blobs: Blobs, rows: range) -> Batch:
    pieces, offset = [], 0
    for chunk in shard.chunks:
        if offset < rows.stop and rows.start < offset + chunk.rows:
            picked = slice(max(rows.start - offset, 0), rows.stop - offset)
            pieces.append({name: c[picked].clone() for name, c in read_chunk(chunk, blobs).items()})
        offset += chunk.rows
    return join(pieces)


class Batches:
    """A shard as an endless run of shuffled epochs. Any step's batch can be read directly."""

    def __init__(self, shard: Shard, blobs: Blobs, batches: Partition, seed: int) -> None:
        """`batches` cuts each epoch."""
        self._shard, self._blobs, self._batches, self._seed = shard, blobs, batches, seed
        self._epoch = -1
        self._windows: list[tuple[Chunk, ...]] = []
        self._held: tuple[tuple[Chunk, ...], Batch] = ((), {})
        self._order: tuple[tuple[int, int], Tensor] = ((-1, -1), torch.empty(0))

    def rows(self, step: int) -> int:
        return len(self._batches[step % self._batches.count])

    def batch(self, step: int) -> Batch:
        epoch, position = divmod(step, self._batches.count)
        first, stop = self._batches[position].start, self._batches[position].stop
        pieces, offset = [], 0
        for number, window in enumerate(self._windows_of(epoch)):
            size = sum(chunk.rows for chunk in window)
            if offset < stop and first < offset + size:
                order = self._order_of(epoch, number, size)
                picked = order[max(first - offset, 0) : stop - offset]
                rows = self._read(window)
                pieces.append({name: rows[name].index_select(0, picked) for name in rows})
            offset += size
        return join(pieces)

    def _windows_of(self, epoch: int) -> list[tuple[Chunk, ...]]:
        if epoch != self._epoch:
            chunks = self._shard.chunks
            order = self._permutation(len(chunks), epoch).tolist()
            self._epoch = epoch
            self._windows = [
                tuple(chunks[index] for index in sorted(order[first : first + WINDOW_CHUNKS]))
                for first in range(0, len(chunks), WINDOW_CHUNKS)
            ]
        return self._windows

    def _order_of(self, epoch: int, window: int, size: int) -> Tensor:
        if self._order[0] != (epoch, window):
            self._order = (epoch, window), self._permutation(size, epoch, window)
        return self._order[1]

    def _read(self, window: tuple[Chunk, ...]) -> Batch:
        if self._held[0] != window:
            self._held = window, join([read_chunk(chunk, self._blobs) for chunk in window])
        return self._held[1]

    def _permutation(self, size: int, *path: int) -> Tensor:
        # RandomState, because NumPy promises that its stream never changes.
        generator = np.random.RandomState(derive_seed(self._seed, *path) % 2**32)
        return torch.from_numpy(generator.permutation(size))
