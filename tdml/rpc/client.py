"""The side of a channel that makes calls."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from typing import Self, TypeVar

import grpc

from tdml.core import Bytes, MissingBlobError, digest_of, records
from tdml.core.streams import regroup
from tdml.core.text import printable
from tdml.rpc import framing, limits
from tdml.rpc.errors import NotYetError, PeerUnreachableError, RefusedError
from tdml.rpc.framing import Method, Q, R
from tdml.rpc.idle_timeout import IdleTimeout, Watchdog
from tdml.rpc.nonces import StaleChallengeError
from tdml.rpc.transport import open_channel
from tdml.wallet import Wallet

T = TypeVar("T")

_ATTEMPTS = 3
_EAGER_MESSAGES = 2


class Peer:
    """Another node, known by its certificate. Any number of threads can call it at once.

    A call to a peer that is down fails at once, and no call is ever run twice.
    With `scope`, calls go to the handlers that the listener has mounted under that name.
    """

    def __init__(self, wallet: Wallet, endpoint: str, certificate: bytes, scope: str = "") -> None:
        self.endpoint = endpoint
        self._prefix = scope + framing.SCOPE_END if scope else ""
        self.closed = False
        self._wallet = wallet
        self._listener = digest_of(certificate)
        self._channel = open_channel(endpoint, certificate)
        self._watchdog = Watchdog()
        self._challenge = ""

    def __repr__(self) -> str:
        return f"Peer({self.endpoint})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls in progress, and any later ones, raise `PeerUnreachableError`."""
        self.closed = True
        self._channel.close()

    def call(self, method: Method[Q, R], request: Q, *, timeout: float) -> R:
        """The reply, within `timeout` seconds."""
        deadline = time.monotonic() + timeout

        def attempt(opening: bytes) -> bytes:
            # The same stream on the wire; with one message each way, gRPC needs no extra thread.
            try:
                send: grpc.UnaryUnaryMultiCallable[bytes, bytes]
                send = self._channel.unary_unary(framing.PATH)
                return send(opening, timeout=deadline - time.monotonic()) or b""
            except (grpc.RpcError, ValueError) as error:
                raise _explain(error, self.endpoint, timeout) from None

        return records.decode(self._open(method, request, False, attempt), method.reply)

    def stream(
        self, method: Method[Q, R], request: Q, payload: Iterable[Bytes] = (), *, timeout: float
    ) -> tuple[R, Iterator[bytes]]:
        """The reply and its payload. `timeout` is the longest wait for one piece to move.

        `payload` is read once, partly from another thread. Reading the returned pieces can raise
        whatever the call can; dropping them cancels the rest.
        """
        messages = chain(regroup(payload), [framing.MARK])
        # These go out before the listener has accepted the opening, which saves a round trip,
        # so they are kept in case it has to be signed again.
        eager = list(islice(messages, _EAGER_MESSAGES))
        # Each message costs both sides several thread switches, so a lone piece joins the opening.
        room_bytes = limits.MAX_RECORD_BYTES - len(records.encode(request))
        has_payload = eager[-1] != framing.MARK or len(eager[0]) > max(0, room_bytes)

        def attempt(opening: bytes) -> tuple[bytes, Iterator[bytes]]:
            first = [opening, *eager] if has_payload else [framing.attach(opening, eager[0])]
            sender = _Sender(first, messages, timeout)
            replies = self._exchange(sender, has_payload)
            return next(replies, b""), replies

        reply, pieces = self._open(method, request, has_payload, attempt)
        return records.decode(reply, method.reply), pieces

    def _open(
        self, method: Method[Q, R], request: Q, has_payload: bool, attempt: Callable[[bytes], T]
    ) -> T:
        name, encoded = self._prefix + method.name, framing.encode_record(request)
        for _ in range(_ATTEMPTS):
            opening = framing.write_opening(
                self._wallet, self._listener, name, encoded, self._challenge, has_payload
            )
            try:
                return attempt(opening)
            except StaleChallengeError as stale:
                self._challenge = stale.challenge
        raise PeerUnreachableError(f"{self.endpoint} keeps changing its challenge. Try again.")

    def _exchange(self, sender: "_Sender", has_payload: bool) -> Iterator[bytes]:
        call = None
        opened = False
        try:
            if has_payload:
                send_all: grpc.StreamStreamMultiCallable[bytes, bytes]
                send_all = self._channel.stream_stream(framing.PATH)
                call = send_all(sender.messages())
            else:  # which needs no thread to send from
                send_one: grpc.UnaryStreamMultiCallable[bytes, bytes]
                send_one = self._channel.unary_stream(framing.PATH)
                call = send_one(next(sender.messages()))
            while True:
                with self._watchdog.waiting(sender.silence, call.cancel):
                    message = next(call, None)
                if message is None:
                    return
                if not opened:
                    opened = True
                    sender.accepted.set_result(call.cancel if has_payload else None)
                    if has_payload:
                        continue
                yield message
        except (grpc.RpcError, ValueError) as error:
            # gRPC raises the call itself, a cycle that would keep the caller's frames alive, and
            # with them a later attempt's reply, which is cancelled only when it is freed.
            error.__traceback__ = None
            if sender.failure is not None:
                raise sender.failure from None
            if sender.silence.expired:
                raise _too_slow(self.endpoint, sender.silence.limit_seconds) from None
            if opened and _is_stale(error):  # to sign again now could run the call twice
                raise RefusedError(f"{self.endpoint} disowned a call in progress.") from None
            raise _explain(error, self.endpoint, sender.silence.limit_seconds) from None
        finally:
            if not opened:
                sender.accepted.set_result(None)
            if call is not None:
                call.cancel()


