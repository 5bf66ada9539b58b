"""Keeping a service's seats filled: what it asks of them beyond what any job does."""

import time
from collections.abc import Container

from tdml.modes.placement import Lineup
from tdml.protocol.metadata import Notice
from tdml.protocol.state import JobState, PipelineState
from tdml.protocol.terms import MAX_PIPELINES
from tdml.wallet import Address
from tdml_node.runtime.node import Node
from tdml_node.validator.job_store import StoredJob
from tdml_node.validator.membership import Membership, Readiness
from tdml_node.validator.seat_reports import SeatReports
from tdml_node.validator.serving.roster import Roster

RETURN_SECONDS = 20.0
"""A seat that is down has so long to come back. A dismissal bars it from the service for good."""
LEAST_SPARE_SECONDS = 60.0
"""So a pipeline that is no longer wanted keeps its seats, unpaid, for a window or for this long."""
_GATHER_SECONDS = 5.0
"""A replica that is ready waits so long for others that nearly are, to spare the owner a window."""

_Dismissal = tuple[list[Address], str]


class ServiceMembership(Membership):
    def __init__(
        self,
        node: Node,
        reports: SeatReports,
        held: StoredJob,
        job: int,
        notice: Notice,
        roster: Roster,
    ) -> None:
        super().__init__(node, reports, held, job, notice)
        self._audits, self._owner, self._seats = roster.audits, roster.owner, roster.seats
        window_seconds = notice.service.window_seconds if notice.service else 0
        self._spare_seconds = max(window_seconds, LEAST_SPARE_SECONDS)
        self._spare_since: dict[int, float] = {}
        self.ready: list[PipelineState] = []
        """The line-ups outside the open window that were last found fit to join."""
        self._ready_since, self._more_to_come = 0.0, False

    @property
    def has_gathered(self) -> bool:
        return not self._more_to_come or time.monotonic() - self._ready_since > _GATHER_SECONDS

    def refuse(self, address: Address, reason: str) -> None:
        """Dismiss the seat as soon as it is in no window."""
        self._reports.update(refusals=lambda held: held | {address: reason})

    def reconcile(self, wanted: Container[int] = range(MAX_PIPELINES)) -> Readiness | None:
        job, now = self._node.job(self._job), time.monotonic()
        spare = (each.index for each in job.pipelines if each.seats and each.index not in wanted)
        self._spare_since = {index: self._spare_since.get(index, now) for index in spare}
        if (readiness := super().reconcile(wanted)) and self._node.job(self._job) is job:
            self._ready_since = self._ready_since if self.ready else now
            self.ready = [job.pipelines[index] for index in readiness.ready]
            self._more_to_come = readiness.may_become_ready
        return readiness

    def _awaited(
        self, job: JobState, pipeline: PipelineState, match: Lineup | str | None
    ) -> tuple[list[Address], str]:
        awaited, why = super()._awaited(job, pipeline, match)
        if why:
            return awaited, why
        late = [seat.address for seat in pipeline.seats if not self._seats.commitment_of(job, seat)]
        return late, "a seat has not said that it is ready to serve." if late else ""

    def _dismissal(self, job: JobState, pipeline: PipelineState) -> _Dismissal | None:
        if not (seated := [seat.address for seat in pipeline.seats]):
            return None
        if convicts := [each.seat for each in self._audits.convictions if each.seat in seated]:
            return convicts[:1], "Gave a wrong answer."
        if dismissal := super()._dismissal(job, pipeline) or self._failed(job, pipeline, seated):
            return dismissal
        since = self._spare_since.get(pipeline.index)
        if since is not None and time.monotonic() - since > self._spare_seconds:
            return seated, "The owner wants fewer replicas."
        return None

    def _failed(
        self, job: JobState, pipeline: PipelineState, seated: list[Address]
    ) -> _Dismissal | None:
        """The seats that are down or, if all are up and the owner gets no answers, all."""
        # A new line-up is silent while it loads, and has the usual time for that.
        last = next(job.work_of(seated[0]), None)
        if not (served := last and last.pipeline(pipeline.index)) or served.seats != pipeline.seats:
            return None
        complained_at = self._owner.complained_at(pipeline)
        grace_seconds = RETURN_SECONDS if complained_at is None else 0.0
        if down := [each for each in seated if self._seats.is_silent(each, grace_seconds)]:
            return down, "Stopped polling."
        if complained_at and all(self._seats.heard_at(each) > complained_at for each in seated):
            return seated, "The owner gets no usable answers from its replica."
        return None
