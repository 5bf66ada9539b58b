"""A submitted job: following it, ending it, disputing it, and collecting its model."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdml.chain.refusals import ContractError
from tdml.core import Digest, FormatError, JobError, MissingBlobError, TdmlError
from tdml.core.text import printable
from tdml.protocol.metadata import notice_of, service_of
from tdml.protocol.settlement import demand_of, discredited, good_model, taints, unsupported
from tdml.protocol.state import EndReason, JobState
from tdml.protocol.terms import Ruling
from tdml.rpc.errors import PeerUnreachableError, RefusedError
from tdml.wallet import parse_address
from tdml_client.following.handover import Handover
from tdml_client.following.progress import ProgressBar
from tdml_client.following.trackers import ReportTo, open_trackers
from tdml_client.following.waiting import Waiter
from tdml_client.results import Evaluation, Result, Round, describe_rollback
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

        After a rollback it logs a warning, and gives the undone rounds' numbers again, as `redone`.
        With `retries` it also gives the attempt with the `rollback`, and rounds that are `undone`.

        `report_to` logs each to "tensorboard", "mlflow", "wandb" or a `SummaryWriter`, or to a
        list of those. `progress=False` hides the bar that a terminal or a notebook gets.
        """
        self._refuse_service("rounds to follow")
        stack = ExitStack()
        return self._follow(retries, progress, open_trackers(report_to, self.id, stack), stack)

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> Result:
        """Wait until the job is settled, collect the refund, and return the model.

        That is the one that the job's `keep` chooses among its good rounds. If it ended with none
        and was not cancelled, this raises `JobError`. After `timeout` seconds it raises
        `TimeoutError`.

        It downloads the model while appeals are still open. If the validator will not hand it
        over, it demands it before the panel, which costs the appeal bond.
        """
        return self._result(timeout, progress, with_model=True)

    def results(self) -> "Tensor | Evaluation":
        """For a map job, wait and return what `predict`, `transform` or `evaluate` would have."""
        from tdml_client.map_jobs import collect_results

        self._refuse_service("no results to collect")

        def download(job: JobState, _: Digest) -> None:
            for _round in self._downloads.rounds(job):
                pass

        with Handover(self._session, self._waiter, self._downloads, good_model, download):
            job = self._waiter.settled()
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
        """End the job. Work already committed is paid, and the rest is refunded.

        It returns at once. On version 2 of the contracts a round that is open is finished first.
        """
        self._session.watch.refresh()
        try:
            if self._job.running and not (self._job.stopping and self._is_own):
                self._waiter.send(self._session.contracts.cancel)
        except ContractError:
            self._session.watch.catch_up()
            if self._job.running or not self._is_own:
                raise
        self._waiter.collect_refund()

    def appeal(self, round: int, seat: str | None = None, *, attempt: int | None = None) -> str:
        """Dispute a seat's paid verdict, or else the round's aggregate, before the panel.

        It waits for the ruling: `upheld` (which costs the appeal bond), `overturned`, `restored`
        (the validator did not show the evidence) or `dismissed` (the panel cannot tell).
        `attempt` is by default the round's latest or, with `seat`, the latest that paid it.
        """
        self._session.watch.refresh()
        subject = parse_address(seat) if seat else None
        if subject:
            self._refuse_service("no work that a panel could replay for its owner")
        closed = {
            each.attempt: each.outcome.verdicts.get(subject or "")
            for each in self._job.past_work
            if each.round == round and each.outcome and attempt in (None, each.attempt)
            if not each.late or each.seat(subject or "")
        }
        if not closed:
            which = f", attempt {attempt}," * (attempt is not None)
            raise TdmlError(f"Round {round}{which} of job {self.id} has not closed.")
        paid = [number for number, verdict in closed.items() if verdict and verdict.paid]
        disputed = (round, max(paid or closed), subject)
        self._waiter.send(lambda job: self._session.contracts.appeal(job, *disputed))

        def ruling(job: JobState) -> str:
            own = (each for each in job.appeals if each.appellant == self._session.address)
            found = [a.ruling for a in own if (a.round, a.attempt, a.subject) == disputed]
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

    @property
    def _is_own(self) -> bool:
        return self._job.client == self._session.address

    @property
    def _is_service(self) -> bool:
        return service_of(self._job) is not None

    @cached_property
    def _downloads(self) -> "Downloads":
        from tdml_client.following.downloads import Downloads  # this brings in PyTorch

        return Downloads(self._session, self._job, self._vaults)

    @cached_property
    def _history(self) -> "History":
        from tdml_client.following.history import History

        return History(self._downloads, self._metrics, self._keep)

    @cached_property
    def _final_handover(self) -> Handover:
        return self._handover(None, adapter_only=not self._originals)

    def _refuse_service(self, lacks: str) -> None:
        if self._is_service:
            raise TdmlError(
                f"Job {self.id} is a service, so it has {lacks}. `tdml status {self.id}` shows "
                "its windows, verdicts and payouts."
            )

    def _bar(self, wanted: bool) -> ProgressBar:
        return ProgressBar(self._downloads, self._session.watch.now, wanted)

    def _follow(
        self, retries: bool, progress: bool, report: Callable[[Round], None], stack: ExitStack
    ) -> Iterator[Round]:
        position = seen = 0
        with stack, self._bar(progress) as bar:
            while True:
                job = self._waiter.until(
                    lambda job: len(job.history) > seen or not job.running,  # noqa: B023
                    tick=bar.show,
                )
                seen = len(job.history)
                for closed in self._history.closed(job)[position:]:
                    position += 1
                    stands = closed.advanced and not closed.undone
                    if stands:
                        bar.show(self._job)
                        report(closed := self._history.with_metrics(closed))
                    elif closed.rollback:
                        _log.warning("Job %d: %s", self.id, describe_rollback(closed))
                        report(closed)
                    if stands or retries:
                        bar.hide()  # so that the caller's own lines stay clear of it
                        yield closed
                if not job.running:
                    return

    def _result(self, timeout: float | None, progress: bool, *, with_model: bool) -> Result:
        """Without `with_model`, no weights are read until they are used."""
        from tdml.receipts.receipt import good_rounds, model_of
        from tdml_client.following.trained_model import TrainedModel

        self._refuse_service("no model to wait for")
        with self._bar(progress) as bar:

            def tick(job: JobState) -> None:
                bar.show(job)
                self._history.score_ahead(job)

            with self._final_handover:
                job = self._waiter.settled(timeout, tick)
            bar.show(job)
            status = self._status(job)
            number = self._choose(job, None)  # like the model, it waits for the validator
            model = TrainedModel(self._downloads, model_of(job, number), self._originals)
            state_dict = {}
            if with_model and model.defers_frozen_weights:
                model.read_adapter()
                self._session.deferred.add(model)
            elif with_model:
                state_dict = model.state_dict()
            gaps = self._downloads.gaps(job, number)
            rounds = tuple(self._history.good(job, good_rounds(job)))
            privacy = self._history.privacy(job)
        for text in gaps:
            _log.warning("Job %d: %s", self.id, text)
        money = job.budget, dict(job.payouts), dict(job.slashed), job.refund
        details = gaps.unread_rows, number, dict(job.compensation)
        epsilon, delta = (privacy.epsilon, privacy.delta) if privacy else (None, None)
        outcome = state_dict, model.digest, status, rounds
        return Result(*outcome, *money, *details, model, epsilon=epsilon, delta=delta)

    def _handover(
        self, round: int | str | None, *, adapter_only: bool, max_wait_seconds: float = math.inf
    ) -> Handover:
        from tdml.receipts.receipt import model_of

        downloads, history = self._downloads, self._history

        def choose(job: JobState) -> Digest:
            return model_of(job, history.choose(job, round, quietly=True))

        def download(_: JobState, model: Digest) -> None:
            keys = downloads.attachment.adapter_keys if adapter_only else None
            downloads.keep_model(model, keys or None)

        return Handover(self._session, self._waiter, downloads, choose, download, max_wait_seconds)

    def _choose(self, job: JobState, round: int | str | None) -> int:
        """After a demand, `keep` gives way to the last round if nobody has the one it chooses."""
        from tdml.receipts.receipt import good_rounds, model_of

        if (demand := demand_of(job)) is None:
            return self._history.choose(job, round)
        choices = [round] if round is not None else [None, good_rounds(job) or None]
        for choice in choices:
            try:
                number = self._history.choose(job, choice)
                self._downloads.keep_model(model_of(job, number), ())
            except (PeerUnreachableError, RefusedError, MissingBlobError, FormatError) as error:
                failure = error
                continue
            if choice != round:
                _log.warning("Job %d: only the last round's model can be had.", self.id)
            return number
        repaid = " Its bond pays for the job in your stead." * (demand.ruling is Ruling.RESTORED)
        raise TdmlError(
            f"The validator of job {self.id} does not hand over the model, and the demand for it "
            f"ended as {demand.ruling}.{repaid} {failure}"
        )

    def _status(self, job: JobState) -> str:
        reason = job.end_reason
        if reason is EndReason.EXPIRED and job.stopping is EndReason.CANCELLED:
            reason = EndReason.CANCELLED  # and the validator never closed the last round
        if reason not in (EndReason.COMPLETED, EndReason.CANCELLED):
            text = self._early_end(job)
            if not job.rounds_done:
                raise JobError(text)
            _log.warning("%s", text)
        for attempt in unsupported(job):
            _log.warning(
                "Job %d: the validator showed a panel no evidence for round %d. The model holds "
                "that round, and nobody else has checked it.",
                *(self.id, attempt.round),
            )
        if fallen := discredited(job):  # the appeal may have come after the job completed
            _log.warning(
                "Job %d: the aggregate of round %d fell on appeal. This model is from before it.",
                *(self.id, fallen.round),
            )
            return EndReason.OVERTURNED.value
        return reason.value if reason else ""

    def _fetch(
        self, folder: Path, evidence: bool, round: int | str | None, adapter_only: bool
    ) -> int:
        """Returns the round that it wrote."""
        from tdml_client.following.downloads import RETRY_SECONDS
        from tdml_client.following.fetching import write_folder

        self._refuse_service("no model or receipt to fetch and verify")
        self._session.watch.refresh()
        if not self._job.running:
            handover = self._handover(
                round, adapter_only=adapter_only, max_wait_seconds=RETRY_SECONDS
            )
            with handover:
                self._waiter.until(handover.is_over)
        number = self._choose(job := self._job, round)
        write_folder(
            self._downloads, job, folder, number, evidence=evidence, adapter_only=adapter_only
        )
        return number

    def _early_end(self, job: JobState) -> str:
        from tdml.scheduling.hiring import why_unstaffed
        from tdml.scheduling.timing import why_out_of_time

        causes = []
        if job.end_reason is not EndReason.CANCELLED:
            causes = [why_out_of_time(job), why_unstaffed(job, self._session.watch.ledger.nodes)]
        return (
            f"Job {self.id} ended after {job.rounds_done} of {job.terms.rounds} rounds "
            f"({job.end_reason}), and {job.currency.format(job.refund)} was refunded. "
            + " ".join(filter(None, [printable(job.end_note), *causes]))
        ).strip()


