"""The transport of a stage that runs a finished round again, to make blobs that it has lost."""

import threading
from collections.abc import Callable, Mapping, Sequence

from tdml.core import AbandonedError, Bytes, FormatError, MissingBlobError
from tdml.judging.context import RoundContext
from tdml.proof.recording import StageTransport
from tdml.proof.trace import SILENCE, Delivery, Envelope, Message
from tdml.protocol.state import Seat
from tdml.services.job_vaults import work_name
from tdml.services.relay_frames import Parcel
from tdml_node.compute.relay_link import RelayLink
from tdml_node.runtime.provider import ProviderNode

_LOOK_UP_SECONDS = 1.0


class PlaybackTransport(StageTransport):
    """It gives the inputs that the trace lists, and asks for a lost one only when it is due.

    Its sender may be running the round again too, and need this stage's earlier messages for that.
    """

    def __init__(
        self,
        node: ProviderNode,
        context: RoundContext,
        seat: Seat,
        delivery: Delivery,
        wanted: Callable[[], bool],
    ) -> None:
        remote, self._wanted = node.remote(node.job(context.job)), wanted
        self._vault = remote.vaults[work_name(context.attempt)]
        self._limit_bytes = remote.blob_limit_bytes
        self._link = RelayLink(node, context, seat, wanted, on_message=self._restore)
        self._script = (envelope for leaf in delivery.leaves for envelope in leaf.received)
        self._lost: Message | None = None
        self._restored = threading.Event()

    def send(self, message: Message, payload: Sequence[Bytes] = ()) -> None:
        """It has been sent already, and only what the trace lists is ever sent again."""
        if payload:
            self._vault.put(payload)

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        if (envelope := next(self._script, None)) is None:
            raise AbandonedError("The round no longer runs as its trace says.")
        if (message := envelope.message).payload != SILENCE:
            try:
                self._vault.verify(message.payload)
            except MissingBlobError:
                self._fetch(message)
        return envelope

    def close(self) -> None:
        self._link.close()

    def _fetch(self, message: Message) -> None:
        self._lost, sequence = message, message.sequence
        self._restored.clear()
        self._link.ask(message.sender, sequence, sequence, sequence + 1)
        while not self._restored.wait(_LOOK_UP_SECONDS):
            if not self._wanted():
                raise AbandonedError("The round closed before a lost input came again.")

    def _restore(self, parcel: Parcel) -> None:
        if (message := parcel.envelope.message) != self._lost:
            raise FormatError(f"Stage {message.sender} has signed two messages with one number.")
        self._vault.ingest(message.payload, parcel.pieces, self._limit_bytes)
        self._restored.set()