class _Sender:
    """One attempt's outgoing messages, which gRPC reads from a thread of its own."""

    def __init__(self, eager: list[bytes], rest: Iterator[bytes], timeout: float) -> None:
        self.silence = IdleTimeout(timeout)
        self.accepted: Future[Callable[[], object] | None] = Future()
        self.failure: Exception | None = None
        self._eager = eager
        self._rest = rest

    def messages(self) -> Iterator[bytes]:
        """`accepted` gives the way to cancel the call, or None if no more should be sent."""
        for message in self._eager:
            yield message
            self.silence.reset()
        if (cancel := self.accepted.result()) is None:
            return
        try:
            while True:
                with self.silence.excused():
                    following = next(self._rest, None)
                if following is None:
                    return
                yield following
        except Exception as error:
            self.failure = error
            cancel()


def _explain(error: Exception, endpoint: str, timeout: float) -> Exception:
    if not isinstance(error, grpc.RpcError):
        return PeerUnreachableError(f"The channel to {endpoint} has been closed.")
    text = printable((error.details() or "")[: limits.MAX_REFUSAL_BYTES])
    match error.code():
        case grpc.StatusCode.UNAUTHENTICATED:
            return StaleChallengeError(text[:32])
        case grpc.StatusCode.PERMISSION_DENIED:
            return RefusedError(text)
        case grpc.StatusCode.NOT_FOUND:
            return MissingBlobError(text)
        case grpc.StatusCode.FAILED_PRECONDITION:
            return NotYetError(text)
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in text:
            return RefusedError(f"A message to or from {endpoint} is over the limit: {text}")
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return NotYetError(f"{endpoint} has all the calls that it can take. Try again shortly.")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return _too_slow(endpoint, timeout)
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return PeerUnreachableError(
            f"Whatever answers at {endpoint} does not hold the expected certificate. "
            "Check the endpoint that the node registered."
        )
    return PeerUnreachableError(f"Cannot reach {endpoint}: {text.rpartition('last error: ')[2]}")


def _is_stale(error: Exception) -> bool:
    return isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.UNAUTHENTICATED


def _too_slow(endpoint: str, timeout: float) -> PeerUnreachableError:
    return PeerUnreachableError(f"{endpoint} did not answer within {timeout:g} s.")
