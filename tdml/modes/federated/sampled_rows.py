"""Reading rows from all over a shard, as Poisson sampling asks, within a bound on memory."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice

from tdml.core import Blobs
from tdml.graph.ir import Column
from tdml.training.data import CHUNK_BYTES, WINDOW_CHUNKS, Batch, Shard, read_chunk

_MOST_ROWS = 2**14


def rows_at(
    numbers: Iterable[int], shard: Shard, columns: Sequence[Column], blobs: Blobs
) -> Iterator[Batch]:
    """Each of those rows as a batch of one. It looks ahead, so one read of a chunk serves many."""
    starts = [0, *accumulate(chunk.rows for chunk in shard.chunks)]
    row_bytes = max(1, sum(column.spec.size_bytes for column in columns))
    most, numbers = max(1, min(WINDOW_CHUNKS * CHUNK_BYTES // row_bytes, _MOST_ROWS)), iter(numbers)
    while coming := list(islice(numbers, most)):
        wanted = defaultdict[int, list[int]](list)
        for number in set(coming):
            wanted[bisect_right(starts, number) - 1].append(number)
        held: dict[int, tuple[Batch, int]] = {}
        for chunk, own in wanted.items():
            places = [number - starts[chunk] for number in own]
            rows = {name: c[places] for name, c in read_chunk(shard.chunks[chunk], blobs).items()}
            held |= {number: (rows, place) for place, number in enumerate(own)}
        for rows, place in map(held.__getitem__, coming):
            yield {name: column[place : place + 1] for name, column in rows.items()}
