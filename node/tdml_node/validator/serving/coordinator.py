"""One service, as its validator runs it: hire replicas, turn each window, and end it."""

from collections.abc import Iterator
from functools import cached_property, partial

from tdml.core import FormatError
from tdml.protocol.metadata import ServiceNotice
from tdml.protocol.state import JobState
from tdml_node.runtime.node import Duty
from tdml_node.validator.acceptance import readable_notice
from tdml_node.validator.base_coordinator import TICK_SECONDS, Coordinator
from tdml_node.validator.service import ValidatorService
from tdml_node.validator.serving.audits import ServiceAudits
from tdml_node.validator.serving.membership import ServiceMembership
from tdml_node.validator.serving.owner_link import OwnerLink
from tdml_node.validator.serving.roster import Roster
from tdml_node.validator.serving.seat_polls import SeatPolls
from tdml_node.validator.serving.turns import WindowTurns

CLOSED_BY_OWNER = "Its owner closed the service."
OWNER_GONE = "Its owner has not been heard from for a window."


class ServiceCoordinator(Coordinator):
    def __init__(self, service: ValidatorService, job: int) -> None:
        super().__init__(service, job)
        self.turns: WindowTurns | None = None
        """Once the job is accepted, and what its audits had stored is read."""

    def new_audits(self) -> ServiceAudits:
        return ServiceAudits(self.service, self.id, self.executor)

    def work_duties(self, job: JobState) -> Iterator[Duty]:
        yield "keep it serving", partial(self.perform, self.keep_serving)
        if self.turns and (audits := self.turns.roster.audits).pending():
            yield "replay samples", partial(self.perform, audits.run_pending)

    def keep_serving(self) -> None:
        def look() -> object:
            return self._roster.review(), self._membership.ready, self.reports.now

        self.take_up()
        while self._ending.acting and not self._ending.fault:
            self._raise_if_lost()
            seen = look()
            self.step()
            self._await_change(look, seen, self._watch.now() + TICK_SECONDS)

    def take_up(self) -> WindowTurns:
        if self.turns is None:
            parts = self._roster, self._membership, self._ending
            self.turns = WindowTurns(self.node, self._notice, *parts, self._secret)
        return self.turns

    def step(self) -> None:
        """It waits for no seat and no owner, and a restart can come between any two."""
        if not self.job.stopping and (reason := self._why_end()):
            self._ending.abandon(reason)
        if self.take_up().turn_if_due():
            self._repair.scrub()
        if self._ending.acting and not self.job.stopping:
            self._keep_staffed()

    def _why_end(self) -> str | None:
        if (owner := self._roster.owner).replicas == 0:
            return CLOSED_BY_OWNER
        return OWNER_GONE if owner.is_gone else None

    def _keep_staffed(self) -> None:
        if (readiness := self._membership.reconcile(self._roster.review().wanted)) is None:
            return
        self._roster.waiting = next(iter(readiness.waiting), "Its seats are getting ready.")
        if (job := self.job).current or readiness.ready:
            return
        if self._watch.passed(job.deadline - self._margin_seconds(job.terms.hire_timeout)):
            reasons = ["No replica could be staffed in time.", *readiness.waiting[:1]]
            self._ending.abandon(" ".join(reasons))
        elif not readiness.may_become_ready:
            self._membership.announce(readiness)

    @cached_property
    def _notice(self) -> ServiceNotice:
        if (notice := readable_notice(self.job).service) is None:
            raise FormatError(f"Job {self.id} is not a service.")
        return notice

    @cached_property
    def _roster(self) -> Roster:
        job, notice = self.job, self._notice
        # Until the owner polls, a validator that has restarted changes nothing.
        replicas = len(job.attempts[-1].pipelines) if job.attempts else notice.replicas
        audits, owner = self.new_audits(), OwnerLink(self._watch, replicas, notice.window_seconds)
        seats = SeatPolls(self.node)
        return Roster(self.node, self.id, self._held, self.reports, audits, owner, seats)

    @cached_property
    def _membership(self) -> ServiceMembership:
        notice = readable_notice(self.job)
        return ServiceMembership(self.node, self.reports, self._held, self.id, notice, self._roster)
