"""The side of a channel that makes calls."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, Self, TypeVar

import grpc

from tdml.core import Bytes, records
from tdml.rpc import credentials, framing
from tdml.rpc.duplex import Duplex, Outbox
from tdml.rpc.errors import PeerUnreachableError, UnauthenticatedError, UnknownMethodError
from tdml.rpc.idle_timeout import Watchdog
from tdml.rpc.legacy import LegacyCaller
from tdml.rpc.methods import Down, DuplexMethod, Method, Q, R, Up
from tdml.rpc.outgoing import EAGER_MESSAGES, OutgoingCall
from tdml.rpc.status import CALL_FAILURES, explain
from tdml.rpc.transport import Channel, open_channel
from tdml.wallet import Wallet

T = TypeVar("T")
_Metadata = tuple[tuple[str, str], ...]

_ATTEMPTS = 3


class Peer:
    """Another node, known by its certificate. Any number of threads can call it at once.

    A call to a peer that is down fails at once, and no call is ever run twice.
    With `scope`, calls go to the handlers that the listener has mounted under that name.
    """

    def __init__(self, wallet: Wallet, endpoint: str, certificate: bytes, scope: str = "") -> None:
        self.endpoint = endpoint
        self.closed = False
        self._wallet, self._certificate, self._scope = wallet, certificate, scope
        self._channel = open_channel(endpoint, certificate)
        self._watchdog = Watchdog()
        self._session: _Metadata | LegacyCaller | None = None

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

    def ping(self, *, timeout: float) -> None:
        """Raise unless the holder of the certificate answers, whatever its role or release."""
        self._sign_in(timeout)

    def call(self, method: Method[Q, R], request: Q, *, timeout: float) -> R:
        """The reply, within `timeout` seconds."""
        [message], started = framing.write(request), time.monotonic()

        def attempt(metadata: _Metadata) -> bytes:
            reply = self._unary(method.path, message, metadata, timeout, started)
            return framing.next_part(reply).record

        def legacy(caller: LegacyCaller) -> bytes:
            return caller.call(method.name, records.encode(request), timeout)

        return records.decode(self._signed_in(method.name, attempt, legacy, timeout), method.reply)

    def stream(
        self, method: Method[Q, R], request: Q, payload: Iterable[Bytes] = (), *, timeout: float
    ) -> tuple[R, Iterator[bytes]]:
        """The reply and its payload. `timeout` is the longest wait for one piece to move.

        `payload` is read once, partly from another thread. Reading the returned pieces can raise
        whatever the call can; dropping them cancels the rest.
        """
        rest = framing.write(request, payload)
        eager = list(islice(rest, EAGER_MESSAGES))

        def attempt(metadata: _Metadata) -> tuple[bytes, Iterator[bytes]]:
            if len(eager) == 1 and not method.downloads:
                replies = self._unary(method.path, eager[0], metadata, timeout, time.monotonic())
            else:
                replies = self._exchange(method, eager, rest, metadata, timeout)
            first = framing.next_part(replies)
            return first.record, framing.payload_of(first, replies)

        def legacy(caller: LegacyCaller) -> tuple[bytes, Iterator[bytes]]:
            first = framing.next_part(messages := chain(eager, rest))
            pieces = framing.payload_of(first, messages)
            return caller.stream(method.name, first.record, pieces, timeout)

        reply, pieces = self._signed_in(method.name, attempt, legacy, timeout)
        return records.decode(reply, method.reply), pieces

    def open(
        self, method: DuplexMethod[Q, Up, Down], request: Q, *, timeout: float
    ) -> Duplex[Up, Down]:
        """A standing call, which the caller must close. It raises what the handler raises."""
        [opening] = framing.write(request)

        def attempt(metadata: _Metadata) -> Duplex[Up, Down]:
            outbox, call = Outbox(), OutgoingCall(self.endpoint, self._watchdog, timeout)
            messages = chain([opening], outbox)
            call.start(lambda: self._channel.stream_stream(method.path)(messages, None, metadata))
            call.rpc.add_done_callback(lambda rpc: outbox.discard(self._failure_of(rpc, timeout)))
            if not _is_accepted(call):
                with call:
                    next(call.replies(), None)
                raise PeerUnreachableError(f"{self.endpoint} did not take the call up.")
            incoming = self._received(call.rpc, timeout)
            return Duplex(method.downstream, incoming, outbox, call.rpc.cancel, self._watchdog)

        def legacy(_: LegacyCaller) -> Duplex[Up, Down]:
            raise self._not_served(method.name)

        if isinstance(self._session, LegacyCaller):
            self._session = None  # it may have been upgraded since
        return self._signed_in(method.name, attempt, legacy, timeout)

    def _signed_in(
        self,
        name: str,
        attempt: Callable[[_Metadata], T],
        legacy: Callable[[LegacyCaller], T],
        timeout: float,
    ) -> T:
        """Make a call, again only if the listener says that it ran no handler for it."""
        for _ in range(_ATTEMPTS):
            session = self._session or self._sign_in(timeout)
            try:
                return legacy(session) if isinstance(session, LegacyCaller) else attempt(session)
            except UnauthenticatedError:
                self._session = None
            except UnknownMethodError:
                # The node may have gone back to the first release.
                if isinstance(session, LegacyCaller) or isinstance(self._sign_in(timeout), tuple):
                    raise self._not_served(name) from None
            except PeerUnreachableError:
                self._session = None  # the next connection needs another nonce
                raise
        raise PeerUnreachableError(f"{self.endpoint} keeps asking to sign in again. Try again.")

    def _sign_in(self, timeout: float) -> _Metadata | LegacyCaller:
        [message], path = framing.write(None), credentials.GET_NONCE.path
        session: _Metadata | LegacyCaller
        try:
            reply = framing.next_part(self._unary(path, message, (), timeout, time.monotonic()))
        except UnknownMethodError:  # which only the holder of the certificate can have said
            session = LegacyCaller(
                self._wallet, self.endpoint, self._certificate, self._scope, self._channel
            )
        else:
            nonce = records.decode(reply.record, credentials.Nonce).nonce
            credential = credentials.sign_in(self._wallet, self._certificate, nonce)
            session = (credentials.AUTHORIZATION, credential), (credentials.SCOPE, self._scope)
        self._session = session
        return session

    def _unary(
        self, path: str, message: bytes, metadata: _Metadata, timeout: float, started: float
    ) -> Iterator[bytes]:
        """With one message each way, gRPC needs no extra thread, and its own deadline serves."""
        try:
            send = self._channel.unary_unary(path)
            return iter([send(message, started + timeout - time.monotonic(), metadata) or b""])
        except CALL_FAILURES as error:
            raise explain(error, self.endpoint, timeout) from None

    def _exchange(
        self,
        method: Method[Q, R],
        eager: list[bytes],
        rest: Iterator[bytes],
        metadata: _Metadata,
        timeout: float,
    ) -> Iterator[bytes]:
        channel, path = self._channel, method.path
        with OutgoingCall(self.endpoint, self._watchdog, timeout) as call:
            if len(eager) == 1:
                call.start(lambda: channel.unary_stream(path)(eager[0], None, metadata))
            else:
                messages = call.upload(eager, rest)
                call.start(lambda: _uploading_stub(channel, method)(messages, None, metadata))
                if _is_accepted(call):
                    call.accept()
            yield from call.replies() if method.downloads else [call.wait(call.rpc.result) or b""]

    def _received(self, rpc: Iterator[bytes], timeout: float) -> Iterator[bytes]:
        try:
            yield from rpc
        except CALL_FAILURES as error:
            raise explain(error, self.endpoint, timeout) from None

    def _failure_of(self, rpc: Any, timeout: float) -> Exception | None:
        return None if rpc.code() is grpc.StatusCode.OK else explain(rpc, self.endpoint, timeout)

    def _not_served(self, name: str) -> UnknownMethodError:
        scoped = f"{self._scope}/{name}" if self._scope else name
        return UnknownMethodError(
            f"{self.endpoint} does not serve {scoped!r}. Check its role and its TDML release."
        )


def _uploading_stub(channel: Channel, method: Method[Q, R]) -> Callable[..., object]:
    if method.downloads:
        return channel.stream_stream(method.path)
    return channel.stream_unary(method.path).future


def _is_accepted(call: OutgoingCall) -> bool:
    return credentials.CALLER in dict(call.wait(call.rpc.initial_metadata) or ())
