"""The server daemon: hiring trainers, and posting their commitments in one transaction."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from tdml.core import encode
from tdml.modes.placement import Lineup
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.metadata import StagePlan
from tdml.protocol.state import AttemptState, JobState, PipelineState
from tdml.protocol.terms import Role
from tdml.rpc import Listener, Peer
from tdml.rpc.errors import RefusedError
from tdml.scheduling.hiring import VacancyClock
from tdml.services import messages
from tdml.services.relay_frames import RELAY_STREAM, OwnRelay
from tdml.services.serving import BATCH_STREAM
from tdml.wallet import Address
from tdml_node.compute.node import ComputeNode
from tdml_node.runtime.access import open_seat
from tdml_node.runtime.host import Host
from tdml_node.runtime.node import Duty
from tdml_node.server import relay_calls
from tdml_node.server.relay import Relay
from tdml_node.server.service_seats import ServiceSeats
from tdml_node.settings import NodeSettings

_TICK_SECONDS, _IDLE_SECONDS = 0.5, 5.0

_log = logging.getLogger(__name__)


class Server(ComputeNode):
    def __init__(self, settings: NodeSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._signed: dict[int, dict[Address, SignedCommitment]] = {}
        self._clocks = defaultdict[int, VacancyClock](VacancyClock)
        self.relay = Relay(self)
        self._services = ServiceSeats(self)
        self.listener = Listener(self.identity, settings.bind)
        self.listener.serve(messages.SUBMIT_COMMITMENT, self._take_commitment)
        self.listener.serve(messages.HEARTBEAT, self.relay.heartbeat)
        self.listener.serve_duplex(RELAY_STREAM, self.relay.serve)
        self.listener.serve_duplex(BATCH_STREAM, self._services.serve)
        self.listener.serve_stream(messages.SEND_MESSAGE, partial(relay_calls.post, self.relay))
        self.listener.serve_stream(
            messages.RECEIVE_MESSAGE, partial(relay_calls.collect, self.relay)
        )

    def relay_of(self, server: Address) -> Peer | OwnRelay:
        return self.relay if server == self.address else super().relay_of(server)

    def seat_duties(self, job: JobState) -> Iterator[Duty]:
        yield from super().seat_duties(job)
        yield from self._services.duties(job)
        if self.relay.has_stale(job):
            yield "empty the relay", partial(self.relay.sweep, job.id)
        if not job.running or (seat := job.seat(self.address)) is None:
            return
        pipeline, attempt = job.pipelines[seat.pipeline], job.attempt_of(self.address)
        if attempt:
            if commitments := self._complete_set(job.id, attempt, pipeline):
                yield "commit", partial(self.commit, job.id, commitments)
        elif not pipeline.staffed:
            yield "staff its pipeline", partial(self._staff, job.id, seat.pipeline)

    def forget(self, job: int) -> None:
        self._signed.pop(job, None)
        self._clocks.pop(job, None)
        self.relay.forget(job)
        self._services.forget(job)
        super().forget(job)

    def commit(self, job: int, commitments: list[SignedCommitment]) -> None:
        self.send(self.contracts.commit, job, commitments)

    def _staff(self, number: int, pipeline: int) -> None:
        if not self.job(number).pipelines[pipeline].requested:
            self.send(self.contracts.request_trainers, number, pipeline)
        spec, clock = self.remote(self.job(number)).spec, self._clocks[number]

        def gathered() -> bool:
            job = self.job(number)
            hiring = self.market.hiring(job) if job.running else None
            waited = clock.waited(job, Role.TRAINER, self.watch.now())
            return not hiring or not hiring.awaited(Role.TRAINER, waited)

        while not self.watch.wait(gathered, _TICK_SECONDS):
            pass
        job = self.job(number)
        lineup = hiring.match(spec).get(pipeline) if (hiring := self.market.hiring(job)) else None
        if job.running and isinstance(lineup, Lineup):
            trainers, plan = lineup.trainers, encode(StagePlan(lineup.cuts))
            self.send(self.contracts.staff, number, pipeline, trainers, lineup.shares_bps, plan)
            _log.info("Job %d: staffed pipeline %d with %s.", number, pipeline, ", ".join(trainers))
        else:
            self.watch.wait(lambda: self.job(number) is not job, _IDLE_SECONDS)

    def _take_commitment(self, caller: Address, signed: SignedCommitment) -> messages.Done:
        said = signed.commitment
        name = messages.AttemptId(said.job, said.round, said.attempt)
        job, attempt, seat = open_seat(self.watch, caller, name)
        own = attempt.seat(self.address)
        ours = own is not None and own.pipeline == seat.pipeline == said.pipeline
        if not ours or (said.stage, said.model) != (seat.stage, attempt.start_model):
            raise RefusedError("That commitment is not for a stage of this server's pipeline.")
        if signed.recover(self.contracts.domain) != caller:
            raise RefusedError("That commitment does not bear the caller's signature.")
        held = self._signed.setdefault(job.id, {})
        first = _if_for(attempt, held.get(caller)) or attempt.commitments.get(caller)
        if first and first.commitment != said and caller not in attempt.equivocated:
            self.commit(job.id, [first, signed])  # the contracts convict on sight of both
        held[caller] = first or signed
        self.watch.notify()
        return messages.Done()

    def _complete_set(
        self, job: int, attempt: AttemptState, pipeline: PipelineState
    ) -> list[SignedCommitment]:
        if attempt.sealed or self.address in attempt.delivered:
            return []
        posted = all(trainer in attempt.commitments for trainer in pipeline.trainers)
        if posted and self.job(job).terms.servers_commit:  # no delivery will ever be noted
            return []
        held = self._signed.get(job, {})
        found = [
            attempt.commitments.get(trainer) or _if_for(attempt, held.get(trainer))
            for trainer in pipeline.trainers
            if trainer
        ]
        return [each for each in found if each] if all(found) else []


def _if_for(attempt: AttemptState, signed: SignedCommitment | None) -> SignedCommitment | None:
    said = signed and (signed.commitment.round, signed.commitment.attempt)
    return signed if said == (attempt.round, attempt.attempt) else None
