"""Dealing rows into shards and folds, and checking them on the way."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from tdml.core import Blobs, JobError, derive_seed
from tdml.training.data import Batch, Shard, ShardWriter, rows_in
from tdml_client.data.inspection import Inspector, TryRow
from tdml_client.data.rows import Rows, describe

FOLD_ROWS = 512
"""The most rows that each update is scored on."""
MAX_HELD_OUT_ROWS = 2048


def held_out_rows(train: Rows) -> int:
    """How many rows become the validation set of a job that gives none."""
    return max(1, min(train.count // 10, MAX_HELD_OUT_ROWS))


def fold_count_for(rows: int) -> int:
    return min(rows, max(2, min(5, rows // 128), math.ceil(rows / FOLD_ROWS)))


def deal(
    train: Rows | None,
    validation: Rows | None,
    shard_blobs: Sequence[Blobs],
    fold_blobs: Blobs | None,
    seed: int,
    try_row: TryRow,
    hold_out: bool = True,
) -> tuple[tuple[Shard, ...], tuple[Shard, ...]]:
    """The shards and the folds. A federated job has only `validation`.

    Without that, the folds are a sample of `train`, which the shards lack if `hold_out`.
    There are none without `fold_blobs`.
    """
    if train and validation and validation.specs != train.specs:
        raise JobError(
            f"A row of validation is {describe(validation.specs)}, and a row of train is "
            f"{describe(train.specs)}. Make them alike."
        )
    held = held_out_rows(train) if train and not validation and fold_blobs is not None else 0
    scored = validation.count if validation else held
    fold_stores = [] if fold_blobs is None else [fold_blobs] * fold_count_for(scored)
    # A stream cannot be shuffled. If its classes take turns, a fixed stride would pick out one.
    shuffled = all(rows.shuffles for rows in (train, validation) if rows)

    def turns(count: int, purpose: str) -> _Turns:
        return _Turns(count, None if shuffled else derive_seed(seed, purpose))

    shards = _Dealer(shard_blobs, turns(len(shard_blobs), "shards"))
    folds = _Dealer(fold_stores, turns(len(fold_stores), "folds"))
    sampled = turns(train.count // held if train and held else 1, "sample")
    for rows in filter(None, (train, validation)):
        inspector, position = Inspector(rows.label), 0
        for indices, batch in rows.blocks(derive_seed(seed, rows.label)):
            inspector.look_at(indices, batch)
            if rows is validation:
                folds.add(batch)
            elif held:
                positions = torch.arange(len(indices)) + position
                kept = (sampled.take(len(indices)) == 0) & (positions < held * sampled.count)
                folds.add({name: column[kept] for name, column in batch.items()})
                shards.add({name: c[~kept] for name, c in batch.items()} if hold_out else batch)
            else:
                shards.add(batch)
            position += len(indices)
        inspector.try_extremes(try_row)
    return shards.finish(), folds.finish()


def deal_in_order(rows: Rows, shard_blobs: Sequence[Blobs], try_row: TryRow) -> tuple[Shard, ...]:
    """For a map job: row i goes to shard i modulo their number, and may hold NaN."""
    shards = _Dealer(shard_blobs, _Turns(len(shard_blobs), None))
    inspector = Inspector(rows.label, non_finite="allow")
    for indices, batch in rows.blocks(None):
        inspector.look_at(indices, batch)
        shards.add(batch)
    inspector.try_extremes(try_row)
    return shards.finish()


class _Turns:
    """The numbers below `count`, over and over: in order, or with a seed in a new one each time."""

    def __init__(self, count: int, seed: int | None) -> None:
        self.count, self._ahead = count, np.arange(0)
        self._random = None if seed is None else np.random.RandomState(seed % 2**32)

    def take(self, size: int) -> torch.Tensor:
        shape = max(0, -((len(self._ahead) - size) // self.count)), self.count
        keys = self._random.random_sample(shape) if self._random else np.zeros(shape)
        turns = np.concatenate([self._ahead, keys.argsort(kind="stable").ravel()])
        self._ahead = turns[size:]
        return torch.from_numpy(turns[:size])


class _Dealer:
    """One row to each in turn, so that their sizes differ by one at most."""

    def __init__(self, stores: Sequence[Blobs], turns: _Turns) -> None:
        self._writers, self._turns = [ShardWriter(blobs) for blobs in stores], turns

    def add(self, batch: Batch) -> None:
        turns = self._turns.take(rows_in(batch))
        for number, writer in enumerate(self._writers):
            own = (turns == number).nonzero()[:, 0]
            writer.add({name: column.index_select(0, own) for name, column in batch.items()})

    def finish(self) -> tuple[Shard, ...]:
        return tuple(writer.finish() for writer in self._writers)
