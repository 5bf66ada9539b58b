"""A submitted job: following it, ending it, disputing it, and collecting its model."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdml.chain.refusals import ContractError
from tdml.core import JobError, TdmlError
from tdml.core.text import printable
from tdml.core.units import format_wei
from tdml.protocol.settlement import discredited, taints
from tdml.protocol.state import EndReason, JobState, JobStatus
from tdml.wallet import parse_address
from tdml_client.following.progress import ProgressBar
from tdml_client.following.trackers import ReportTo, open_trackers
from tdml_client.following.waiting import Waiter
from tdml_client.results import Evaluation, Result, Round
from tdml_client.session import Session

if TYPE_CHECKING:
    from torch import Tensor

    from tdml.services.job_vaults import JobVaults
    from tdml_client.following.downloads import Downloads
    from tdml_client.following.history import History
    from tdml_client.following.metrics import Metrics

_log = logging.getLogger("tdml")


class Run:
    def __init__(
        self,
        session: Session,
        job_id: int,
        metrics: "Metrics | None" = None,
        keep: str | None = None,
        *,
        vaults: "JobVaults | None" = None,
        originals: Sequence[Any] = (),
    ) -> None:
        """Only a job's submitter has `vaults`, and the `originals` of its model and tokenizer."""
        self.id = job_id
        self._session, self._waiter = session, Waiter(session, job_id)
        self._metrics, self._keep = metrics, keep
        self._vaults, self._originals = vaults, originals

    def __repr__(self) -> str:
        return f"Run(id={self.id}, status={self._job.status.value!r})"

    def follow(
        self, *, retries: bool = False, report_to: ReportTo = None, progress: bool = True
    ) -> Iterator[Round]:
        """Each round as it closes, from the first. With `retries`, failed attempts too.

        `report_to` logs each to "tensorboard", "mlflow", "wandb" or a `SummaryWriter`, or to a
        list of those. `progress=False` hides the bar that a terminal or a notebook gets.
        """
        stack = ExitStack()
        return self._follow(retries, progress, open_trackers(report_to, self.id, stack), stack)

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> Result:
        """Wait until the job is settled, collect the refund, and return the model.

        That is the one that the job's `keep` chooses among its good rounds. If it ended with none
        and was not cancelled, this raises `JobError`. After `timeout` seconds it raises
        `TimeoutError`.
        """
        return self._result(timeout, progress, with_model=True)

    def results(self) -> "Tensor | Evaluation":
        """For a map job, wait and return what `predict`, `transform` or `evaluate` would have."""
        from tdml_client.map_jobs import collect_results

        job = self._settled()
        if job.end_reason is not EndReason.COMPLETED:
            raise JobError(self._early_end(job))
        results = collect_results(job, self._downloads)
        for taint in taints(job):
            _log.warning(
                "Job %d: the results of round %d include those of %s, who was convicted later. "
                "Run the job again, with a higher audit_rate, if each row matters.",
                *(self.id, taint.round, taint.seat),
            )
        return results

    def cancel(self) -> None:
        """End the job now. Work already committed is paid, and the rest is refunded."""
        self._session.watch.catch_up()
        try:
            if self._job.running:
                self._waiter.send(self._session.contracts.cancel)
        except ContractError:
            self._session.watch.catch_up()
            if self._job.running or self._job.client != self._session.address:
                raise
        self._waiter.collect_refund()

    def appeal(self, round: int, seat: str | None = None) -> str:
        """Dispute a seat's `accepted` verdict, or else the round's aggregate, before the panel.

        It waits for the ruling: `upheld` (which costs the appeal bond), `overturned`, `restored`
        (the validator could not produce the evidence) or `dismissed` (no majority).
        """
        self._session.watch.catch_up()
        closed = [each for each in self._job.history if each.round == round and each.outcome]
        if not closed:
            raise TdmlError(f"Round {round} of job {self.id} has not closed.")
        disputed = (round, closed[-1].attempt, parse_address(seat) if seat else None)
        self._waiter.send(lambda job: self._session.contracts.appeal(job, *disputed))

        def ruling(job: JobState) -> str:
            found = [a.ruling for a in job.appeals if (a.round, a.attempt, a.subject) == disputed]
            return found[0].value if found and found[0] else ""

        return ruling(self._waiter.until(ruling))

    def fetch(
        self,
        folder: str | os.PathLike[str],
        *,
        evidence: bool = False,
        round: int | str | None = None,
        adapter_only: bool = False,
    ) -> Path:
        """Write a model to `model.safetensors` in `folder`, with its receipt.

        `round` is a number, "last", "best", "max:NAME" or "min:NAME", and by default the job's
        `keep`. With `evidence`, it also writes what is needed to check the rounds again without
        the validator. That includes the rows, so the folder is then as private as the data.
        `adapter_only` leaves out the frozen base of a peft model.
        """
        self._fetch(Path(folder), evidence, round, adapter_only)
        return Path(folder)

    @property
    def _job(self) -> JobState:
        return self._waiter.job

    @cached_property
    def _downloads(self) -> "Downloads":
        from tdml_client.following.downloads import Downloads  # this brings in PyTorch

        return Downloads(self._session, self._job, self._vaults)

    @cached_property
    def _history(self) -> "History":
        from tdml_client.following.history import History

        return History(self._downloads, self._metrics, self._keep)

    def _bar(self, wanted: bool) -> ProgressBar:
        return ProgressBar(self._downloads, self._session.watch.now, wanted)

    def _follow(
        self, retries: bool, progress: bool, report: Callable[[Round], None], stack: ExitStack
    ) -> Iterator[Round]:
        position = 0
        with stack, self._bar(progress) as bar:
            while True:
                job = self._waiter.until(
                    lambda job: len(job.history) > position or not job.running,  # noqa: B023
                    tick=bar.show,
                )
                for closed in self._history.closed(job)[position:]:
                    position += 1
                    if closed.advanced:
                        bar.show(self._job)
                        report(closed := self._history.with_metrics(closed))
                    if closed.advanced or retries:
                        bar.hide()  # so that the caller's own lines stay clear of it
                        yield closed
                if not job.running:
                    return

    def _result(self, timeout: float | None, progress: bool, *, with_model: bool) -> Result:
        """Without `with_model`, no weights are read until they are used."""
        from tdml.receipts.receipt import good_rounds, model_of
        from tdml_client.following.trained_model import TrainedModel

        with self._bar(progress) as bar:

            def tick(job: JobState) -> None:
                bar.show(job)
                self._history.score_ahead(job)

            job = self._settled(timeout, tick)
            bar.show(job)
            status = self._status(job)
            number = self._history.choose(job, None)  # like the model, it waits for the validator
            model = TrainedModel(self._downloads, model_of(job, number), self._originals)
            state_dict = {}
            if with_model and model.defers_frozen_weights:
                model.read_adapter()
                self._session.deferred.add(model)
            elif with_model:
                state_dict = model.state_dict()
            gaps = self._downloads.gaps(job, number)
            rounds = tuple(self._history.good(job, good_rounds(job)))
        for text in gaps:
            _log.warning("Job %d: %s", self.id, text)
        money = job.budget, dict(job.payouts), dict(job.slashed), job.refund
        return Result(
            state_dict, model.digest, status, rounds, *money, gaps.unread_rows, number, model
        )

    def _status(self, job: JobState) -> str:
        if job.end_reason not in (EndReason.COMPLETED, EndReason.CANCELLED):
            text = self._early_end(job)
            if not job.rounds_done:
                raise JobError(text)
            _log.warning("%s", text)
        if fallen := discredited(job):  # the appeal may have come after the job completed
            _log.warning(
                "Job %d: the aggregate of round %d fell on appeal. This model is from before it.",
                *(self.id, fallen.round),
            )
            return EndReason.OVERTURNED.value
        return job.end_reason.value if job.end_reason else ""

    def _fetch(
        self, folder: Path, evidence: bool, round: int | str | None, adapter_only: bool
    ) -> int:
        """Returns the round that it wrote."""
        from tdml_client.following.fetching import write_folder

        self._session.watch.catch_up()
        number = self._history.choose(job := self._job, round)
        write_folder(
            self._downloads, job, folder, number, evidence=evidence, adapter_only=adapter_only
        )
        return number

    def _settled(
        self, timeout: float | None = None, tick: Callable[[JobState], object] = id
    ) -> JobState:
        job = self._waiter.until(lambda job: job.status is JobStatus.SETTLED, timeout, tick)
        self._waiter.collect_refund()
        return job

    def _early_end(self, job: JobState) -> str:
        return (
            f"Job {self.id} ended after {job.rounds_done} of {job.terms.rounds} rounds "
            f"({job.end_reason}), and {format_wei(job.refund)} was refunded. "
            f"{printable(job.end_note)}"
        ).strip()


def extension_of(
    old: Run,
    rounds: int,
    budget: int | str | None,
    metrics: Mapping[str, Callable[..., Any]] | None,
) -> Run:
    """It has whatever the old run has: its metrics, its model's class and its frozen weights."""
    from tdml_client.following.metrics import Metrics
    from tdml_client.submission import extend

    session, scorer = old._session, old._metrics if metrics is None else Metrics(metrics)
    session.watch.catch_up()
    posted = extend(session, old._job, rounds, budget, old._vaults)
    return Run(
        session, posted.id, scorer, old._keep, vaults=posted.vaults, originals=old._originals
    )
