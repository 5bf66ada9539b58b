"""The validator daemon: which jobs it runs, and which appeals it hears."""

from collections.abc import Iterator
from functools import partial

from tdml.protocol.state import EndReason, JobState, JobStatus
from tdml_node.runtime.node import Duty, Node
from tdml_node.settings import NodeSettings
from tdml_node.validator.coordinator import Conductor
from tdml_node.validator.intake import IntakeListener
from tdml_node.validator.job_store import Archive
from tdml_node.validator.panel import hear_appeal
from tdml_node.validator.service import Desk
from tdml_node.workers.distributed import ClusterBench
from tdml_node.workers.forkserver import ForkServer


class Validator(Node):
    def __init__(self, settings: NodeSettings, forks: ForkServer) -> None:
        super().__init__(settings, forks)
        self.bench = ClusterBench(forks, settings)
        self.archive = Archive(self.store, self.identity, settings.disk_bytes)
        self.desk = Desk(self, self.archive, self.bench)
        self.listener = IntakeListener(self)
        self.desk.listen(self.listener)
        self._conductors: dict[int, Conductor] = {}

    def conduct(self, job: int) -> Conductor:
        return Conductor(self, self.archive, self.desk, self.bench, job)

    def duties(self, job: JobState) -> Iterator[Duty]:
        if self.address in job.terms.panel:
            for appeal in job.open_appeals:
                if self.address not in appeal.votes and self.watch.now() < appeal.deadline:
                    yield (
                        f"hear appeal {appeal.id}",
                        partial(hear_appeal, self, self.bench, job, appeal),
                    )
        if job.terms.validator != self.address:
            return
        conductor = self._conductors.get(job.id)
        if not job.running:
            if conductor and self.idle(job.id):
                yield "stand down", partial(self._stand_down, job)
        elif conductor is None:
            yield "take up the job", lambda: self._conductors.update({job.id: self.conduct(job.id)})
        elif job.status is JobStatus.POSTED:
            yield "consider the job", conductor.consider
        else:
            yield "keep it staffed", conductor.keep_staffed
            if self.desk.failed.get(job.id):
                yield "look into a failure", conductor.investigate
            if attempt := job.current:
                yield (
                    f"close round {attempt.round}.{attempt.attempt}",
                    partial(conductor.close, attempt),
                )

    def keeps(self, job: JobState) -> bool:
        taken = job.terms.validator == self.address and job.end_reason is not EndReason.DECLINED
        if job.settled and taken:
            return self.watch.now() < job.settled.timestamp + self.settings.retention_seconds
        return super().keeps(job)

    def forget(self, job: int) -> None:
        self.store.delete_prefix(f"hearings/{job}")
        if self.job(job).terms.validator == self.address:
            self._stand_down(self.job(job))
            self.archive.discard(self.job(job))

    def _stand_down(self, job: JobState) -> None:
        self._conductors.pop(job.id, None)
        self.desk.forget(job.id)
        self.archive.release(job)
