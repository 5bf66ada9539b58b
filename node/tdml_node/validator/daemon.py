"""The validator daemon: which jobs it runs, and which appeals it hears."""

from collections.abc import Iterator
from functools import partial

from tdml.protocol.state import EndReason, JobState, JobStatus
from tdml_node.runtime.node import Duty, Node
from tdml_node.settings import NodeSettings
from tdml_node.validator.coordinator import JobCoordinator
from tdml_node.validator.job_store import JobStore
from tdml_node.validator.panel import hear_appeal
from tdml_node.validator.service import ValidatorService
from tdml_node.workers.distributed import DistributedExecutor
from tdml_node.workers.forkserver import ForkServer


class Validator(Node):
    def __init__(self, settings: NodeSettings, forks: ForkServer) -> None:
        super().__init__(settings, forks)
        self.executor = DistributedExecutor(forks, settings)
        self.job_store = JobStore(self.store, self.identity, settings.disk_bytes)
        self.service = ValidatorService(self, self.job_store, self.executor)
        self.listener = self.service.listener
        self._coordinators: dict[int, JobCoordinator] = {}

    def new_coordinator(self, job: int) -> JobCoordinator:
        return JobCoordinator(self.service, job)

    def duties(self, job: JobState) -> Iterator[Duty]:
        if self.address in job.terms.panel:
            for appeal in job.open_appeals:
                if self.address not in appeal.votes and self.watch.now() < appeal.deadline:
                    hear = partial(hear_appeal, self, self.executor, job, appeal)
                    yield f"hear appeal {appeal.id}", hear
        if job.terms.validator != self.address:
            return
        coordinator = self._coordinators.get(job.id)
        if not job.running:
            if coordinator and self.idle(job.id):
                yield "stand down", partial(self._stand_down, job)
        elif coordinator is None:
            yield "take up the job", partial(self._take_up, job.id)
        elif job.status is JobStatus.POSTED:
            yield "consider the job", coordinator.consider
        else:
            yield "keep it staffed", partial(coordinator.perform, coordinator.keep_staffed)
            if coordinator.reports.now.failures:
                yield "look into a failure", partial(coordinator.perform, coordinator.investigate)
            if attempt := job.current:
                close = partial(coordinator.perform, partial(coordinator.close, attempt))
                yield f"close round {attempt.round}.{attempt.attempt}", close

    def keeps(self, job: JobState) -> bool:
        taken = job.terms.validator == self.address and job.end_reason is not EndReason.DECLINED
        if job.settled and taken:
            return self.watch.now() < job.settled.timestamp + self.settings.retention_seconds
        return super().keeps(job)

    def forget(self, job: int) -> None:
        self.store.delete_prefix(f"hearings/{job}")
        if self.job(job).terms.validator == self.address:
            self._stand_down(self.job(job))
            self.job_store.discard(self.job(job))

    def _take_up(self, job: int) -> None:
        self._coordinators[job] = self.new_coordinator(job)

    def _stand_down(self, job: JobState) -> None:
        self._coordinators.pop(job.id, None)
        self.service.forget(job.id)
        self.job_store.release(job)
