"""A seat's calls to the relays that carry its messages in one attempt."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable

from tdml.core import FormatError, MissingBlobError, TdmlError
from tdml.judging.context import RoundContext
from tdml.proof.trace import Envelope, Message
from tdml.protocol.state import Seat
from tdml.protocol.terms import Role
from tdml.rpc.errors import RefusedError
from tdml.services import messages
from tdml.services.job_vaults import work_name
from tdml.storage.vault import Vault
from tdml.wallet import Address
from tdml_node.runtime.provider import ProviderNode

_HURRIED_SECONDS = 0.1

_log = logging.getLogger(__name__)


class RelayLink:
    """It sends again whatever a relay has lost, for as long as that is `wanted`.

    `on_loss` is called when this node has lost its own copy too, and must not wait.
    """

    def __init__(
        self,
        node: ProviderNode,
        context: RoundContext,
        seat: Seat,
        wanted: Callable[[], bool],
        on_loss: Callable[[MissingBlobError], None],
    ) -> None:
        self._node, self._context, self._seat = node, context, seat
        self._wanted, self._on_loss = wanted, on_loss
        self._remote = node.remote(node.job(context.job))
        self._attempt = messages.AttemptId.of(context.job, context.attempt)
        self._scope, self._peers = context.scope(seat.pipeline), context.peers(seat)
        self._vault = self._remote.vaults[work_name(context.attempt)]
        self._sent: dict[Address, dict[tuple[int, int], Message]] = {}
        """By relay, and then by receiver and sequence number."""
        self._damaged: set[tuple[int, int]] = set()

    def send(self, message: Message) -> None:
        try:
            self._post(message)
        except MissingBlobError as error:
            if error.vault:  # it is not the relay's word
                self._on_loss(error)
            raise
        self.note_sent([message])

    def note_sent(self, sent: Iterable[Message]) -> None:
        for message in sent:
            if (host := self.host(message.receiver)) not in self._sent:
                self._sent[host] = {}
                threading.Thread(target=self._resend, args=(host,), daemon=True).start()
            self._sent[host][message.receiver, message.sequence] = message

    def note_damaged(self, sender: int, sequence: int) -> None:
        """The next `fetch` of that message has its sender asked for it again."""
        self._damaged.add((sender, sequence))

    def fetch(self, sender: int, sequence: int, vault: Vault) -> Envelope:
        damaged = (sender, sequence) in self._damaged
        self._damaged.discard((sender, sequence))
        request = messages.ReceiveRequest(self._attempt, sender, sequence, damaged)
        envelope, payload = self._node.relay_of(self._source(sender)).stream(
            messages.RECEIVE_MESSAGE, request, timeout=messages.CALL_SECONDS
        )
        rank, author = self._context.rank(self._seat), self._peers[sender].address
        expected = Message(sender, rank, sequence, envelope.message.payload)
        try:
            if envelope.message != expected or envelope.signer(self._scope) != author:
                raise FormatError(f"It relayed a message that stage {sender} did not sign.")
            vault.ingest(expected.payload, payload, self._remote.blob_limit_bytes)
        except FormatError:
            self.note_damaged(sender, sequence)
            raise
        return envelope

    def host(self, other: int) -> Address:
        """The server whose relay takes the messages for another seat: that seat, if it is one."""
        if self._peers[other].role is Role.SERVER:
            return self._peers[other].address
        pipelines = self._context.attempt.pipelines
        own = next(each.server or "" for each in pipelines if each.index == self._seat.pipeline)
        return self._seat.address if self._seat.role is Role.SERVER else own

    def _source(self, sender: int) -> Address:
        return self._seat.address if self._seat.role is Role.SERVER else self.host(sender)

    def _post(self, message: Message) -> None:
        envelope = Envelope.sign(message, self._scope, self._node.wallet)
        request = messages.SendRequest(self._attempt, envelope)
        payload = self._vault.ciphertext(message.payload)
        self._node.relay_of(self.host(message.receiver)).stream(
            messages.SEND_MESSAGE, request, payload, timeout=messages.CALL_SECONDS
        )

    def _resend(self, host: Address) -> None:
        hurry_until = 0.0
        while True:
            time.sleep(
                _HURRIED_SECONDS if time.monotonic() < hurry_until else messages.POLL_SECONDS
            )
            if not self._wanted():
                return
            try:
                awaited = self._node.relay_of(host).call(
                    messages.GET_AWAITED_MESSAGES, self._attempt, timeout=messages.CALL_SECONDS
                )
            except RefusedError:  # the attempt is over, or the server is of the first release
                return
            except TdmlError:
                continue
            for message in filter(None, map(self._sent[host].get, dict.fromkeys(awaited.messages))):
                hurry_until = time.monotonic() + 2 * messages.POLL_SECONDS  # more may be lost
                with contextlib.suppress(TdmlError):  # its receiver will ask again
                    self._send_again(message)

    def _send_again(self, message: Message) -> None:
        _log.info("Job %d: sending a message again, as the relay lacks it.", self._context.job)
        try:
            self._vault.verify(message.payload)
        except MissingBlobError as error:
            self._on_loss(error)
        else:
            self._post(message)
