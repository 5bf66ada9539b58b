"""What trainers and servers share: they apply for seats, and appeal what costs them money."""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial

from tdml.core.units import format_bytes, format_wei
from tdml.protocol.state import JobState
from tdml.scheduling import hiring
from tdml.scheduling.admission import why_too_risky
from tdml.services.remote_job import RemoteJob
from tdml_node.runtime.host import Host
from tdml_node.runtime.node import Duty, Node
from tdml_node.runtime.seat_appeals import SeatAppeals
from tdml_node.settings import NodeSettings

_DISK_CHECK_SECONDS = 10.0

_log = logging.getLogger(__name__)


class ProviderNode(Node):
    def __init__(self, settings: NodeSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._remotes: dict[int, RemoteJob] = {}
        self._explained: dict[int, str] = {}
        self._crowded = (0.0, 0)
        """Until when the store counts as over its limit, and the bytes that it held."""
        self._appeals = SeatAppeals(self)

    @abstractmethod
    def seat_duties(self, job: JobState) -> Iterator[Duty]:
        """What the node does about a job, besides applying and appealing."""

    @abstractmethod
    def invited(self, job: JobState) -> bool:
        """Whether the job is looking for nodes of this role."""

    @abstractmethod
    def wage(self, job: JobState) -> int:
        """What a seat can expect for a round."""

    def remote(self, job: JobState) -> RemoteJob:
        if job.id in self._remotes:
            return self._remotes[job.id]
        store = self.store.under(f"jobs/{job.id}")
        domain, acting = self.contracts.domain, lambda: [self.job(job.id).validator]
        fresh = RemoteJob(job, domain, self.identity, self.directory, store, acting)
        return self._remotes.setdefault(job.id, fresh)

    def duties(self, job: JobState) -> Iterator[Duty]:
        yield from self._hiring_duties(job)
        yield from self.seat_duties(job)
        yield from self._appeals.duties(job)

    def forget(self, job: int) -> None:
        self._appeals.forget(job)
        for held in (self._remotes, self._explained):
            held.pop(job, None)
        self.store.delete_prefix(f"jobs/{job}")

    def _hiring_duties(self, job: JobState) -> Iterator[Duty]:
        if not job.running or job.seat(self.address):
            return
        if self.address in job.applicants:
            if self._full():
                yield "withdraw", partial(self.send, self.contracts.withdraw_application, job.id)
        elif self.invited(job) and self.watch.now() <= job.deadline:
            if (reason := self.why_not_apply(job)) is None:
                yield "apply", partial(self._apply, job.id)
            elif reason != self._explained.get(job.id):
                yield "explain", partial(self._explain, job.id, reason)

    def why_not_apply(self, job: JobState) -> str | None:
        settings = self.settings
        for dismissal in job.dismissals:
            if dismissal.address == self.address:
                return f"the validator refused it: {dismissal.reason!r}"
        if reason := hiring.why_ineligible(job, self.watch.ledger.nodes[self.address]):
            return reason
        if reason := why_too_risky(job.terms, settings.trusted_panel):
            return reason
        if self.wage(job) < settings.min_wage:
            return f"it pays {format_wei(self.wage(job))} a round, below --min-wage"
        if self._full():
            return f"this node has its {settings.max_jobs} job(s) already (--max-jobs)"
        if self.watch.now() < self._crowded[0]:
            return f"this node holds {format_bytes(self._crowded[1])} already (--disk)"
        return None

    def _full(self) -> bool:
        return self.seats_held() >= self.settings.max_jobs

    def _apply(self, job: int) -> None:
        if (used := self.host.used_bytes()) >= self.settings.disk_bytes:
            self._crowded = self.watch.now() + _DISK_CHECK_SECONDS, used
        else:
            self.send(self.contracts.apply, job)

    def _explain(self, job: int, reason: str) -> None:
        _log.info("Job %d: no seat for this node: %s.", job, reason)
        self._explained[job] = reason