def name_of(run: Run) -> str:
    return notice.name if (notice := notice_of(run._job)) else ""


def model_to_serve(run: Run) -> tuple["Downloads", Digest]:
    """The model that `fetch` would write, and where to read it."""
    from tdml.receipts.receipt import good_rounds, model_of

    job = run._job
    if run._is_service:
        raise JobError(f"Job {job.id} is a service. Name a job that trained a model.")
    if not run._is_own:
        raise JobError(f"Job {job.id} belongs to {job.client}, who alone can read its model.")
    if not good_rounds(job):
        raise JobError(f"Job {job.id} has completed no round, so it has no model to serve.")
    return run._downloads, model_of(job, run._choose(job, None))


def extension_of(
    old: Run,
    rounds: int,
    budget: int | str | None,
    metrics: Mapping[str, Callable[..., Any]] | None,
    choose_session: Callable[[Session, JobState], Session],
) -> Run:
    """It has whatever the old run has: its metrics, its model's class and its frozen weights."""
    from tdml_client.following.metrics import Metrics
    from tdml_client.submission import extend

    old._refuse_service("no training to extend")
    session = choose_session(old._session, old._job)
    scorer = old._metrics if metrics is None else Metrics(metrics)
    old._session.watch.refresh()
    posted = extend(session, old._job, rounds, budget, old._vaults, old._session)
    return Run(
        session, posted.id, scorer, old._keep, vaults=posted.vaults, originals=old._originals
    )
