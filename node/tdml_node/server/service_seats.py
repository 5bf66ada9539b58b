"""A server's seats in services: it relays each replica's batches, and commits to its windows."""

import threading
from collections.abc import Iterator
from functools import partial

from tdml.protocol.metadata import service_of
from tdml.protocol.state import JobState, PipelineState, Seat
from tdml.rpc import NotYetError, RefusedError
from tdml.services.messages import JobId
from tdml.serving.answers import SignedRequest
from tdml.serving.limits import payload_limit_bytes
from tdml.wallet import Address
from tdml_node.compute.serving.window_polls import WindowPolls
from tdml_node.runtime.access import by_latest_block
from tdml_node.runtime.node import Duty
from tdml_node.runtime.provider import ProviderNode
from tdml_node.server.batch_relay import BatchRelay, Stream


class ServiceSeats:
    def __init__(self, node: ProviderNode) -> None:
        self._node, self._lock = node, threading.Lock()
        self._relays: dict[int, BatchRelay] = {}

    def duties(self, job: JobState) -> Iterator[Duty]:
        line_up, relay = self._line_up(job), self._relays.get(job.id)
        if relay and relay.line_up != line_up:
            yield "cut the replica's streams", partial(self._close, job.id, relay)
        if line_up and line_up.staffed:
            yield "poll the validator", partial(self._poll, job.id, line_up.seats[0])

    def serve(self, caller: Address, request: JobId, stream: Stream) -> None:
        def check() -> tuple[JobState, PipelineState]:
            job = self._node.watch.ledger.jobs.get(request.job)
            if not job or not (line_up := self._line_up(job)):
                raise RefusedError(f"This server relays for no replica of job {request.job}.")
            if caller != job.client and caller not in line_up.trainers:
                raise RefusedError(f"{caller} is neither the owner nor a stage of this replica.")
            if not line_up.staffed:
                raise NotYetError("This replica lacks a stage.")
            return job, line_up

        self._relay(*by_latest_block(self._node.watch, check)).serve(caller, stream)

    def forget(self, job: int) -> None:
        if relay := self._relays.get(job):
            self._close(job, relay)

    def _line_up(self, job: JobState) -> PipelineState | None:
        seat = job.seat(self._node.address) if job.running and service_of(job) else None
        return job.pipelines[seat.pipeline] if seat else None

    def _relay(self, job: JobState, line_up: PipelineState) -> BatchRelay:
        limit_bytes = payload_limit_bytes(self._node.remote(job).spec, len(line_up.trainers))
        fresh = BatchRelay(job.id, job.client, line_up, self._node.contracts.domain, limit_bytes)
        with self._lock:
            relay = self._relays.setdefault(job.id, fresh)
        self._node.watch.notify()  # the line-up may have changed meanwhile
        if relay.line_up != line_up:
            raise NotYetError("This replica's seats have just changed.")
        return relay

    def _close(self, job: int, relay: BatchRelay) -> None:
        with self._lock:
            if self._relays.get(job) is relay:
                del self._relays[job]
        relay.close()

    def _poll(self, job: int, seat: Seat) -> None:
        def wanted() -> bool:
            line_up = self._line_up(self._node.job(job))
            return line_up is not None and line_up.staffed

        def tally() -> SignedRequest | None:
            return relay.tally() if (relay := self._relays.get(job)) else None

        WindowPolls(self._node, job, tally).run(seat, wanted)
