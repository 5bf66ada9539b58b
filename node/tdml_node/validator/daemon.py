"""The validator daemon: which jobs it runs or stands by for, and which appeals it hears."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import NoReturn

from tdml.protocol.metadata import service_of
from tdml.protocol.state import EndReason, JobState
from tdml.services.remote_job import holders_of
from tdml_node.runtime.host import Host
from tdml_node.runtime.node import Duty, Node
from tdml_node.settings import NodeSettings
from tdml_node.validator.base_coordinator import Coordinator
from tdml_node.validator.coordinator import JobCoordinator
from tdml_node.validator.job_store import JobStore
from tdml_node.validator.panel import PanelMember
from tdml_node.validator.service import ValidatorService
from tdml_node.validator.serving.calls import ServiceCalls
from tdml_node.validator.serving.coordinator import ServiceCoordinator
from tdml_node.validator.standby import Standby


class Validator(Node):
    def __init__(self, settings: NodeSettings, host: Host) -> None:
        super().__init__(settings, host)
        self.executor = host.executor
        self.job_store = JobStore(self.store, self.identity, settings.disk_bytes, host.used_bytes)
        self.service = ValidatorService(self, self.job_store, self.executor)
        self.listener = self.service.listener
        self.panel = PanelMember(self, self.executor, self.service.demanded_models)
        self._coordinators: dict[int, Coordinator] = {}
        ServiceCalls(self.service, self._coordinators).serve_on(self.listener)
        self._standbys: dict[int, Standby] = {}
        self._in_memory: set[int] = set()

    def run(self) -> NoReturn:
        with self.service.staging.sweeping() if self.service.staging else nullcontext():
            super().run()

    def new_coordinator(self, job: int) -> Coordinator:
        kind = ServiceCoordinator if service_of(self.job(job)) else JobCoordinator
        return kind(self.service, job)

    def new_standby(self, job: int) -> Standby:
        return Standby(self.service, job)

    def duties(self, job: JobState) -> Iterator[Duty]:
        yield from self.panel.duties(job)
        if self.address == job.terms.standby:
            yield from self._standby_duties(job)
        coordinator = self._coordinators.get(job.id)
        stands_by = job.running and job.standby == self.address
        if job.running and job.validator == self.address:
            if coordinator:
                yield from coordinator.duties(job)
            else:
                yield "take up the job", partial(self._take_up, job.id)
        elif job.id in self._in_memory and self.idle(job.id) and not stands_by:
            yield "stand down", partial(self._stand_down, job)

    def stored_bytes(self, job: JobState) -> int:
        return self.job_store.stored_bytes(job)

    def keeps(self, job: JobState) -> bool:
        taken = self.address in holders_of(job) and job.end_reason is not EndReason.DECLINED
        if job.settled and taken:
            return self.watch.now() < job.settled.timestamp + self.settings.retention_seconds
        return self.panel.keeps(job) or super().keeps(job)

    def forget(self, job: int) -> None:
        self.panel.forget(job)
        if self.address in holders_of(self.job(job)):
            self._standbys.pop(job, None)
            self._stand_down(self.job(job))
            self.job_store.discard(self.job(job))

    def forget_displaced(self, old: JobState) -> None:
        """Its upload stays, since that is filed by client and spec."""
        self._standbys.pop(old.id, None)
        self._stand_down(old)

    def _standby_duties(self, job: JobState) -> Iterator[Duty]:
        if standby := self._standbys.get(job.id):
            yield from standby.duties(job)
        elif self.keeps(job):
            yield "stand by", partial(self._stand_by, job.id)

    def _take_up(self, job: int) -> None:
        self.host.portability.prepare_for(self.job(job))
        self._in_memory.add(job)
        self._coordinators[job] = self.new_coordinator(job)

    def _stand_by(self, job: int) -> None:
        self._in_memory.add(job)
        self._standbys[job] = self.new_standby(job)

    def _stand_down(self, job: JobState) -> None:
        """Free the job's memory. Its blobs stay, for the client and for appeals."""
        self._in_memory.discard(job.id)
        self._coordinators.pop(job.id, None)
        self.service.forget(job.id)
        self.job_store.release(job)
