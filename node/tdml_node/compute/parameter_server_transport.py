"""A seat's messages in gradient mode, where a round goes on without the peers that leave."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tdml.core import TdmlError
from tdml.judging.context import RoundContext
from tdml.proof.trace import SILENCE, Envelope, Message
from tdml.protocol.state import Seat
from tdml.protocol.terms import Role
from tdml.rpc import Peer
from tdml.services import messages
from tdml_node.compute.relay_transport import RelayTransport
from tdml_node.runtime.provider import ProviderNode

_HEARTBEAT_SECONDS = 2.0
_MIN_SILENCE_SECONDS, _MAX_SILENCE_SECONDS = 10.0, 60.0


class ParameterServerTransport(RelayTransport):
    """Every seat at work sends each server a heartbeat, however long its step takes.

    Messages leave in the order sent, across all receivers: the servers' log relies on that.
    """

    restartable = False
    """A seat that restarts sits the attempt out, so nothing need be logged or synced."""

    def __init__(
        self, node: ProviderNode, context: RoundContext, seat: Seat, wanted: Callable[[], bool]
    ) -> None:
        super().__init__(node, context, seat, wanted)
        timeout = node.job(context.job).terms.round_timeout
        self._limit_seconds = min(max(timeout / 10, _MIN_SILENCE_SECONDS), _MAX_SILENCE_SECONDS)
        # A peer may still be fetching the model, so its first heartbeat gets longer.
        self._heard = dict.fromkeys(self._peers, time.monotonic() + timeout / 4)
        self._gone: set[int] = set()
        self._awaited_since: dict[int, tuple[int, float]] = {}
        self._refusing_since: dict[int, float] = {}
        for rank, peer in self._peers.items():
            if peer.role is Role.SERVER:
                self._start(partial(self._send_heartbeats, rank))

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        for sender, sequence in sequences.items():
            self._inbox.expect(sender)
            if self._awaited_since.get(sender, (None,))[0] != sequence:
                self._awaited_since[sender] = sequence, time.monotonic()

        def silent() -> list[int]:
            # What a peer sent before it went may still be on its way from the relay.
            waited = time.monotonic() - _MIN_SILENCE_SECONDS
            overdue = (sender for sender in sequences if self._awaited_since[sender][1] < waited)
            return [sender for sender in overdue if not self._reachable(sender)]

        self._wait(lambda: self._inbox.first_of(sequences) or silent())
        if key := self._inbox.first_of(sequences):
            return self._take(*key)
        sender = silent()[0]
        return Envelope(Message(sender, self._rank, sequences[sender], SILENCE), b"")

    def _send(self, message: Message, ciphertext: Sequence[bytes]) -> None:
        """A server that answers heartbeats and takes no message would hold up all the others."""
        remote = self._link.host(message.receiver) != self._seat.address
        if remote and not self._reachable(message.receiver):
            return
        try:
            super()._send(message, ciphertext)
        except TdmlError:
            since = self._refusing_since.setdefault(message.receiver, time.monotonic())
            if remote and time.monotonic() - since > self._limit_seconds:
                self._gone.add(message.receiver)
            raise
        self._refusing_since.pop(message.receiver, None)

    def _reachable(self, peer: int) -> bool:
        """Once false it stays so, because messages to the peer have been dropped since."""
        if time.monotonic() - self._heard[peer] > self._limit_seconds:
            self._gone.add(peer)
        return peer not in self._gone

    def _send_heartbeats(self, server: int) -> None:
        address = self._peers[server].address
        while self._wanted() and (server == self._rank or server not in self._gone):
            with contextlib.suppress(TdmlError):
                relay = self._node.relay_of(address)
                ages = (
                    relay.call(messages.HEARTBEAT, self._attempt, timeout=self._limit_seconds)
                    if isinstance(relay, Peer)
                    else relay.own_heartbeat(self._attempt)
                )
                for rank, peer in self._peers.items():
                    own_trainer = server == self._rank and peer.role is Role.TRAINER
                    age_seconds = ages.silent_seconds.get(peer.address)
                    if (rank == server or own_trainer) and age_seconds is not None:
                        self._heard[rank] = time.monotonic() - max(0, age_seconds)
            time.sleep(_HEARTBEAT_SECONDS)
