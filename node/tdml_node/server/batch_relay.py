"""Passes a service's batches from its owner through each stage, and back. It stores none."""

import threading
from contextlib import suppress

from tdml.core import Bytes, TdmlError
from tdml.protocol.commitment import Domain
from tdml.protocol.state import PipelineState
from tdml.rpc import Duplex, NotYetError, RefusedError
from tdml.services.serving import BatchFrame
from tdml.serving.answers import SignedRequest
from tdml.wallet import Address

Stream = Duplex[BatchFrame, BatchFrame]

STALL_SECONDS = 10.0
"""A party that takes nothing of what is sent to it for so long is cut off."""


class BatchRelay:
    """For one line-up of one replica. Each stream is read in its own thread, a frame at a time.

    That thread also passes the frame on, and waits while the receiver is slow. So the relay holds
    one frame and one outbox for each party, and a slow party holds up no other replica.
    """

    def __init__(
        self, job: int, owner: Address, line_up: PipelineState, domain: Domain, limit_bytes: int
    ) -> None:
        self.line_up = line_up
        self._job, self._owner, self._domain, self._limit_bytes = job, owner, domain, limit_bytes
        self._owner_hop = len(line_up.trainers)
        self._lock, self._closed = threading.Lock(), False
        self._streams: dict[int, Stream] = {}
        """By stage, and after the last one the owner's."""
        self._highest: SignedRequest | None = None

    def tally(self) -> SignedRequest | None:
        """The owner's request with the highest total. It is checked here, off the batches' path."""
        signed, place = self._highest, (self._owner, self._job, self.line_up.index)
        return signed if signed and signed.is_from(*place, self._domain) else None

    def serve(self, caller: Address, stream: Stream) -> None:
        """For the owner or a stage, until the stream is cut. It replaces the caller's last one."""
        hop = self._owner_hop if caller == self._owner else self.line_up.trainers.index(caller)
        self._attach(hop, stream)
        try:
            while True:
                self._pass_on(hop, *stream.receive(limit_bytes=self._limit_bytes))
        finally:
            self._detach(hop, stream)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for stream in self._streams.values():
                stream.close()

    def _attach(self, hop: int, stream: Stream) -> None:
        with self._lock:
            if self._closed:
                raise NotYetError("This replica's seats have just changed.")
            self._drop(hop)
            self._streams[hop] = stream

    def _detach(self, hop: int, stream: Stream) -> None:
        with self._lock:
            if self._streams.get(hop) is stream:
                del self._streams[hop]  # left open, so that the caller hears why it has ended
                self._drop(self._owner_hop)

    def _drop(self, hop: int) -> None:
        """A stage's stream takes its batches with it. Cutting the owner's tells it so at once."""
        if stream := self._streams.pop(hop, None):
            stream.close()
            self._drop(self._owner_hop)

    def _pass_on(self, hop: int, frame: BatchFrame, payload: Bytes) -> None:
        self._check_route(hop, frame)
        if hop == self._owner_hop:
            self._note(frame.request)
        if self._send(frame.stage, frame, payload) or frame.stage == self._owner_hop:
            return
        refusal = f"stage {frame.stage} is not connected"
        refused = BatchFrame(frame.request, self._owner_hop, frame.answers, refusal)
        self._send(self._owner_hop, refused, b"")

    def _check_route(self, hop: int, frame: BatchFrame) -> None:
        if hop == self._owner_hop:
            if frame.stage or frame.answers or frame.refusal:
                raise RefusedError("The owner may send only requests, and to the first stage.")
        elif frame.stage not in (hop + 1, self._owner_hop) or len(frame.answers) > hop + 1:
            raise RefusedError("A stage may send only its answer, to the next one or the owner.")

    def _send(self, hop: int, frame: BatchFrame, payload: Bytes) -> bool:
        if stream := self._streams.get(hop):
            with suppress(TdmlError):
                stream.send(frame, payload, timeout=STALL_SECONDS)
                return True
        return False

    def _note(self, signed: SignedRequest) -> None:
        highest = self._highest
        if highest is None or signed.request.accepted_rows > highest.request.accepted_rows:
            self._highest = signed
