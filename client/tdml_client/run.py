"""A submitted job: following it, ending it, disputing it, and collecting its model."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tdml.chain.connection import TransactionReceipt, UnreachableError
from tdml.chain.refusals import ContractError
from tdml.chain.watch import GRACE_SECONDS
from tdml.core import JobError, TdmlError
from tdml.core.text import printable
from tdml.core.units import format_wei
from tdml.protocol.settlement import discredited, good_model, taints
from tdml.protocol.state import EndReason, JobState, JobStatus
from tdml.wallet import parse_address
from tdml_client.results import Evaluation, Result, Round, describe_round
from tdml_client.session import Session

if TYPE_CHECKING:
    from torch import Tensor

    from tdml_client.downloads import Downloads

_OUTAGE_SECONDS = 300
_TICK_SECONDS = 0.5

_log = logging.getLogger("tdml")


class Run:
    def __init__(self, session: Session, job_id: int) -> None:
        self.id = job_id
        self._session = session
        self._rounds: list[Round] = []
        self._told: set[object] = set()

    def __repr__(self) -> str:
        return f"Run(id={self.id}, status={self._job.status.value!r})"

    def follow(self, *, retries: bool = False) -> Iterator[Round]:
        """Each round as it closes, from the first. With `retries`, failed attempts too."""
        position = 0
        while True:
            self._until(lambda job: len(job.history) > position or not job.running)  # noqa: B023
            running = self._job.running
            for each in self._closed()[position:]:
                position += 1
                if each.advanced or retries:
                    yield each
            if not running:
                return

    def wait(self, timeout: float | None = None) -> Result:
        """Wait until the job is settled, collect the refund, and return the model.

        A job that ended early gives its last good model. If it never had one and was not
        cancelled, this raises `JobError`. After `timeout` seconds it raises `TimeoutError`.
        """
        job = self._settled(timeout)
        status = job.end_reason.value if job.end_reason else ""
        if job.end_reason not in (EndReason.COMPLETED, EndReason.CANCELLED):
            text = self._early_end(job)
            if not job.rounds_done:
                raise JobError(text)
            _log.warning("%s", text)
        model, last_round = good_model(job), job.rounds_done
        if fallen := discredited(job):  # the appeal may have come after the job completed
            status, last_round = EndReason.OVERTURNED.value, fallen.round - 1
            _log.warning(
                "Job %d: the aggregate of round %d fell on appeal. This is the model before it.",
                *(self.id, fallen.round),
            )
        state_dict = self._downloads.state_dict(model)  # this waits for the validator
        rounds = tuple(r for r in self._closed() if r.advanced and r.number <= last_round)
        money = job.budget, dict(job.payouts), dict(job.slashed), job.refund
        gaps = self._downloads.gaps(job, last_round)
        for text in gaps:
            _log.warning("Job %d: %s", self.id, text)
        return Result(state_dict, model, status, rounds, *money, gaps.unread_rows)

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
                self._send(self._session.contracts.cancel)
        except ContractError:
            self._session.watch.catch_up()
            if self._job.running or self._job.client != self._session.address:
                raise
        self._collect_refund()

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
        self._send(lambda job: self._session.contracts.appeal(job, *disputed))

        def ruling(job: JobState) -> str:
            found = [a.ruling for a in job.appeals if (a.round, a.attempt, a.subject) == disputed]
            return found[0].value if found and found[0] else ""

        return ruling(self._until(ruling))

    def fetch(self, folder: str | os.PathLike[str], *, evidence: bool = False) -> Path:
        """Write the latest model to `model.safetensors` in `folder`, with its receipt.

        With `evidence`, also what is needed to check every round again without the validator.
        That includes the rows, so the folder is then as private as the data.
        """
        self._session.watch.catch_up()
        self._downloads.write(self._job, Path(folder), evidence=evidence)
        return Path(folder)

    @property
    def _job(self) -> JobState:
        if (job := self._session.watch.ledger.jobs.get(self.id)) is None:
            raise TdmlError(
                f"The chain has reorganised, and job {self.id} is not on it for now. "
                "Attach to it again once its transaction is mined."
            )
        return job

    @cached_property
    def _downloads(self) -> "Downloads":
        from tdml_client.downloads import Downloads  # this brings in PyTorch

        return Downloads(self._session, self._job)

    def _settled(self, timeout: float | None = None) -> JobState:
        job = self._until(lambda job: job.status is JobStatus.SETTLED, timeout)
        self._collect_refund()
        return job

    def _early_end(self, job: JobState) -> str:
        return (
            f"Job {self.id} ended after {job.rounds_done} of {job.terms.rounds} rounds "
            f"({job.end_reason}), and {format_wei(job.refund)} was refunded. "
            f"{printable(job.end_note)}"
        ).strip()

    def _closed(self) -> list[Round]:
        at_hand = self._job.client == self._session.address
        for attempt in self._job.history[len(self._rounds) :]:
            if attempt.outcome:
                digest = attempt.outcome.report
                report = self._downloads.report_if_at_hand(digest) if at_hand else None
                at_hand = report is not None  # or a validator that is down costs a wait a round
                self._rounds.append(
                    describe_round(attempt, report, self._rounds[-1] if self._rounds else None)
                )
        return self._rounds

    def _until(
        self, reached: Callable[[JobState], object], timeout: float | None = None
    ) -> JobState:
        """Wait, say why the job waits, and move it on if its validator lets a deadline pass."""
        watch = self._session.watch
        give_up = time.monotonic() + (math.inf if timeout is None else timeout)
        while not watch.wait(
            lambda: reached(self._job), min(_TICK_SECONDS, give_up - time.monotonic())
        ):
            self._tell()
            if time.monotonic() >= give_up:
                raise TimeoutError(f"Job {self.id} is still {self._job.status} after {timeout} s.")
            if watch.outage_seconds > _OUTAGE_SECONDS:
                raise TdmlError(
                    f"The chain has been out of reach for {_OUTAGE_SECONDS} s. "
                    f"Attach to job {self.id} again when it is back."
                )
            if not watch.outage_seconds:
                with contextlib.suppress(ContractError, UnreachableError):  # the next tick tells
                    self._move_on(self._job, watch.now() - 2)
        self._tell()
        return self._job

    def _move_on(self, job: JobState, past: float) -> None:
        contracts = self._session.contracts
        if late := [appeal.id for appeal in job.open_appeals if past > appeal.deadline]:
            self._send(lambda number: contracts.resolve(number, late[0]))
        elif past > job.deadline and job.running:
            # After an outage the validator grants one grace, and must then have time to act.
            if self._session.watch.passed(job.deadline, 2 * GRACE_SECONDS):
                self._send(contracts.wind_up)
        elif past > job.deadline and job.status is JobStatus.ENDED and not job.open_appeals:
            self._send(contracts.settle)

    def _tell(self) -> None:
        job = self._job
        news = [(each, f"waits: {each.text}") for each in job.announcements]
        news += [(each, f"dismissed {each.address}: {each.reason}") for each in job.dismissals]  # type: ignore[misc]
        for item, text in news:
            if item not in self._told:
                self._told.add(item)
                _log.warning("Job %d %s", self.id, printable(text))

    def _collect_refund(self) -> None:
        session = self._session
        if self._job.client == session.address and session.watch.ledger.balances.get(
            session.address
        ):
            with contextlib.suppress(ContractError):  # another run of this account has just done it
                self._send(lambda _: session.contracts.withdraw())

    def _send(self, call: Callable[[int], TransactionReceipt]) -> None:
        self._session.watch.catch_up(call(self.id).block)
