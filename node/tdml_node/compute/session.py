"""What every seat that computes does, whatever its work: pass the probe, and answer challenges."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Generic, TypeVar

from tdml.core import AbandonedError
from tdml.judging.report import Enrolment
from tdml.protocol.metadata import cuts_of
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.services import messages
from tdml.training.spec import Cuts
from tdml.wallet import Address
from tdml_node.compute.challenges import answer_challenge
from tdml_node.compute.lost_blobs import return_lost_blobs
from tdml_node.compute.seat_worker import SeatWorker, Wanted
from tdml_node.runtime.node import Duty
from tdml_node.runtime.provider import ProviderNode

Runner = TypeVar("Runner", bound=SeatWorker, covariant=True)

_log = logging.getLogger(__name__)


class Session(ABC, Generic[Runner]):
    def __init__(self, node: ProviderNode, job: JobState, runner: Runner) -> None:
        self.node, self.job, self._runner = node, job.id, runner
        self.remote = node.remote(job)
        self._enrolled_for: tuple[Cuts, int, Address] | None = None

    def duties(self, job: JobState) -> Iterator[Duty]:
        seat = job.seat(self.node.address)
        if seat is None or not (cuts := cuts_of(job.pipelines[seat.pipeline])):
            return
        yield "return lost blobs", partial(return_lost_blobs, self.node, job.id, seat)
        if self._enrolled_for != (cuts, seat.stage, job.validator):
            yield "enrol", partial(self._enrol, job, seat, cuts)
        else:
            yield from self._work_duties(job, seat, cuts)

    def close(self) -> None:
        self._runner.close()

    def answer(self, attempt: AttemptState) -> None:
        answer_challenge(self.node, self.job, attempt, partial(self._upload_owed, attempt))

    @abstractmethod
    def _work_duties(self, job: JobState, seat: Seat, cuts: Cuts) -> Iterator[Duty]:
        """What is due once the seat has enrolled."""

    @abstractmethod
    def _prepare(self, seat: Seat, cuts: Cuts, wanted: Wanted) -> None:
        """Fetch what the keys of an enrolled seat open, ahead of its first work."""

    def _upload_owed(self, attempt: AttemptState, inputs: list[str]) -> None:
        """Hand the validator what a challenge asks for, and name the inputs in the list."""

    def _holds(self, seat: Seat, cuts: Cuts) -> bool:
        """Whether the node still has that seat, with that stage plan."""
        now = self.node.job(self.job)
        seated = now.seat(seat.address) == seat
        return now.running and seated and cuts_of(now.pipelines[seat.pipeline]) == cuts

    def _enrol(self, job: JobState, seat: Seat, cuts: Cuts) -> None:
        node, placement = self.node, self.remote.mode.placement
        placement.check_cuts(cuts)
        wanted = partial(self._holds, seat, cuts)
        try:
            numerics = self._runner.probe(job, placement.probe(seat, cuts), wanted)
            enrolment = Enrolment.sign(numerics, node.contracts.domain, job.id, node.wallet)
            result = messages.ProbeResult(job.id, cuts, enrolment)
            self.remote.call(messages.ENROL, result, job.terms.hire_timeout)
            self.remote.fetch_keys()
            self._prepare(seat, cuts, wanted)
        except AbandonedError:
            node.watch.wait(lambda: not wanted())
            return
        self._enrolled_for = cuts, seat.stage, job.validator
        _log.info("Job %d: hired for stage %d of pipeline %d.", job.id, seat.stage, seat.pipeline)
