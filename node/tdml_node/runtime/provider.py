"""What trainers and servers share: applying for seats, resigning, and appealing."""

from abc import abstractmethod
from collections.abc import Iterator

from tdml.protocol.state import JobState
from tdml.scheduling.floors import Floors
from tdml.scheduling.hiring import Market
from tdml.services.remote_job import RemoteJob
from tdml_node.runtime.applications import Applications
from tdml_node.runtime.host import Host
from tdml_node.runtime.node import Duty, Node
from tdml_node.runtime.resignations import Resignations
from tdml_node.runtime.seat_appeals import SeatAppeals
from tdml_node.settings import NodeSettings


class ProviderNode(Node):
    def __init__(self, settings: NodeSettings, host: Host) -> None:
        super().__init__(settings, host)
        self.watch.batch_commitments(but=self.address)
        self._remotes: dict[int, RemoteJob] = {}
        self.market = Market(lambda: self.watch.ledger, Floors.of(self.contracts))
        self._applications = Applications(self, self.market)
        self._appeals = SeatAppeals(self)
        self._resignations = Resignations(self, self.remote, self._appeals)

    @abstractmethod
    def seat_duties(self, job: JobState) -> Iterator[Duty]:
        """What the node does about a job, besides applying and appealing."""

    def resign(self, job: int, reason: str, *, after_seconds: float = 0) -> None:
        """Give the seat up, for a reason that the chain alone does not show. It returns at once."""
        self._resignations.note_reason(job, reason, after_seconds)
        self.watch.notify()

    def remote(self, job: JobState) -> RemoteJob:
        if job.id in self._remotes:
            return self._remotes[job.id]
        store = self.store.under(f"jobs/{job.id}")
        domain, acting = self.contracts.domain, lambda: [self.job(job.id).validator]
        fresh = RemoteJob(job, domain, self.identity, self.directory, store, acting)
        return self._remotes.setdefault(job.id, fresh)

    def duties(self, job: JobState) -> Iterator[Duty]:
        yield from self._applications.duties(job)
        yield from self._resignations.duties(job)
        if not self._resignations.holds_back(job):
            yield from self.seat_duties(job)
        yield from self._appeals.duties(job)

    def forget(self, job: int) -> None:
        self._appeals.forget(job)
        self._applications.forget(job)
        self._resignations.forget(job)
        self._remotes.pop(job, None)
        self.store.delete_prefix(f"jobs/{job}")
