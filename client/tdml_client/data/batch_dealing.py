"""Dealing a loader's batches over shards, with each distinct row stored once."""

import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from blake3 import blake3

from tdml.core import Blobs, JobError
from tdml.graph.limits import MAX_SHAPES
from tdml.graph.shapes import BatchShape
from tdml.training.data import Batch, Padding, Shard
from tdml.training.partition import Partition
from tdml.training.stored_batches import BatchWriter, Row, rows_of
from tdml_client.data.loaders import Loader
from tdml_client.data.survey import RowShapes, Survey


class _RowIndex:
    """Which shards hold each row, and under what number. It is on disk, so memory stays flat."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a temporary file, gone when it is closed
        self._database.execute(
            "CREATE TABLE rows (hash BLOB, shard INT, number INT, PRIMARY KEY (hash, shard)) "
            "WITHOUT ROWID"
        )

    def find(self, key: bytes) -> dict[int, int]:
        return dict(self._database.execute("SELECT shard, number FROM rows WHERE hash = ?", (key,)))

    def add(self, key: bytes, shard: int, number: int) -> None:
        self._database.execute("INSERT INTO rows VALUES (?, ?, ?)", (key, shard, number))

    def close(self) -> None:
        self._database.close()


@dataclass
class _Draft:
    """A shard whose shapes cannot be named yet, since more batches may come."""

    writer: BatchWriter
    shapes: dict[tuple[int, RowShapes], int] = field(default_factory=dict)
    steps: list[tuple[int, ...]] = field(default_factory=list)


class BatchDealer:
    """Call `share` or `give` for each step, then `close`, and `finish` once the survey is whole."""

    def __init__(self, loader: Loader, stores: Sequence[Blobs], survey: Survey) -> None:
        dtypes = {name: column.dtype for name, column in loader.first_batches[0].items()}
        self._drafts = [_Draft(BatchWriter(blobs, dtypes)) for blobs in stores]
        self._label, self._survey, self._index = loader.label, survey, _RowIndex()
        self._padding: Mapping[str, Padding] = loader.padding
        self._largest = self._turn = 0
        self._steps: dict[tuple[int, ...], tuple[int, ...]] = {}

    def share(self, batches: Sequence[Batch], pieces: int) -> None:
        """One step, in which each shard gets a share of each batch, cut into so many pieces."""
        step: list[list[int]] = [[] for _ in self._drafts]
        for batch in batches:
            shapes, rows = self._survey.note(batch, self._label), rows_of(batch, self._padding)
            keys = list(map(_key_of, rows))
            for shard, places in enumerate(self._shares(keys)):
                cut = Partition.even(
                    len(places), self._count(len(places), pieces, len(self._drafts))
                )
                for piece in range(cut.count):
                    own = [(keys[places[n]], rows[places[n]]) for n in cut[piece]]
                    step[shard].append(self._append(shard, own, shapes))
        for draft, own_step in zip(self._drafts, map(tuple, step), strict=True):
            draft.steps.append(self._steps.setdefault(own_step, own_step))

    def give(self, batch: Batch) -> None:
        """A whole batch, as a step of the shard whose turn it is."""
        shapes, rows = self._survey.note(batch, self._label), rows_of(batch, self._padding)
        shard, self._turn = self._turn % len(self._drafts), self._turn + 1
        place = self._append(shard, [(_key_of(row), row) for row in rows], shapes)
        self._drafts[shard].steps.append((place,))

    def close(self) -> None:
        self._index.close()

    def finish(self, cut_short: bool = False) -> tuple[Shard, ...]:
        """Less any shard that got no row."""
        lengths = self._survey.lengths
        return tuple(
            draft.writer.finish(
                [BatchShape(rows, lengths(shapes)) for rows, shapes in draft.shapes],
                draft.steps,
                self._padding,
                cut_short,
            )
            for draft in self._drafts
            if draft.shapes
        )

    def _shares(self, keys: Sequence[bytes]) -> list[list[int]]:
        """By shard, its places in the batch. A row goes where it is stored, while there is room."""
        count, self._largest = len(self._drafts), max(self._largest, len(keys))
        if count == 1:
            return [list(range(len(keys)))]
        cut, room = Partition.even(len(keys), self._count(len(keys), count, 1)), [0] * count
        for piece in range(cut.count):
            room[(self._turn + piece) % count] = len(cut[piece])
        self._turn += cut.count if cut.count < count else 1
        homes = [self._index.find(key) for key in keys]
        shares: list[list[int]] = [[] for _ in range(count)]
        homeless = []

        def put(place: int, shard: int) -> None:
            shares[shard].append(place)
            room[shard] -= 1

        for place in sorted(range(len(keys)), key=lambda place: len(homes[place])):
            if free := [shard for shard in homes[place] if room[shard]]:
                put(place, max(free, key=room.__getitem__))
            else:
                homeless.append(place)
        for place in homeless:
            put(place, max(range(count), key=room.__getitem__))
        return [sorted(each) for each in shares]

    def _count(self, rows: int, wanted: int, shared_by: int) -> int:
        """A short batch makes fewer parts rather than one-row ones, which BatchNorm refuses."""
        least = 2 if self._largest // shared_by >= 2 * wanted else 1
        return min(wanted, max(rows // least, min(rows, 1)))

    def _append(self, shard: int, rows: Sequence[tuple[bytes, Row]], shapes: RowShapes) -> int:
        """One micro-batch. Returns the place of its shape."""
        draft, numbers = self._drafts[shard], []
        for key, row in rows:
            if (number := self._index.find(key).get(shard)) is None:
                self._index.add(key, shard, number := draft.writer.store(row))
            numbers.append(number)
        draft.writer.append(numbers)
        self._survey.note_rows(shapes, len(rows))
        place = draft.shapes.setdefault((len(rows), shapes), len(draft.shapes))
        if place == MAX_SHAPES:
            raise JobError(
                f"The batches of {self._label} have more than {MAX_SHAPES:,} distinct shapes, "
                "which is the limit. Round their lengths up, as pad_to_multiple_of=8 does."
            )
        return place


def _key_of(row: Row) -> bytes:
    hasher = blake3(repr([cell.sizes for cell in row]).encode())
    for cell in row:
        hasher.update(cell.data)
    return hasher.digest(16)
