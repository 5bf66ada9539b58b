"""Waiting on a job on the chain, and sending what its client owes it meanwhile."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial

from tdml.chain.connection import TransactionReceipt, UnreachableError
from tdml.chain.errors import MissingLogsError
from tdml.chain.refusals import ContractError
from tdml.chain.sending.confirming import await_confirmations, send_confirmed
from tdml.core import TdmlError
from tdml.core.text import printable
from tdml.protocol.state import AppealState, JobState, JobStatus
from tdml_client.session import Session

_OUTAGE_SECONDS = 300
_TICK_SECONDS = 0.5
_LONG_WAIT_SECONDS = 600

_log = logging.getLogger("tdml")


class Waiter:
    def __init__(self, session: Session, job_id: int) -> None:
        self._session, self._id = session, job_id
        self._told: set[object] = set()
        self._seen = session.watch.ledger.jobs.get(job_id)

    @property
    def job(self) -> JobState:
        """While a reorg has taken it from its number, as it last was."""
        job = self._session.watch.ledger.jobs.get(self._id)
        if self._seen is None or self._seen.is_same_job(job):
            self._seen = job
        if self._seen is None:
            raise self._gone()
        return self._seen

    def until(
        self,
        reached: Callable[[JobState], object],
        timeout: float | None = None,
        tick: Callable[[JobState], object] = id,
    ) -> JobState:
        """Wait, say why the job waits, and move it on if its validator lets a deadline pass.

        `tick` is called about twice a second meanwhile.
        """
        watch = self._session.watch
        give_up = time.monotonic() + (math.inf if timeout is None else timeout)
        while not watch.wait(
            lambda: reached(self.job), min(_TICK_SECONDS, give_up - time.monotonic())
        ):
            self._recover_if_displaced()
            self._tell()
            if time.monotonic() >= give_up:
                raise TimeoutError(f"Job {self._id} is still {self.job.status} after {timeout} s.")
            if watch.outage_seconds > _OUTAGE_SECONDS:
                if hole := watch.hole:
                    raise MissingLogsError(f"{hole} Then attach to job {self._id} again.")
                raise TdmlError(
                    f"The chain has been out of reach for {_OUTAGE_SECONDS} s. "
                    f"Attach to job {self._id} again when it is back."
                )
            if not watch.outage_seconds:
                with contextlib.suppress(ContractError, UnreachableError):  # the next tick tells
                    self._move_on(self.job, watch.now() - 2)
            tick(self.job)
        self._tell()
        return self.job

    def settled(
        self, timeout: float | None = None, tick: Callable[[JobState], object] = id
    ) -> JobState:
        """Wait until the job is settled, and collect the refund."""
        job = self.until(lambda job: job.status is JobStatus.SETTLED, timeout, tick)
        self.collect_refund()
        return job

    def _move_on(self, job: JobState, past: float) -> None:
        contracts = self._session.contracts
        own = self._session.address

        def overdue(appeal: AppealState) -> bool:
            undrawn = job.contracts_version > 1 and appeal.ballot_deadline is None
            return past > appeal.deadline or (undrawn and appeal.appellant == own)

        if late := [appeal.id for appeal in job.open_appeals if overdue(appeal)]:
            self.send(lambda number: contracts.resolve(number, late[0]))
        elif past > job.wind_up_deadline and job.running:
            # After an outage the validator grants one grace, and must then have time to act.
            if self._session.watch.passed(
                job.wind_up_deadline, 2 * self._session.watch.grace_seconds
            ):
                self.send(contracts.wind_up)
        elif past > job.deadline and job.status is JobStatus.ENDED and not job.open_appeals:
            self.send(contracts.settle)

    def _tell(self) -> None:
        job = self.job
        news: list[tuple[object, str]] = [
            (each, f"waits: {each.text}") for each in job.announcements
        ]
        news += [(each, f"dismissed {each.address}: {each.reason}") for each in job.dismissals]
        left_seconds = job.deadline - self._session.watch.now()
        if job.status is JobStatus.ENDED and left_seconds > _LONG_WAIT_SECONDS:
            news.append((job.ended, _settles_in(left_seconds)))
        for item, text in news:
            if item not in self._told:
                self._told.add(item)
                _log.warning("Job %d %s", self._id, printable(text))

    def collect_refund(self) -> None:
        session = self._session
        own = self.job.client == session.address
        if own and session.contracts.funds(session.address).balance:
            with contextlib.suppress(ContractError):  # another run of this account has just done it
                self.send(lambda _: session.contracts.withdraw())

    def send(self, call: Callable[[int], TransactionReceipt]) -> None:
        self._recover_if_displaced()
        session = self._session
        send_confirmed(session.watch, session.contracts.sender, partial(call, self._id))

    def _recover_if_displaced(self) -> None:
        """After a reorg that was deeper than the confirmations, and dropped the job's posting."""
        watch, contracts, job = self._session.watch, self._session.contracts, self.job

        def is_there() -> bool:
            return job.is_same_job(watch.ledger.jobs.get(self._id))

        if is_there():
            return
        receipt = contracts.sender.resend(job.posted.transaction) if contracts.sender else None
        receipt = receipt and await_confirmations(watch, contracts.sender, receipt)
        if receipt and (number := contracts.job_posted_in(receipt)) != self._id:
            raise TdmlError(
                f"The chain has reorganised, and job {self._id} is now job {number}. It goes on, "
                f"and `client.attach({number})` or `tdml status {number} --follow` follows it."
            )
        if not watch.wait(is_there, 2 * watch.transaction_seconds):
            raise self._gone()

    def _gone(self) -> TdmlError:
        return TdmlError(
            f"The chain has reorganised, and job {self._id} is not on it for now. Attach to it "
            "again once its transaction is mined: `tdml status` lists it, perhaps by a new number."
        )


def _settles_in(seconds: float) -> str:
    return (
        f"has ended, and settles in {seconds / 3600:,.1f} hours, when its appeal window closes. "
        "`wait()` returns then. `fetch()` writes the model now."
    )
