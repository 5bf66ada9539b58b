"""Dealing rows into shards and folds, and checking them on the way."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tdml.core import Blobs, JobError, derive_seed
from tdml.training.data import Batch, Shard, ShardWriter, rows_in
from tdml_client.rows import Rows, describe

FOLD_ROWS = 512
"""The most rows that each update is scored on."""
MAX_HELD_OUT_ROWS = 2048
_IGNORED_LABEL = -100

TryRow = Callable[[Batch], object]
"""Runs the model on one row, and raises what the model raises."""


def held_out_rows(train: Rows) -> int:
    """How many rows become the validation set of a job that gives none."""
    return max(1, min(train.count // 10, MAX_HELD_OUT_ROWS))


def deal(
    train: Rows | None,
    validation: Rows | None,
    shard_blobs: Sequence[Blobs],
    fold_blobs: Blobs,
    seed: int,
    try_row: TryRow,
    hold_out: bool = True,
) -> tuple[tuple[Shard, ...], tuple[Shard, ...]]:
    """The shards and the folds. A federated job has only `validation`.

    Without that, the folds are a sample of `train`, which the shards lack if `hold_out`.
    """
    if train and validation and validation.specs != train.specs:
        raise JobError(
            f"A row of validation is {describe(validation.specs)}, and a row of train is "
            f"{describe(train.specs)}. Make them alike."
        )
    held = held_out_rows(train) if train and not validation else 0
    scored = validation.count if validation else held
    fold_count = min(scored, max(2, min(5, scored // 128), math.ceil(scored / FOLD_ROWS)))
    # A stream cannot be shuffled. If its classes take turns, a fixed stride would pick out one.
    shuffled = all(rows.shuffles for rows in (train, validation) if rows)

    def turns(count: int, purpose: str) -> _Turns:
        return _Turns(count, None if shuffled else derive_seed(seed, purpose))

    shards = _Dealer(shard_blobs, turns(len(shard_blobs), "shards"))
    folds = _Dealer([fold_blobs] * fold_count, turns(fold_count, "folds"))
    sampled = turns(train.count // held if train and held else 1, "sample")
    for rows in filter(None, (train, validation)):
        inspector, position = _Inspector(rows.label), 0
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
    inspector = _Inspector(rows.label, finite=False)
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


class _Inspector:
    """Refuses values that are not finite, and keeps the rows whose integers are most extreme."""

    def __init__(self, label: str, *, finite: bool = True) -> None:
        self._label, self._finite = label, finite
        self._extremes: dict[tuple[str, int], tuple[int, int, Batch]] = {}

    def look_at(self, indices: np.ndarray, batch: Batch) -> None:
        for name, column in batch.items():
            flat = column.reshape(len(column), -1)
            if column.is_floating_point():
                suspect = self._finite and not flat.sum().isfinite()
                if suspect and not (sound := flat.isfinite().all(1)).all():
                    raise JobError(
                        f"Row {indices[int(sound.byte().argmin())]} of {self._label} has NaN or "
                        f"infinity in column {name}. Drop or fill such values."
                    )
            elif column.dtype != torch.bool and flat.numel():
                # The usual "ignore" label would otherwise hide every other negative one.
                plain = flat.long().masked_fill(flat.long() == _IGNORED_LABEL, 0)
                for sign in (1, -1):
                    peak, row = (int(each) for each in (sign * plain).amax(1).max(0))
                    if peak > self._extremes.get((name, sign), (-(2**63),))[0]:
                        kept = {key: value[row : row + 1].clone() for key, value in batch.items()}
                        self._extremes[name, sign] = peak, int(indices[row]), kept

    def try_extremes(self, try_row: TryRow) -> None:
        """Labels and token ids are in range if the lowest and the highest are."""
        for (name, sign), (peak, index, row) in self._extremes.items():
            try:
                try_row(row)
            except (IndexError, RuntimeError) as error:
                raise JobError(
                    f"The model fails on row {index} of {self._label}, which has {sign * peak} in "
                    f"column {name}: {error} Labels and indices must lie from 0 to one below "
                    "the number of classes."
                ) from None
