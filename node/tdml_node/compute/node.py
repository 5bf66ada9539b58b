"""The seats in which a node computes: all of a trainer's, and a server's in gradient mode."""

from collections.abc import Iterator
from functools import cached_property, partial

from msgspec import structs

from tdml.proof.profile import PORTABLE_PROFILE, Profile, detect_profile
from tdml.protocol.metadata import computes, is_portable, service_of
from tdml.protocol.state import AttemptState, JobState
from tdml_node.compute.challenges import answer_challenge, challenged_in, halfway
from tdml_node.compute.seat_session import SeatSession
from tdml_node.compute.seat_worker import SeatWorker
from tdml_node.compute.serving.session import ReplicaSession
from tdml_node.compute.session import Session
from tdml_node.runtime.host import Host
from tdml_node.runtime.node import Duty
from tdml_node.runtime.provider import ProviderNode
from tdml_node.settings import NodeSettings
from tdml_node.workers.distributed import torchrun_worker
from tdml_node.workers.pool import Worker


class ComputeNode(ProviderNode):
    def __init__(self, settings: NodeSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._seats: dict[int, Session[SeatWorker]] = {}

    @cached_property
    def profile(self) -> Profile:
        settings, worker = self.settings, Worker(self.forks, self.settings)
        alone = worker.call(detect_profile, settings.device, settings.threads)
        worker.close()
        if settings.ranks == 1:
            return alone
        return structs.replace(alone, ranks=settings.ranks, parallelism=settings.parallelism)

    def equipment(self, job: JobState) -> tuple[Profile, Worker]:
        """What its traces name, and what computes them. Portable work is never spread."""
        if is_portable(job):
            return PORTABLE_PROFILE, Worker(self.forks, self.settings)
        kind = Worker if self.settings.ranks == 1 else torchrun_worker
        return self.profile, kind(self.forks, self.settings)

    def take_seat(self, job: JobState) -> SeatSession:
        return SeatSession(self, job, *self.equipment(job))

    def take_replica_seat(self, job: JobState) -> ReplicaSession:
        return ReplicaSession(self, job, *self.equipment(job))

    def duties(self, job: JobState) -> Iterator[Duty]:
        if attempt := challenged_in(self, job):
            yield "answer a challenge", partial(self._answer, job, attempt)
        yield from super().duties(job)

    def seat_duties(self, job: JobState) -> Iterator[Duty]:
        held, seat = self._seats.get(job.id), job.seat(self.address)
        # After an upgrade that broke it, absence costs less than work that does not replay.
        able = not self.host.portability.why_unable(job)
        if job.running and seat and computes(job, seat) and able:
            if held:
                yield from held.duties(job)
            else:
                yield "take a seat", partial(self._sit, job)
        elif held and self.idle(job.id):
            yield "leave the seat", partial(self._leave, job.id)

    def forget(self, job: int) -> None:
        self._leave(job)
        super().forget(job)

    def _answer(self, job: JobState, attempt: AttemptState) -> None:
        """After a restart the session takes a moment. A service's seats have nothing to upload."""
        until = self.watch.now() if service_of(job) else halfway(self, attempt)
        if seat := self.watch.wait(lambda: self._seats.get(job.id), until=until):
            seat.answer(attempt)
        else:
            answer_challenge(self, job.id, attempt, lambda _: None)

    def _sit(self, job: JobState) -> None:
        self.host.portability.prepare_for(job)
        self._seats[job.id] = (
            self.take_replica_seat(job) if service_of(job) else self.take_seat(job)
        )

    def _leave(self, job: int) -> None:
        if seat := self._seats.pop(job, None):
            seat.close()
