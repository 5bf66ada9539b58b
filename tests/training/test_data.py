"""The order in which a pipeline reads its shard."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tdml.core.blobs import MemoryBlobs
from tdml.training import data
from tdml.training.data import WINDOW_CHUNKS, Batches, ShardWriter
from tdml.training.recipe import Recipe


class CountingBlobs(MemoryBlobs):
    reads = 0

    def get(self, digest):
        self.reads += 1
        return super().get(digest)


def numbered_shard(rows, chunk_rows):
    blobs = CountingBlobs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "CHUNK_BYTES", 1)
        writer = ShardWriter(blobs)
        for piece in torch.arange(rows).split(chunk_rows):
            writer.add({"row": piece, "twice": 2 * piece})
        return writer.finish(), blobs


def epoch_of(shard, size, **settings):
    counts = {"rounds": 1, "steps_per_round": 1, "segments": 1}
    return Recipe(optimizer="", groups=(), batch_size=size, **counts, **settings).epoch(shard.rows)


def read(batches, steps):
    return [batches.batch(step)["row"].tolist() for step in steps]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(2, 120), st.integers(2, 9), st.integers(2, 16), st.integers(0, 2**32))
def test_an_epoch_reads_each_row_once_and_any_step_can_be_read_alone(rows, chunk_rows, size, seed):
    shard, blobs = numbered_shard(rows, chunk_rows)
    cut = epoch_of(shard, size)
    steps, batches = cut.count, Batches(shard, blobs, cut, seed)
    in_order = read(batches, range(2 * steps))
    for epoch in (in_order[:steps], in_order[steps:]):
        seen = [row for batch in epoch for row in batch]
        assert len(seen) == len(set(seen)) == rows - (rows % size == 1)
    assert list(map(len, in_order)) == [batches.rows(step) for step in range(2 * steps)]
    for step in (2 * steps - 1, steps // 2):
        alone = Batches(shard, blobs, cut, seed).batch(step)
        assert alone["row"].tolist() == in_order[step]
        assert torch.equal(alone["twice"], 2 * alone["row"])


def test_each_epoch_and_each_seed_has_its_own_order():
    shard, blobs = numbered_shard(64, 8)
    readers = (Batches(shard, blobs, epoch_of(shard, 64), seed) for seed in (1, 2))
    orders = [order for batches in readers for order in read(batches, (0, 1))]
    assert len({*map(tuple, orders), tuple(range(64))}) == 5


def test_a_shard_is_read_a_window_at_a_time_and_each_chunk_once_an_epoch():
    shard, blobs = numbered_shard(16 * WINDOW_CHUNKS, 4)
    batches = Batches(shard, blobs, epoch_of(shard, 8), seed=0)
    batches.batch(0)
    assert blobs.reads == WINDOW_CHUNKS
    read(batches, range(1, 2 * WINDOW_CHUNKS))
    assert blobs.reads == len(shard.chunks) == 4 * WINDOW_CHUNKS
