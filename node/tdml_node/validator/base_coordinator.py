"""What a validator does for any job that it runs, whether the job trains or serves."""

import contextlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial

from tdml.protocol.metadata import is_portable
from tdml.protocol.state import JobState, JobStatus
from tdml.wallet import Address
from tdml_node.runtime.node import Duty
from tdml_node.validator.acceptance import consider, why_unable
from tdml_node.validator.deadlines import DeadlineKeeper, margin_seconds
from tdml_node.validator.ending import JobEnding
from tdml_node.validator.job_store import JobNotHeldError, StoredJob
from tdml_node.validator.local_faults import (
    CancelledError,
    LostBlobError,
    RetryingExecutor,
    retry_local_faults,
)
from tdml_node.validator.repair import JobRepair, RepairingExecutor
from tdml_node.validator.reproduce_failure import reproduce_failure
from tdml_node.validator.service import ValidatorService

TICK_SECONDS = 0.5
_MAX_FALSE_ALARMS = 2
"""Each costs the validator a run of a whole pipeline."""


class Coordinator(ABC):
    """It accepts the job, keeps its deadlines, looks into failures, and gives it up if it must."""

    def __init__(self, service: ValidatorService, job: int) -> None:
        self.service, self.node, self.id = service, service.node, job
        self.reports = service.reports(job)
        self._ending = JobEnding(self.node, job, service.standby_link(job))
        self._investigated: dict[int, object] = {}
        self._false_alarms = Counter[Address]()
        self._contracts, self._watch = self.node.contracts, self.node.watch

    @property
    def job(self) -> JobState:
        return self.node.job(self.id)

    @property
    def _held(self) -> StoredJob:
        return self.service.job_store.job(self.job)

    @cached_property
    def executor(self) -> RetryingExecutor:
        own = self.service.executor.for_job(
            portable=is_portable(self.job), wanted=lambda: self.job.running
        )
        return RetryingExecutor(self.node, RepairingExecutor(self._repair, own), self.id)

    def duties(self, job: JobState) -> Iterator[Duty]:
        if job.status is JobStatus.POSTED:
            if self.node.address not in job.bonded:
                yield "consider the job", partial(consider, self.service, self.id)
            return
        if self._ending.fault:
            margin = self._margin_seconds(job.terms.challenge_timeout)
            yield "give the job up", partial(self._ending.give_up, margin)
            return
        if job.query_deadline:
            yield "answer the standby", partial(self.perform, self.answer_query)
        yield from DeadlineKeeper(self.node, self._ending).duties(job)
        if self.reports.now.failures:
            yield "look into a failure", partial(self.perform, self.investigate)
        yield from self.work_duties(job)

    @abstractmethod
    def work_duties(self, job: JobState) -> Iterator[Duty]:
        """Staffing the job, and its rounds, once it is accepted."""

    def perform(self, duty: Callable[[], None]) -> None:
        """Begin the duty again after each repair. If a blob is lost for good, give the job up."""
        if unable := why_unable(self.service, self.job):  # as after an upgrade of PyTorch
            self._ending.note_fault(f"The validator cannot go on: {unable}.")
            return
        try:
            self._repair.run(duty)
        except (LostBlobError, JobNotHeldError) as error:
            self._ending.note_fault(str(error))

    def answer_query(self) -> None:
        """A validator that no longer holds the job stays silent, so that the standby takes over."""
        self._raise_if_lost()
        self.service.job_store.job(self.job)
        self.node.send(self._contracts.answer_query, self.id)

    def investigate(self) -> None:
        """End the job with the error that a trainer reported, if this node gets it too."""
        address, job = min(self.reports.now.failures, default=""), self.job
        self.reports.update(failures=lambda held: held - {address})
        if (seat := job.seat(address)) is None or self._false_alarms[address] >= _MAX_FALSE_ALARMS:
            return
        enrolled = (held := self._held).is_enrolled(job, seat)
        # A round is the whole pipeline's, and a probe one seat's.
        work = job.model if enrolled else seat
        if self._investigated.get(seat.pipeline) == work:
            return
        self._investigated[seat.pipeline] = work
        with contextlib.suppress(CancelledError):
            if reason := reproduce_failure(self.executor, held, job, seat, enrolled=enrolled):
                retry_local_faults(self.node, self.id, lambda: self._ending.abandon(reason))
            else:
                self._false_alarms[address] += 1

    def _raise_if_lost(self) -> None:
        if reason := self._repair.fatal:
            raise LostBlobError(reason)

    def _margin_seconds(self, timeout: int) -> float:
        return margin_seconds(self.job, timeout, self._contracts.safe_timeout)

    def _await_change(self, look: Callable[[], object], seen: object, until: float) -> None:
        self._watch.wait(lambda: look() != seen, until=until)

    def _secret(self, round: int, attempt: int, late_pipeline: int | None = None) -> bytes:
        """Derived from the node's key, so that a restart cannot lose it."""
        name = f"draw/{self.node.deployment}/{self.id}/{self.job.terms.spec}/{round}/{attempt}"
        late = "" if late_pipeline is None else f"/late-{late_pipeline}"
        return self.node.identity.storage_key(name + late)

    @cached_property
    def _repair(self) -> JobRepair:
        return self.service.repair(self.id)
