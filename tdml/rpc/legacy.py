"""The wire format of the first release, spoken only with its nodes and clients.

Every call is one gRPC stream each way, at `PATH`. The caller sends an opening: its proof, a newline
and the request. If the proof announces a payload, the pieces follow, and then `MARK`. A payload of
one piece may instead follow the request, after another newline, in the same message.

The listener acknowledges a payload's opening with `MARK`. Then it sends the reply and the pieces
of its own payload, and ends with a gRPC status, which carries any refusal.

A proof signs the listener's certificate and challenge, the method, the request and a nonce.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Annotated, Any, TypeVar

import grpc
from msgspec import Meta
from msgspec.structs import replace

from tdml.core import Bytes, Digest, FormatError, Record, digest_of, records
from tdml.core.streams import regroup
from tdml.rpc.errors import (
    PeerUnreachableError,
    RefusedError,
    UnauthenticatedError,
)
from tdml.rpc.framing import encode_record
from tdml.rpc.idle_timeout import Watchdog
from tdml.rpc.incoming import IncomingCall, Slots
from tdml.rpc.limits import MAX_MESSAGE_BYTES, MAX_RECORD_BYTES
from tdml.rpc.outgoing import EAGER_MESSAGES, OutgoingCall
from tdml.rpc.status import CALL_FAILURES, explain, reporting
from tdml.rpc.transport import Channel
from tdml.wallet import Address, Wallet, recover

T = TypeVar("T")
Handler = Callable[[Address, bytes, Iterator[bytes]], tuple[object, Iterable[Bytes]]]

PATH = "/tdml.Node/Call"
MARK = b""
CHALLENGE_SECONDS = 60.0
MAX_NONCES_PER_CHALLENGE = 100_000
"""A listener renews its challenge at either limit, which bounds what it must remember."""

_PURPOSE = "call"
_ATTEMPTS = 3
_UNPROVEN = "The crowd that has proved no address"


class Proof(Record, frozen=True):
    caller: Address
    method: Annotated[str, Meta(max_length=200)]
    challenge: Annotated[str, Meta(max_length=32)]
    nonce: Annotated[bytes, Meta(min_length=16, max_length=16)]
    has_payload: bool = False
    signature: bytes = b""


class LegacyCaller:
    def __init__(
        self, wallet: Wallet, endpoint: str, certificate: bytes, scope: str, channel: Channel
    ) -> None:
        self._wallet, self._endpoint, self._channel = wallet, endpoint, channel
        self._listener = digest_of(certificate)
        # The first release has no scopes, and must refuse a call that is meant for one.
        self._prefix = f"{scope}/" if scope else ""
        self._watchdog = Watchdog()
        self._challenge = ""

    def call(self, method: str, request: bytes, timeout: float) -> bytes:
        deadline = time.monotonic() + timeout

        def attempt(opening: bytes) -> bytes:
            try:
                send = self._channel.unary_unary(PATH)
                return send(opening, timeout=deadline - time.monotonic()) or b""
            except CALL_FAILURES as error:
                raise explain(error, self._endpoint, timeout) from None

        return self._open(method, request, False, attempt)

    def stream(
        self, method: str, request: bytes, pieces: Iterator[bytes], timeout: float
    ) -> tuple[bytes, Iterator[bytes]]:
        rest = chain(pieces, [MARK])
        eager = list(islice(rest, EAGER_MESSAGES))
        has_payload = eager[-1] != MARK or len(eager[0]) > MAX_RECORD_BYTES - len(request)

        def exchange(opening: bytes) -> Iterator[bytes]:
            with OutgoingCall(self._endpoint, self._watchdog, timeout) as call:
                if has_payload:
                    messages = call.upload([opening, *eager], rest)
                    call.start(lambda: self._channel.stream_stream(PATH)(messages))
                else:
                    message = b"\n".join([opening, eager[0]]) if eager[0] else opening
                    call.start(lambda: self._channel.unary_stream(PATH)(message))
                yield from islice(call.replies(), has_payload, None)

        def attempt(opening: bytes) -> tuple[bytes, Iterator[bytes]]:
            replies = exchange(opening)
            return next(replies, b""), replies

        return self._open(method, request, has_payload, attempt)

    def _open(
        self, method: str, request: bytes, has_payload: bool, attempt: Callable[[bytes], T]
    ) -> T:
        name = self._prefix + method
        for _ in range(_ATTEMPTS):
            opening = write_opening(
                self._wallet, self._listener, name, request, self._challenge, has_payload
            )
            try:
                return attempt(opening)
            except UnauthenticatedError as stale:
                self._challenge = str(stale)[:32]
        raise PeerUnreachableError(f"{self._endpoint} keeps changing its challenge. Try again.")


class LegacyService(grpc.GenericRpcHandler):
    def __init__(
        self,
        certificate: bytes,
        find: Callable[[str], Handler | None],
        slots: Slots,
        watchdog: Watchdog,
    ) -> None:
        self._listener = digest_of(certificate)
        self._find, self._slots, self._watchdog = find, slots, watchdog
        self._challenges = Challenges()

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        if details.method != PATH:
            return None
        return grpc.stream_stream_rpc_method_handler(self._answer)

    def _answer(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        call = IncomingCall(messages, context, self._watchdog)
        with reporting(context):
            with self._slots.hold(_UNPROVEN):
                opening, attached = _detach(next(call))
            proof, request = read_opening(opening, self._listener)
            self._challenges.admit(proof.challenge, proof.nonce)
            if (handler := self._find(proof.method)) is None:
                raise RefusedError(
                    f"This node does not serve {proof.method!r}. "
                    "Check its role and its TDML release."
                )
            with self._slots.hold(proof.caller):
                yield from call.send([MARK] if proof.has_payload else [])
                following = iter(call.__next__, MARK) if proof.has_payload else ()
                payload = chain([attached] if attached else [], following)
                reply, pieces = handler(proof.caller, request, payload)
                yield from call.send(chain([encode_record(reply)], regroup(pieces)))


class Challenges:
    """A nonce is remembered for as long as its challenge is accepted. A restart forgets both."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._nonces: dict[str, set[bytes]] = {}
        self._renew(keep={})

    def admit(self, challenge: str, nonce: bytes) -> None:
        """The text of an `UnauthenticatedError` is the challenge to sign."""
        with self._lock:
            age_seconds = time.monotonic() - self._issued_at
            nonces = self._nonces[self._current]
            if age_seconds > CHALLENGE_SECONDS or self._admitted >= MAX_NONCES_PER_CHALLENGE:
                self._renew(keep={self._current: nonces})  # for calls that are on their way
            if challenge not in self._nonces:
                raise UnauthenticatedError(self._current)
            if nonce in self._nonces[challenge]:
                raise RefusedError("This call is a replay of an earlier one.")
            self._nonces[challenge].add(nonce)
            self._admitted += 1

    def _renew(self, keep: dict[str, set[bytes]]) -> None:
        self._current = secrets.token_hex(16)
        self._nonces = keep | {self._current: set()}
        self._issued_at = time.monotonic()
        self._admitted = 0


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


def _detach(message: bytes) -> tuple[bytes, bytes]:
    """A call's first message as its opening, and the piece attached to it. JSON has no newline."""
    end = message.find(b"\n", message.find(b"\n") + 1)
    return (message, b"") if end < 0 else (message[:end], message[end + 1 :])


def _signed_text(proof: Proof, listener: Digest, request: bytes) -> bytes:
    return records.encode((replace(proof, signature=b""), listener, digest_of(request)))
