"""The transport of a stage that runs a finished round again, to make blobs that it has lost."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tdml.core import AbandonedError, Bytes, FormatError, MissingBlobError
from tdml.core.retry import retry
from tdml.proof.recording import StageTransport
from tdml.proof.trace import SILENCE, Delivery, Envelope, Message
from tdml.rpc.errors import retry_while
from tdml.storage.vault import Vault
from tdml_node.compute.relay_link import RelayLink


class PlaybackTransport(StageTransport):
    """It gives the inputs that the trace lists, and asks for a lost one only when it is due.

    Its sender may be running the round again too, and need this stage's earlier messages for that.
    """

    def __init__(
        self, link: RelayLink, vault: Vault, delivery: Delivery, wanted: Callable[[], bool]
    ) -> None:
        self._link, self._vault, self._wanted = link, vault, wanted
        self._script = (envelope for leaf in delivery.leaves for envelope in leaf.received)

    def send(self, message: Message, payload: Sequence[Bytes] = ()) -> None:
        """It has been sent already, and only what the trace lists is ever sent again."""

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        if (envelope := next(self._script, None)) is None:
            raise AbandonedError("The round no longer runs as its trace says.")
        if (message := envelope.message).payload != SILENCE:
            try:
                self._vault.verify(message.payload)
            except MissingBlobError:
                self._link.note_damaged(message.sender, message.sequence)
                fetch = partial(self._link.fetch, message.sender, message.sequence, self._vault)
                retry(partial(retry_while, fetch, self._wanted), on=FormatError)
        return envelope
