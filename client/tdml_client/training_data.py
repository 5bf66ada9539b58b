"""A job's training and validation data, each of them rows or a loader, as shards and folds."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice

import numpy as np
import torch
from msgspec import structs
from torch.utils.data import DataLoader

from tdml.core import Blobs, JobError
from tdml.graph.export.sample import Sample
from tdml.training.data import Batch, Shard, rows_in
from tdml.training.recipe import MAX_LISTED_STEPS
from tdml_client.batch_dealing import BatchDealer
from tdml_client.columns import keeps_doubles
from tdml_client.inspection import Inspector, TryRow
from tdml_client.job import Job
from tdml_client.loaders import Loader
from tdml_client.recipe import MAX_DEFAULT_STEPS, Listed
from tdml_client.rows import Rows
from tdml_client.sharding import MAX_HELD_OUT_ROWS, deal, fold_count_for, held_out_rows
from tdml_client.steps import TrainingStep, epoch_of
from tdml_client.survey import Survey

_SAMPLED_EVERY = 10
_LONG_READ_BATCHES = 2000
"""Before so many are read, the model is tried on the first few."""


class TrainingData:
    """Loaders are read and stored at once, as the model cannot be traced until every shape is
    known. Rows wait for `finish`.
    """

    def __init__(
        self,
        job: Job,
        shard_blobs: Sequence[Blobs],
        fold_blobs: Blobs,
        try_early: Callable[[Sample], object],
    ) -> None:
        self._job, self._shard_blobs, self._fold_blobs = job, shard_blobs, fold_blobs
        self._step = job.loss if isinstance(job.loss, TrainingStep) else None
        self._survey, self._inspectors = Survey(), list[Inspector]()
        self._shards: tuple[Shard, ...] = ()
        self._folds: tuple[Shard, ...] = ()
        self.listed: Listed | None = None
        """What a training loader gave."""
        with torch.random.fork_rng(devices=[]):  # a loader must meet the generator as a loop would
            self._validation = self._rows(job.validation, "validation")
            self._train = self._rows(job.train, "train")
        self._hold_out = job.validation is None and not job.epochs
        given = self._train or self._validation
        self._structure = given.structure if given else None
        if not any(isinstance(each, DataLoader) for each in (job.train, job.validation)):
            plain = given or Rows.for_model(job.model, job.train, "train")
            self.sample = Sample(plain.sample, plain.structure)
            return
        self.sample = self._read_loaders(try_early)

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
        if not train and not validation:
            return self._shards, self._folds
        stores = self._shard_blobs if train else (), None if self._folds else self._fold_blobs
        shards, folds = deal(train, validation, *stores, self._job.seed, try_row, self._hold_out)
        if self.sample.lengths and (rows := train or validation):
            lengths = self._survey.lengths(self._survey.note(rows.sample, rows.label))
            shards = tuple(structs.replace(each, lengths=lengths) for each in shards)
            folds = tuple(structs.replace(each, lengths=lengths) for each in folds)
        return self._shards or shards, self._folds or folds

    def _rows(self, data: object, label: str) -> Rows | None:
        if (
            data is None
            or isinstance(data, DataLoader)
            or (label == "train" and isinstance(data, str))
        ):
            return None
        return Rows.for_model(self._job.model, data, label)

    def _read_loaders(self, try_early: Callable[[Sample], object]) -> Sample:
        job, doubles = self._job, keeps_doubles(self._job.model)
        structure = self._train.structure if self._train else None
        shards = folds = None
        with contextlib.ExitStack() as stack:

            def dealer(loader: Loader, stores: Sequence[Blobs]) -> BatchDealer:
                made = BatchDealer(loader, stores, self._survey)
                return stack.enter_context(contextlib.closing(made))

            if self._train:
                self._survey.note(self._train.sample, "train")
            if isinstance(job.train, DataLoader):
                epochs = self._step.epoch if self._step else epoch_of
                train = Loader(job.train, "train", epochs, keep_doubles=doubles)
                structure = train.structure
                self._check_before_reading(train, try_early)
                if job.validation is None:
                    folds = dealer(train, [self._fold_blobs] * 2)
                shards = dealer(train, self._shard_blobs)
                steps, epoch_steps = self._deal_steps(train, shards, folds)
            if isinstance(job.validation, DataLoader):
                held = Loader(
                    job.validation, "validation", epoch_of, keep_doubles=doubles, like=structure
                )
                structure, batches = held.structure, held.length or 1024
                wanted = fold_count_for(batches * rows_in(held.first_batches[0]))
                folds = dealer(held, [self._fold_blobs] * min(wanted, batches))
                for batch in self._inspected(held, held.epoch(0), self._inspector(held), count()):
                    folds.give(batch)
            if self._validation:
                self._survey.note(self._validation.sample, "validation")
        self._shards, self._folds = (each.finish() if each else () for each in (shards, folds))
        if shards:
            self.listed = Listed(self._shards, steps, epoch_steps)
        if structure is None:
            raise JobError("The job has no data.")
        return self._survey.sample(structure)

    def _check_before_reading(self, train: Loader, try_early: Callable[[Sample], object]) -> None:
        job, shards = self._job, len(self._shard_blobs)
        parts, rows = shards * job.micro_batches, max(map(rows_in, train.first_batches))
        if train.whole and parts > 1:
            raise JobError(
                "The tensors in a batch of train do not all have its rows first, so it cannot be "
                "cut up for several pipelines or micro-batches. Put the rows first, as "
                "batch_first=True does, or use one pipeline and one micro-batch."
            )
        if rows < parts:
            raise JobError(
                f"A batch of train has {rows} rows, too few for {shards} pipeline(s) with "
                f"micro_batches={job.micro_batches}. Raise the loader's batch_size, or lower those."
            )
        if train.length is not None and job.epochs:
            _check_steps(min(job.epochs * -(-train.length // self._accumulation), self._max_steps))
        elif not job.epochs:
            _check_steps(
                job.rounds * (job.steps_per_round or min(train.length or 1, MAX_DEFAULT_STEPS))
            )
        if (train.length or _LONG_READ_BATCHES) * (job.epochs or job.rounds) > _LONG_READ_BATCHES:
            early = Survey()
            for batch in train.first_batches:
                early.note(batch, "train")
            try_early(early.sample(train.structure))

    def _deal_steps(
        self, train: Loader, shards: BatchDealer, folds: BatchDealer | None
    ) -> tuple[int, int]:
        """Returns the steps in all, and those of the first epoch. `folds` get a sample of that."""
        job, inspector, numbers = self._job, self._inspector(train), count()
        due = self._max_steps
        if not job.epochs:
            due = job.rounds * (job.steps_per_round or MAX_DEFAULT_STEPS)
        steps = first_epoch = sampled_rows = 0
        for epoch in range(job.epochs) if job.epochs else count():
            batches, before = self._inspected(train, train.epoch(epoch), inspector, numbers), steps
            while steps < due and (group := list(islice(batches, self._accumulation))):
                shards.share(group, job.micro_batches)
                wanted = (
                    not epoch and steps % _SAMPLED_EVERY == 0 and sampled_rows < MAX_HELD_OUT_ROWS
                )
                if folds and wanted:
                    folds.give(group[0])
                    sampled_rows += rows_in(group[0])
                _check_steps(steps := steps + 1)
            if steps == before:
                raise JobError(f"train gave no batch in epoch {epoch + 1}. It must be repeatable.")
            first_epoch = first_epoch or steps
            if not job.epochs and not job.steps_per_round:
                due = job.rounds * min(first_epoch, MAX_DEFAULT_STEPS)
            if steps >= due:
                break
        return steps, first_epoch

    @property
    def _accumulation(self) -> int:
        return self._step.accumulation if self._step else 1

    @property
    def _max_steps(self) -> int:
        return (self._step and self._step.max_steps) or 2**62

    def _inspector(self, loader: Loader) -> Inspector:
        self._inspectors.append(Inspector(loader.label, non_finite="try"))
        return self._inspectors[-1]

    @staticmethod
    def _inspected(
        loader: Loader, batches: Iterator[Batch], inspector: Inspector, numbers: Iterator[int]
    ) -> Iterator[Batch]:
        for batch in batches:
            inspector.look_at(np.fromiter(numbers, int, rows_in(batch)), batch)
            yield batch


def _check_steps(steps: int) -> None:
    if steps > MAX_LISTED_STEPS:
        raise JobError(
            f"The job has more than {MAX_LISTED_STEPS:,} steps, which is the limit with a "
            "DataLoader. Lower epochs, rounds or steps_per_round, and extend the job later."
        )
