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
) -> tuple[tuple[Shard, ...], tuple[Shard, ...]]:
    """The shards and the folds. A federated job has only `validation`."""
    if train and validation and validation.specs != train.specs:
        raise JobError(
            f"A row of validation is {describe(validation.specs)}, and a row of train is "
            f"{describe(train.specs)}. Make them alike."
        )
    held = held_out_rows(train) if train and not validation else 0
    scored = validation.count if validation else held
    fold_count = min(scored, max(2, min(5, scored // 128), math.ceil(scored / FOLD_ROWS)))
    shards, folds = _Dealer(shard_blobs), _Dealer([fold_blobs] * fold_count)
    for rows in filter(None, (train, validation)):
        inspector, position = _Inspector(rows.label), 0
        for indices, batch in rows.blocks(derive_seed(seed, rows.label)):
            inspector.look_at(indices, batch)
            if rows is validation:
                folds.add(batch)
            elif held:
                positions, stride = torch.arange(len(indices)) + position, rows.count // held
                kept = (positions % stride == 0) & (positions < held * stride)
                folds.add({name: column[kept] for name, column in batch.items()})
                shards.add({name: column[~kept] for name, column in batch.items()})
            else:
                shards.add(batch)
            position += len(indices)
        inspector.try_extremes(try_row)
    return shards.finish(), folds.finish()


def deal_in_order(rows: Rows, shard_blobs: Sequence[Blobs], try_row: TryRow) -> tuple[Shard, ...]:
    """For a map job: row i goes to shard i modulo their number, and may hold NaN."""
    shards, inspector = _Dealer(shard_blobs), _Inspector(rows.label, finite=False)
    for indices, batch in rows.blocks(None):
        inspector.look_at(indices, batch)
        shards.add(batch)
    inspector.try_extremes(try_row)
    return shards.finish()


class _Dealer:
    """One row to each in turn, so that their sizes differ by one at most."""

    def __init__(self, stores: Sequence[Blobs]) -> None:
        self._writers = [ShardWriter(blobs) for blobs in stores]
        self._dealt = 0

    def add(self, batch: Batch) -> None:
        count = len(self._writers)
        for number, writer in enumerate(self._writers):
            first = (number - self._dealt) % count
            writer.add({name: column[first::count].clone() for name, column in batch.items()})
        self._dealt += rows_in(batch)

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
