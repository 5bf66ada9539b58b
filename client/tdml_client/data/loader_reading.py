"""Running a job's loaders as its loop would, and storing what they give."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Self

import numpy as np

from tdml.core import Blobs, JobError
from tdml.graph.export.sample import Sample
from tdml.graph.export.structure import Structure
from tdml.training.data import Batch, Shard, rows_in
from tdml.training.recipe import MAX_LISTED_STEPS
from tdml_client.data.batch_dealing import BatchDealer
from tdml_client.data.columns import keeps_doubles
from tdml_client.data.inspection import Inspector
from tdml_client.data.loaders import Loader
from tdml_client.data.sharding import MAX_HELD_OUT_ROWS, fold_count_for
from tdml_client.data.survey import Survey
from tdml_client.job import Job
from tdml_client.recipe import MAX_DEFAULT_STEPS, Listed
from tdml_client.steps import TrainingStep

_SAMPLED_EVERY = 10
_LONG_READ_BATCHES = 2000
"""Before so many are read, the model is tried on the first few."""
_UNSIZED_BATCHES, _MAX_UNSIZED_ROWS = 1024, 200_000


class LoaderReading:
    """Read inside its `with` block. Ask for the shards once the survey has seen all of the data."""

    def __init__(self, job: Job, survey: Survey, fold_blobs: Blobs) -> None:
        self.inspectors: list[Inspector] = []
        self._job, self._survey, self._fold_blobs = job, survey, fold_blobs
        step = job.loss if isinstance(job.loss, TrainingStep) else None
        self._accumulation = step.accumulation if step else 1
        self._max_steps = step.max_steps if step else None
        self._shards: BatchDealer | None = None
        self._folds: BatchDealer | None = None
        self._epoch_steps: list[int] = []
        self._cut_short = False
        self._open = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def read_train(
        self, stores: Sequence[Blobs], try_early: Callable[[Sample], object]
    ) -> Structure:
        """Without validation data, a sample of the first epoch becomes the folds."""
        job = self._job
        train = Loader(
            job.train,
            "train",
            keep_doubles=keeps_doubles(job.model),
            shared=len(stores) * job.micro_batches > 1,
        )
        _check_shares(train, len(stores), job.micro_batches)
        known = train.length and -(-train.length // self._accumulation)
        _check_steps(expected := self._steps_due(known or 1))
        if not known or expected * self._accumulation > _LONG_READ_BATCHES:
            early = Survey()
            for batch in train.first_batches:
                early.note(batch, train.label)
            try_early(early.sample(train.structure))
        self._shards = self._dealer(train, stores)
        if job.validation is None:
            self._folds = self._dealer(train, [self._fold_blobs] * 2)
        self._deal_steps(train, self._shards)
        return train.structure

    def read_validation(self, like: Structure | None) -> Structure:
        doubles = keeps_doubles(self._job.model)
        held = Loader(self._job.validation, "validation", keep_doubles=doubles, like=like)
        batches = held.length or _UNSIZED_BATCHES
        folds = min(fold_count_for(batches * rows_in(held.first_batches[0])), batches)
        self._folds = self._dealer(held, [self._fold_blobs] * folds)
        rows = 0
        for batch in self._inspecting(held)(0):
            self._folds.give(batch)
            if held.length is None and (rows := rows + rows_in(batch)) > _MAX_UNSIZED_ROWS:
                raise JobError(
                    f"validation has no length, and has given over {_MAX_UNSIZED_ROWS:,} rows. "
                    "Give a stream that ends sooner, or one that has __len__."
                )
        return held.structure

    def listed(self) -> Listed | None:
        return (
            Listed(self._shards.finish(self._cut_short), tuple(self._epoch_steps))
            if self._shards
            else None
        )

    def folds(self) -> tuple[Shard, ...]:
        return self._folds.finish() if self._folds else ()

    def _deal_steps(self, train: Loader, shards: BatchDealer) -> None:
        job, read, steps, sampled_rows = self._job, self._inspecting(train), 0, 0
        due = self._steps_due(MAX_LISTED_STEPS + 1)
        for epoch in range(job.epochs) if job.epochs else count():
            batches, first = read(epoch), steps
            while steps < due and (group := list(islice(batches, self._accumulation))):
                shards.share(group, job.micro_batches)
                drawn = not epoch and steps % _SAMPLED_EVERY == 0
                if self._folds and drawn and sampled_rows < MAX_HELD_OUT_ROWS:
                    self._folds.give(group[0])
                    sampled_rows += rows_in(group[0])
                _check_steps(steps := steps + 1)
            if steps == first:
                raise JobError(f"train gave no batch in epoch {epoch + 1}. It must be repeatable.")
            self._epoch_steps.append(steps - first)
            due = due if job.epochs else self._steps_due(self._epoch_steps[0])
            if steps >= due:
                self._cut_short = next(batches, None) is not None
                return

    def _steps_due(self, epoch_steps: int) -> int:
        job = self._job
        if not job.epochs:
            return job.rounds * (job.steps_per_round or min(epoch_steps, MAX_DEFAULT_STEPS))
        return min(job.epochs * epoch_steps, self._max_steps or job.epochs * epoch_steps)

    def _dealer(self, loader: Loader, stores: Sequence[Blobs]) -> BatchDealer:
        return self._open.enter_context(
            contextlib.closing(BatchDealer(loader, stores, self._survey))
        )

    def _inspecting(self, loader: Loader) -> Callable[[int], Iterator[Batch]]:
        """Gives each epoch's batches. An error counts rows in the order that they came."""
        self.inspectors.append(inspector := Inspector(loader.label, non_finite="try"))
        numbers = count()

        def read(epoch: int) -> Iterator[Batch]:
            for batch in loader.epoch(epoch):
                inspector.look_at(np.fromiter(numbers, int, rows_in(batch)), batch)
                yield batch

        return read


def _check_shares(train: Loader, shards: int, micro_batches: int) -> None:
    if train.whole and shards * micro_batches > 1:
        raise JobError(
            "The tensors in a batch of train do not all have its rows first, so it cannot be "
            "cut up for several pipelines or micro-batches. Put the rows first, as "
            "batch_first=True does, or use one pipeline and one micro-batch."
        )
    if (rows := max(map(rows_in, train.first_batches))) < shards * micro_batches:
        raise JobError(
            f"A batch of train has {rows} rows, too few for {shards} pipeline(s) with "
            f"micro_batches={micro_batches}. Raise the loader's batch_size, or lower those."
        )


def _check_steps(steps: int) -> None:
    if steps > MAX_LISTED_STEPS:
        raise JobError(
            f"The job has more than {MAX_LISTED_STEPS:,} steps, which is the limit with a "
            "DataLoader. Lower epochs, rounds or steps_per_round, and extend the job later."
        )
