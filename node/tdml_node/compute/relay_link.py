"""A seat's signed messages in one attempt, and the relays that carry them."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tdml.core import AbandonedError, Bytes, FormatError, MissingBlobError
from tdml.crypto.encryption import encrypted_size
from tdml.judging.context import RoundContext
from tdml.proof.trace import Envelope, Message
from tdml.protocol.state import Seat
from tdml.protocol.terms import Role
from tdml.services import messages
from tdml.services.job_vaults import work_name
from tdml.services.relay_frames import Parcel
from tdml.wallet import Address
from tdml_node.compute.relay_stream import RelayStream
from tdml_node.runtime.provider import ProviderNode

_log = logging.getLogger(__name__)


class RelayLink:
    """It keeps one stream to each relay that it needs, for as long as that is `wanted`.

    `on_message` is given each message that was asked for, once its signature is checked, and must
    check its payload. `on_loss` is called when a relay lacks a message of which this node has lost
    its own copy too, and must not wait. `flush` returns once all that was sent is on the disk.
    """

    def __init__(
        self,
        node: ProviderNode,
        context: RoundContext,
        seat: Seat,
        wanted: Callable[[], bool],
        on_loss: Callable[[MissingBlobError], None] = lambda _: None,
        on_message: Callable[[Parcel], None] = lambda _: None,
        flush: Callable[[], None] = lambda: None,
    ) -> None:
        self._node, self._context, self._seat = node, context, seat
        self._wanted, self._on_loss, self._on_message = wanted, on_loss, on_message
        self._flush = flush
        remote = node.remote(node.job(context.job))
        self.attempt = messages.AttemptId.of(context.job, context.attempt)
        self.limit_bytes = encrypted_size(remote.blob_limit_bytes)
        self._scope, self._peers = context.scope(seat.pipeline), context.peers(seat)
        self._rank, self._vault = context.rank(seat), remote.vaults[work_name(context.attempt)]
        self._ordered = len(set(map(self.host, self._peers))) > 1
        self._lock, self._closed = threading.Lock(), False
        self._streams: dict[Address, RelayStream] = {}
        self._sent: dict[tuple[int, int], Message] = {}
        """By receiver and sequence number."""

    def send(self, message: Message, ciphertext: Sequence[Bytes] = ()) -> None:
        """Without `ciphertext`, from the disk. Of several relays, each has it before the next."""
        host = self.host(message.receiver)
        stream, parcel = self._stream(host), self._parcel(message, ciphertext)
        self._sent[message.receiver, message.sequence] = message
        try:
            stream.send(parcel, confirm=self._ordered and host != self._seat.address)
        except MissingBlobError as error:
            self._note_loss(error)
            raise

    def offer(self, sent: Iterable[Message]) -> None:
        """In place of `send`, for messages that have gone and may be asked for again."""
        self._sent.update({(each.receiver, each.sequence): each for each in sent})
        for host in {self.host(receiver) for receiver, _ in self._sent}:
            self._stream(host)

    def ask(self, sender: int, first: int, stored: int, stop: int) -> None:
        """For a sender's messages from `first` and before `stop`. Those before `stored` can go."""
        own = self._seat.role is Role.SERVER
        self._stream(self._seat.address if own else self.host(sender)).ask(
            sender, first, stored, stop
        )

    def flush(self) -> None:
        for stream in list(self._streams.values()):
            stream.flush()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for stream in self._streams.values():
            stream.close()

    def host(self, other: int) -> Address:
        """The server whose relay takes the messages for another seat: that seat, if it is one."""
        if self._peers[other].role is Role.SERVER:
            return self._peers[other].address
        pipelines = self._context.attempt.pipelines
        own = next(each.server or "" for each in pipelines if each.index == self._seat.pipeline)
        return self._seat.address if self._seat.role is Role.SERVER else own

    def wanted(self) -> bool:
        return self._wanted()

    def accept(self, parcel: Parcel) -> None:
        message, signer = parcel.envelope.message, parcel.envelope.signer(self._scope)
        if message.receiver != self._rank or signer != self._peers[message.sender].address:
            raise FormatError(f"It was relayed, and stage {message.sender} did not sign it.")
        self._on_message(parcel)

    def recall(self, receiver: int, sequence: int) -> Parcel | None:
        if (message := self._sent.get((receiver, sequence))) is None:
            return None
        _log.info("Job %d: sending a message again, as the relay lacks it.", self._context.job)
        return self._parcel(message, (), checked=True)

    def _parcel(
        self, message: Message, ciphertext: Sequence[Bytes], *, checked: bool = False
    ) -> Parcel:
        envelope = Envelope.sign(message, self._scope, self._node.wallet)
        if ciphertext:
            return Parcel(envelope, sum(map(len, ciphertext)), ciphertext)
        self._flush()
        try:
            size_bytes = (self._vault.verify if checked else self._vault.size)(message.payload)
        except MissingBlobError as error:
            self._note_loss(error)
            raise
        return Parcel(envelope, encrypted_size(size_bytes), self._vault.ciphertext(message.payload))

    def _note_loss(self, error: MissingBlobError) -> None:
        if error.vault:  # it is not the relay's word
            self._on_loss(error)

    def _stream(self, host: Address) -> RelayStream:
        with self._lock:
            if self._closed:
                raise AbandonedError("The work has ended.")
            if host not in self._streams:
                sent = {n: last + 1 for n, last in sorted(self._sent) if self.host(n) == host}
                self._streams[host] = RelayStream(self, partial(self._node.relay_of, host), sent)
            return self._streams[host]
