"""The side of a channel that answers calls."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import grpc

from tdml.core import Bytes, MissingBlobError, TdmlError, digest_of, records
from tdml.core.streams import regroup
from tdml.crypto.keys import Identity
from tdml.rpc import framing, limits
from tdml.rpc.errors import NotYetError, PeerUnreachableError, RefusedError
from tdml.rpc.framing import Method, Q, R
from tdml.rpc.idle_timeout import IdleTimeout, Watchdog
from tdml.rpc.nonces import Challenges, StaleChallengeError
from tdml.rpc.transport import open_server
from tdml.wallet import Address

logger = logging.getLogger(__name__)

_Guard = Callable[[], AbstractContextManager[None]]
_Route = Callable[[Address, bytes, Iterator[bytes]], tuple[Any, Iterable[Bytes]]]


class Listener:
    """Runs each call's handler in a thread of its own, once the caller has proved its address.

    Anyone can make an address: it is for the handler to refuse those that it does not know.
    Every handler runs inside `guard`, which may change the errors that it raises.
    """

    def __init__(self, identity: Identity, bind: str, guard: _Guard = nullcontext) -> None:
        self._identity, self._bind, self._guard = identity, bind, guard
        self._certificate_digest = digest_of(identity.certificate)
        self._routes: dict[str, _Route] = {}
        self._mounted: dict[str, Listener] = {"": self}
        self._challenges = Challenges()
        self._watchdog = Watchdog()
        self._lock = threading.Lock()
        self._calls: Counter[Address] = Counter()
        self._server: grpc.Server | None = None

    def serve(self, method: Method[Q, R], handler: Callable[[Address, Q], R]) -> None:
        self.serve_stream(method, lambda caller, request, _: (handler(caller, request), ()))

    def serve_stream(
        self,
        method: Method[Q, R],
        handler: Callable[[Address, Q, Iterator[bytes]], tuple[R, Iterable[Bytes]]],
    ) -> None:
        """A payload that is cut short raises `PeerUnreachableError` as the handler reads it."""
        if method.name in self._routes:
            raise ValueError(f"The method {method.name} already has a handler.")
        self._routes[method.name] = lambda caller, request, payload: handler(
            caller, records.decode(request, method.request), payload
        )

    def mount(self, scope: str, other: "Listener") -> None:
        """Answer the calls that name `scope` with the handlers of another, unstarted listener."""
        self._mounted[scope] = other

    def start(self) -> int:
        """Begin to answer, and return the port."""
        server, port = open_server(self._identity, self._bind)
        calls: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
        calls = {"Call": grpc.stream_stream_rpc_method_handler(self._answer)}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(framing.SERVICE, calls)]
        )
        server.start()
        self._server = server
        return port

    def stop(self, grace_seconds: float = 0) -> None:
        """Free the port, and cut off the calls that outlast the grace. Their handlers run on."""
        server, self._server = self._server, None
        if server is not None:
            server.stop(grace_seconds or None).wait()

    def call(self, method: Method[Q, R], request: Q, *, timeout: float) -> R:
        return self.stream(method, request, timeout=timeout)[0]

    def stream(
        self, method: Method[Q, R], request: Q, payload: Iterable[bytes] = (), *, timeout: float
    ) -> tuple[R, Iterable[Bytes]]:
        """As on a `Peer`, for a node that calls itself. With no network, nothing times out."""
        caller = self._identity.wallet.address
        return self._routes[method.name](caller, records.encode(request), iter(payload))

    def _answer(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        silence = IdleTimeout(limits.SILENCE_SECONDS)
        try:
            for message in self._run(messages, context):
                with self._watchdog.waiting(silence, context.cancel):
                    yield message
        except Exception as error:
            code, text = _status_of(error)
            context.set_code(code)
            context.set_details(
                text.encode(errors="replace")[: limits.MAX_REFUSAL_BYTES].decode(errors="ignore")
            )

    def _run(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        def receive(limit_seconds: float = limits.SILENCE_SECONDS) -> bytes:
            with self._watchdog.waiting(IdleTimeout(limit_seconds), context.cancel):
                try:
                    return next(messages)
                except (StopIteration, grpc.RpcError):
                    raise PeerUnreachableError("The caller went away in mid-call.") from None

        opening, attached = framing.detach(receive(limits.OPENING_SECONDS))
        proof, request = framing.read_opening(opening, self._certificate_digest)
        self._challenges.admit(proof.challenge, proof.nonce)
        scope, _, name = proof.method.rpartition(framing.SCOPE_END)
        if (meant := self._mounted.get(scope)) is None or name not in meant._routes:
            raise RefusedError(
                f"This node does not serve {proof.method!r}. Check its role and its TDML release."
            )
        with self._counting(proof.caller):
            if proof.has_payload:
                yield framing.MARK
            following = iter(receive, framing.MARK) if proof.has_payload else ()
            payload = chain([attached] if attached else [], following)
            with meant._guard():
                reply, pieces = meant._routes[name](proof.caller, request, payload)
            yield from chain([framing.encode_record(reply)], regroup(pieces))

    @contextmanager
    def _counting(self, caller: Address) -> Iterator[None]:
        with self._lock:
            if self._calls[caller] >= limits.MAX_CALLS_PER_CALLER:
                raise NotYetError(
                    f"{caller} already has {self._calls[caller]} calls in progress here, which is "
                    "the limit. Try again when one has ended."
                )
            self._calls[caller] += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls[caller] -= 1
                if not self._calls[caller]:
                    del self._calls[caller]


def _status_of(error: Exception) -> tuple[grpc.StatusCode, str]:
    match error:
        case StaleChallengeError():
            return grpc.StatusCode.UNAUTHENTICATED, error.challenge
        case MissingBlobError():
            return grpc.StatusCode.NOT_FOUND, str(error)
        case NotYetError():
            return grpc.StatusCode.FAILED_PRECONDITION, str(error)
        case TdmlError():
            return grpc.StatusCode.PERMISSION_DENIED, str(error)
    logger.error("A handler failed.", exc_info=error)
    return grpc.StatusCode.PERMISSION_DENIED, "The node failed on this call. Its log has the cause."
