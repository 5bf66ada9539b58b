"""Getting a job's model while the client still has a remedy, and demanding it if that fails."""

import logging
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from tdml.chain.refusals import ContractError
from tdml.chain.watch import GRACE_SECONDS, StoppedError
from tdml.core import Digest, FormatError, MissingBlobError, TdmlError
from tdml.protocol.settlement import demand_of, good_model
from tdml.protocol.state import JobState, JobStatus
from tdml.rpc.errors import PeerUnreachableError, RefusedError
from tdml_client.following.waiting import Waiter
from tdml_client.session import Session

if TYPE_CHECKING:
    from tdml_client.following.downloads import Downloads

_TICK_SECONDS = 0.25
_RETRY_SECONDS = 1.0
_WAITING_SHARE = 2 / 3
"""Of what is left of the appeal window. The rest is kept in hand for the demand."""

_log = logging.getLogger("tdml")


def may_demand(job: JobState, session: Session) -> bool:
    """Whether the job's model can be demanded, now or once the job has ended."""
    if job.contracts_version == 1 or not job.terms.has_panel or job.client != session.address:
        return False
    in_time = job.status is JobStatus.ENDED and session.watch.now() < job.deadline
    return job.running or (in_time and job.rounds_done > 0)


class Handover:
    """Works on threads of its own, since a validator can stall any thread that reads from it.

    `choose` gives the model that is wanted, and `download` puts it on this disk. A demand costs
    the appeal bond, so none is made while a download is getting on.
    """

    def __init__(
        self,
        session: Session,
        waiter: Waiter,
        downloads: "Downloads",
        choose: Callable[[JobState], Digest],
        download: Callable[[JobState, Digest], object],
        max_wait_seconds: float = math.inf,
    ) -> None:
        self._session, self._watch, self._waiter = session, session.watch, waiter
        self._meter, self._max_wait_seconds = downloads.meter, max_wait_seconds
        self._choose, self._download = choose, download
        self._wanted: Digest | None = None
        self._refused_since = math.inf
        self._left, self._idle = threading.Event(), threading.Event()
        self._supervisor: threading.Thread | None = None
        self._worker: threading.Thread | None = None

    def __enter__(self) -> Self:
        self._left.clear()
        if not may_demand(self._waiter.job, self._session):
            self._idle.set()
        elif not (self._supervisor and self._supervisor.is_alive()):
            self._supervisor = threading.Thread(target=self._supervise, daemon=True)
            self._supervisor.start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        """It goes on after a timeout, or a caller that polls would never get to a demand."""
        if error is not TimeoutError:
            self._left.set()
        # Or the caller would download again what is on its way.
        if self._worker and not error and not demand_of(self._waiter.job):
            while self._worker.is_alive():  # on Windows, Ctrl-C cannot end a wait
                self._worker.join(_TICK_SECONDS)

    def is_over(self, job: JobState) -> bool:
        """Whether the model is here, a panel has ruled on it, or nothing more can be done."""
        demand = demand_of(job)
        return demand.ruling is not None if demand else self._idle.is_set()

    def _supervise(self) -> None:
        secured = None
        try:
            while not self._left.is_set():
                job = self._waiter.job
                if job.settled or not (demand_of(job) or may_demand(job, self._session)):
                    return
                # An appeal can take the job back to an earlier model.
                if not job.running and secured != good_model(job) and not demand_of(job):
                    secured = good_model(job)
                    self._secure(job)
                    self._idle.set()
                    self._watch.notify()
                if demand_of(job) and self._meter.starved(GRACE_SECONDS):
                    self._meter.cut()
                    self._meter.reset()
                self._watch.wait(self._left.is_set, _TICK_SECONDS)
        except StoppedError:
            pass
        except TdmlError as error:
            _log.warning("Cannot demand the job's model. %s", error)
        finally:
            self._idle.set()

    def _secure(self, job: JobState) -> None:
        now = self._watch.now
        wait_seconds = min(self._max_wait_seconds, _WAITING_SHARE * (job.deadline - now()))
        last_call, self._refused_since = now() + wait_seconds, math.inf
        silence_seconds = max(GRACE_SECONDS, wait_seconds / 2)
        self._meter.reset()
        self._worker = worker = threading.Thread(target=self._work, args=[job], daemon=True)
        worker.start()
        while worker.is_alive() and now() < job.deadline and not self._left.is_set():
            refused = now() >= min(self._refused_since + GRACE_SECONDS, last_call)
            starved = now() >= last_call and self._meter.starved(silence_seconds)
            if starved or (refused and self._refused_since < math.inf):
                self._demand(job)
                return
            worker.join(_TICK_SECONDS)

    def _work(self, job: JobState) -> None:
        while not demand_of(self._waiter.job):
            try:
                self._wanted = self._choose(job)
                self._download(job, self._wanted)
                return
            except (RefusedError, MissingBlobError, FormatError):
                self._refused_since = min(self._refused_since, self._watch.now())
            except PeerUnreachableError:
                pass
            except TdmlError:  # no fault of the validator's, and the caller will meet it too
                return
            with self._meter.waiting():
                if self._left.wait(_RETRY_SECONDS) or self._watch.now() >= job.deadline:
                    return

    def _demand(self, job: JobState) -> None:
        _log.warning(
            "Job %d: the validator does not hand over the model. Demanding it before the panel, "
            "for the appeal bond of %s.",
            *(job.id, job.currency.format(job.terms.appeal_bond)),
        )
        wanted = bytes.fromhex(self._wanted or "")
        try:
            self._waiter.send(lambda number: self._session.contracts.demand_model(number, wanted))
        except ContractError:
            self._watch.catch_up()
            if not demand_of(self._waiter.job):  # or another run of this account was first
                raise
