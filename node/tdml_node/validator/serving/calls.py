"""The validator's answers to a service's owner and seats."""

from collections.abc import Iterable, Iterator, Mapping

from tdml.core import Bytes
from tdml.protocol.metadata import service_of
from tdml.protocol.state import JobState, Seat
from tdml.rpc import Listener
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.services import serving
from tdml.services.messages import POLL_SECONDS, AttemptId, Done
from tdml.serving.windows import next_window
from tdml.wallet import Address
from tdml_node.runtime.access import by_latest_block
from tdml_node.validator.base_coordinator import Coordinator
from tdml_node.validator.service import ValidatorService
from tdml_node.validator.serving.coordinator import ServiceCoordinator
from tdml_node.validator.serving.roster import Roster
from tdml_node.validator.serving.tallies import Tallies


class ServiceCalls:
    def __init__(self, service: ValidatorService, coordinators: Mapping[int, Coordinator]) -> None:
        self._service, self._coordinators = service, coordinators
        self._node, self._watch = service.node, service.node.watch

    def serve_on(self, listener: Listener) -> None:
        listener.serve(serving.POLL_AS_OWNER, self._poll_as_owner)
        listener.serve(serving.POLL_AS_SEAT, self._poll_as_seat)
        listener.serve_stream(serving.SUBMIT_SAMPLE, self._take_sample)

    def _poll_as_owner(self, caller: Address, poll: serving.OwnerPoll) -> serving.OwnerNews:
        job = self._owned(caller, poll.job)
        roster, tallies = self._running(job)
        for tally in poll.tallies:  # first, since `drained` can let the window close
            tallies.note(job, tally)
        roster.owner.hear(job, poll)

        def has_news() -> bool:
            review = roster.review()
            return review.news.version != poll.seen or not review.job.running

        self._watch.wait(has_news, POLL_SECONDS)
        return roster.review().news

    def _poll_as_seat(self, caller: Address, poll: serving.SeatPoll) -> serving.SeatNews:
        def check() -> tuple[JobState, Seat]:
            if (seat := (job := self._job(poll.job)).seat(caller)) is None:
                raise RefusedError(f"{caller} is not hired for job {job.id}.")
            return job, seat

        job, seat = by_latest_block(self._watch, check)
        roster, tallies = self._running(job)
        if poll.tally:  # first, since the seat counts on it once its commitment is used
            tallies.note(job, poll.tally)
        if roster.seats.hear(job, seat, poll.commitment):
            signed = next_window(job)
            self._watch.wait(lambda: next_window(self._node.job(job.id)) != signed, POLL_SECONDS)
        return serving.SeatNews(AttemptId(job.id, *next_window(self._node.job(job.id))))

    def _take_sample(
        self, caller: Address, sample: serving.Sample, payload: Iterator[bytes]
    ) -> tuple[Done, Iterable[Bytes]]:
        roster, _ = self._running(self._owned(caller, sample.request.request.job))
        roster.audits.submit(sample, payload)
        return Done(), ()

    def _owned(self, caller: Address, number: int) -> JobState:
        job = by_latest_block(self._watch, lambda: self._job(number))
        if caller != job.client:
            raise RefusedError(f"{caller} does not own job {job.id}.")
        return job

    def _job(self, number: int) -> JobState:
        self._service.access.require_acting(job := self._service.access.job(number))
        if service_of(job) is None:
            raise RefusedError(f"Job {job.id} is not a service.")
        if not job.running:
            raise RefusedError(f"The service of job {job.id} has ended.")
        return job

    def _running(self, job: JobState) -> tuple[Roster, Tallies]:
        coordinator = self._coordinators.get(job.id)
        if not isinstance(coordinator, ServiceCoordinator) or not (turns := coordinator.turns):
            raise NotYetError(f"The validator has not taken up job {job.id} yet.")
        return turns.roster, turns.tallies
