"""Looking through every row for those that would make the model fail after payment."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch

from tdml.core import FormatError, JobError
from tdml.training.data import Batch

_IGNORED_LABEL = -100

TryRow = Callable[[Batch], Batch]
"""Runs the model on some rows, and raises what the model raises."""


class Inspector:
    """Keeps the rows whose integers and lengths are most extreme, to try the model on."""

    def __init__(
        self, label: str, *, non_finite: Literal["refuse", "try", "allow"] = "refuse"
    ) -> None:
        """A loader's batch may hold NaN or infinity on purpose, as an additive mask does."""
        self._label, self._non_finite = label, non_finite
        self._extremes: dict[tuple[str, int], tuple[int, int, Batch]] = {}
        self._longest: dict[tuple[str, int], tuple[int, int, Batch]] = {}
        self._doubtful: dict[str, tuple[int, Batch]] = {}

    def look_at(self, indices: np.ndarray, batch: Batch) -> None:
        def only(row: int) -> tuple[int, Batch]:
            return int(indices[row]), {k: v[row : row + 1].clone() for k, v in batch.items()}

        for name, column in batch.items():
            flat = column.flatten(1) if column.ndim > 1 else column[:, None]
            if column.is_floating_point():
                suspect = self._non_finite != "allow" and not flat.sum().isfinite()
                if suspect and not (sound := flat.isfinite().all(1)).all():
                    index = int(indices[int(sound.byte().argmin())])
                    if self._non_finite == "refuse":
                        raise self._not_finite(index, name)
                    if name not in self._doubtful:
                        self._doubtful[name] = index, {k: v.clone() for k, v in batch.items()}
            elif column.dtype != torch.bool and flat.numel():
                # The usual "ignore" label would otherwise hide every other negative one.
                plain = flat.long().masked_fill(flat.long() == _IGNORED_LABEL, 0)
                for sign in (1, -1):
                    peak, row = (int(each) for each in (sign * plain).amax(1).max(0))
                    if peak > self._extremes.get((name, sign), (-(2**63),))[0]:
                        self._extremes[name, sign] = peak, *only(row)
            for axis, size in enumerate(column.shape[1:]):
                if size > self._longest.get((name, axis), (0,))[0]:
                    self._longest[name, axis] = size, *only(0)

    def try_extremes(self, try_row: TryRow) -> None:
        """Labels and token ids are in range if the lowest and the highest are."""
        tried = set()
        for (name, sign), (peak, index, row) in self._extremes.items():
            if index not in tried and (error := _failure(try_row, row)):
                raise JobError(
                    f"The model fails on row {index} of {self._label}, which has {sign * peak} in "
                    f"column {name}: {error} Labels and indices must lie from 0 to one below "
                    "the number of classes, and a sequence must fit the model's positions."
                )
            tried.add(index)
        for (name, _), (size, index, row) in self._longest.items():
            if index not in tried and (error := _failure(try_row, row)):
                raise JobError(
                    f"The model fails on row {index} of {self._label}, whose column {name} has a "
                    f"length of {size}: {error} Truncate the rows to what the model takes."
                )
            tried.add(index)
        for name, (index, batch) in self._doubtful.items():
            if not try_row(batch)["loss"].isfinite():
                raise self._not_finite(index, name)

    def _not_finite(self, index: int, column: str) -> JobError:
        return JobError(
            f"Row {index} of {self._label} has NaN or infinity in column {column}. "
            "Drop or fill such values."
        )


def _failure(try_row: TryRow, row: Batch) -> Exception | None:
    try:
        try_row(row)
    except (FormatError, IndexError, RuntimeError) as error:
        return error
    return None
