"""A job's training and validation data, each of them rows or a loader, as shards and folds."""

from collections.abc import Callable, Sequence

import torch
from msgspec import structs
from torch.utils.data import DataLoader

from tdml.core import Blobs
from tdml.graph.export.sample import Sample
from tdml.training.data import Shard
from tdml_client.data.inspection import TryRow
from tdml_client.data.loader_reading import LoaderReading
from tdml_client.data.rows import Rows
from tdml_client.data.sharding import deal, held_out_rows
from tdml_client.data.survey import Survey
from tdml_client.differences import warn_of_ready_batches
from tdml_client.job import Job


class TrainingData:
    """A loader is stored at once, since the model cannot be traced until every shape is known.

    Rows have one shape, and wait for `finish`.
    """

    def __init__(
        self,
        job: Job,
        shard_blobs: Sequence[Blobs],
        fold_blobs: Blobs,
        try_early: Callable[[Sample], object],
    ) -> None:
        self._job, self._shard_blobs, self._fold_blobs = job, shard_blobs, fold_blobs
        self._hold_out, self._survey = job.validation is None and not job.epochs, Survey()
        with torch.random.fork_rng(devices=[]):  # a loader must meet the generator as a loop would
            self._validation = None if job.validation is None else self._rows("validation")
            self._train = None if isinstance(job.train, str) else self._rows("train")
        structures = []
        with LoaderReading(job, self._survey, fold_blobs) as reading:
            if self._train:
                structures.append(self._train.structure)
                self._survey.note(self._train.sample, "train")
            elif isinstance(job.train, DataLoader):
                structures.append(reading.read_train(shard_blobs, try_early))
            if self._validation:
                structures.append(self._validation.structure)
                if not self._train:  # `deal` holds two sets of rows to one shape
                    self._survey.note(self._validation.sample, "validation")
            elif job.validation is not None:
                structures.append(reading.read_validation(next(iter(structures), None)))
        self.sample, self.listed = self._survey.sample(structures[0]), reading.listed()
        self._folds, self._inspectors = reading.folds(), reading.inspectors

    @property
    def rows(self) -> int:
        """Those to train on, if they are not a loader's."""
        train = self._train
        return train.count - self._hold_out * held_out_rows(train) if train else 0

    def finish(self, try_row: TryRow) -> tuple[tuple[Shard, ...], tuple[Shard, ...]]:
        """The shards and the folds."""
        for inspector in self._inspectors:
            inspector.try_extremes(try_row)
        train, validation = self._train, self._validation
        stores = self._shard_blobs if train else (), None if self._folds else self._fold_blobs
        shards, folds = deal(train, validation, *stores, self._job.seed, try_row, self._hold_out)
        if rows := train or validation:
            lengths = self._survey.lengths(self._survey.note(rows.sample, rows.label))
            shards = tuple(structs.replace(each, lengths=lengths) for each in shards)
            folds = tuple(structs.replace(each, lengths=lengths) for each in folds)
        return self.listed.shards if self.listed else shards, self._folds or folds

    def _rows(self, name: str) -> Rows | None:
        warn_of_ready_batches(data := getattr(self._job, name))
        return None if isinstance(data, DataLoader) else Rows.for_model(self._job.model, data, name)
