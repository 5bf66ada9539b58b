"""What travels in a call. Every call is one gRPC stream each way, at `PATH`.

The caller sends an opening: its proof, a newline and the request. If the proof announces a
payload, the pieces follow, and then `MARK`, without which a cut payload could pass for a whole one.
A payload of one piece may instead follow the request, after another newline, in the same message.

The listener acknowledges a payload's opening with `MARK`. Then it sends the reply and the pieces
of its own payload, and ends with a gRPC status, which carries any refusal.
"""

import secrets
from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from tdml.core import Digest, FormatError, Record, digest_of, records
from tdml.rpc.errors import RefusedError
from tdml.rpc.limits import MAX_MESSAGE_BYTES, MAX_RECORD_BYTES
from tdml.wallet import Address, Wallet, recover

SERVICE = "tdml.Node"
PATH = f"/{SERVICE}/Call"
MARK = b""
SCOPE_END = "/"
"""In a proof, a method's name may follow a scope and this. The caller signs both."""

_PURPOSE = "call"

Q = TypeVar("Q")
R = TypeVar("R")


@dataclass(frozen=True)
class Method(Generic[Q, R]):
    name: str
    request: type[Q]
    reply: type[R]


class Proof(Record, frozen=True):
    caller: Address
    method: Annotated[str, Meta(max_length=200)]
    challenge: Annotated[str, Meta(max_length=32)]
    nonce: Annotated[bytes, Meta(min_length=16, max_length=16)]
    has_payload: bool = False
    signature: bytes = b""


def encode_record(record: object) -> bytes:
    data = records.encode(record)
    if len(data) > MAX_RECORD_BYTES:
        raise FormatError(
            f"This {type(record).__name__} takes {len(data):,} bytes, and a call carries a record "
            f"of at most {MAX_RECORD_BYTES:,}. Send the bulk of it as a payload or a blob."
        )
    return data


def write_opening(
    wallet: Wallet, listener: Digest, method: str, request: bytes, challenge: str, has_payload: bool
) -> bytes:
    """An opening that is good once, at the listener whose certificate has this digest."""
    proof = Proof(wallet.address, method, challenge, secrets.token_bytes(16), has_payload)
    signature = wallet.sign(_PURPOSE, _signed_text(proof, listener, request))
    return b"\n".join([records.encode(replace(proof, signature=signature)), request])


def read_opening(opening: bytes, listener: Digest) -> tuple[Proof, bytes]:
    """The proof and the encoded request, if the caller signed them. Freshness is checked apart."""
    head, _, request = opening.partition(b"\n")
    if len(head) > MAX_MESSAGE_BYTES - MAX_RECORD_BYTES or len(request) > MAX_RECORD_BYTES:
        raise FormatError(f"A request may take at most {MAX_RECORD_BYTES:,} bytes, after a proof.")
    proof = records.decode(head, Proof)
    if recover(_PURPOSE, _signed_text(proof, listener, request), proof.signature) != proof.caller:
        raise RefusedError(f"{proof.caller} did not sign this call for this node.")
    return proof, request


def attach(opening: bytes, piece: bytes) -> bytes:
    return b"\n".join([opening, piece]) if piece else opening


def detach(message: bytes) -> tuple[bytes, bytes]:
    """A call's first message as its opening, and the piece attached to it. JSON has no newline."""
    end = message.find(b"\n", message.find(b"\n") + 1)
    return (message, b"") if end < 0 else (message[:end], message[end + 1 :])


def _signed_text(proof: Proof, listener: Digest, request: bytes) -> bytes:
    return records.encode((replace(proof, signature=b""), listener, digest_of(request)))
