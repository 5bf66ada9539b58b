"""A relay's answers to seats of the first release, which make one call for each message."""

from collections.abc import Iterable, Iterator
from functools import partial

from tdml.core import Bytes
from tdml.proof.trace import Envelope
from tdml.rpc.errors import NotYetError
from tdml.services import messages
from tdml.services.relay_frames import Parcel
from tdml.wallet import Address
from tdml_node.server.relay import Relay


def post(
    relay: Relay, caller: Address, request: messages.SendRequest, payload: Iterator[bytes]
) -> tuple[messages.Done, Iterable[Bytes]]:
    """Such a seat never sends a message again. Having no size, it waits on the disk."""
    rank, mailboxes = relay.admit(caller, request.attempt)
    mailboxes.put(rank, Parcel(request.envelope, None, payload))
    for _ in payload:
        pass
    return messages.Done(), ()


def collect(
    relay: Relay, caller: Address, request: messages.ReceiveRequest, payload: Iterator[bytes]
) -> tuple[Envelope, Iterable[Bytes]]:
    """Asking for a message shows that the receiver has stored those before it."""
    rank, mailboxes = relay.admit(caller, request.attempt)
    mailboxes.note_stored(request.sender, rank, request.sequence)
    find = partial(mailboxes.find, request.sender, rank, request.sequence)
    if not (parcel := mailboxes.wait(rank, find, messages.POLL_SECONDS)):
        raise NotYetError("That message has not come yet.")
    return parcel.envelope, parcel.pieces
