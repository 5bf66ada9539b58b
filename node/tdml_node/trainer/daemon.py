"""The trainer daemon: which seats it holds, and what each of them owes now."""

from collections.abc import Iterator
from functools import partial

from tdml.proof.profile import detect_profile
from tdml.protocol.notices import notice_of
from tdml.protocol.state import JobState
from tdml.protocol.terms import BPS
from tdml_node.forkserver import ForkServer
from tdml_node.hired import HiredNode
from tdml_node.node import Duty
from tdml_node.settings import NodeSettings
from tdml_node.trainer.seat import TrainerSeat
from tdml_node.workers import Worker


class Trainer(HiredNode):
    def __init__(self, settings: NodeSettings, forks: ForkServer) -> None:
        super().__init__(settings, forks)
        worker = Worker(forks, settings)
        self.profile = worker.call(detect_profile, settings.device, settings.threads)
        worker.close()
        self._seats: dict[int, TrainerSeat] = {}

    def invited(self, job: JobState) -> bool:
        return any(pipeline.requested or pipeline.trainers for pipeline in job.pipelines)

    def wage(self, job: JobState) -> int:
        notice = notice_of(job)
        return job.terms.trainer_wage(BPS // (notice.stages or 1 if notice else 1))

    def take_seat(self, job: JobState) -> TrainerSeat:
        return TrainerSeat(self, job, self.profile)

    def seat_duties(self, job: JobState) -> Iterator[Duty]:
        seat = self._seats.get(job.id)
        if job.running and job.seat(self.address):
            if seat:
                yield from seat.duties(job)
            else:
                yield "take a seat", partial(self._sit, job)
        elif seat and self.idle(job.id):
            yield "leave the seat", partial(self._leave, job.id)

    def forget(self, job: int) -> None:
        self._leave(job)
        super().forget(job)

    def _sit(self, job: JobState) -> None:
        self._seats[job.id] = self.take_seat(job)

    def _leave(self, job: int) -> None:
        if seat := self._seats.pop(job, None):
            seat.close()
