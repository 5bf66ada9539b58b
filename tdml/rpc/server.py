"""The side of a channel that answers calls."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import grpc

from tdml.core import Bytes, records
from tdml.crypto.keys import Identity
from tdml.rpc import credentials, framing, legacy, limits
from tdml.rpc.duplex import Duplex, Outbox
from tdml.rpc.errors import RefusedError, StreamClosedError
from tdml.rpc.idle_timeout import Watchdog
from tdml.rpc.incoming import IncomingCall, Slots
from tdml.rpc.methods import Down, DuplexMethod, Method, Q, R, Up
from tdml.rpc.status import reporting
from tdml.rpc.transport import open_server
from tdml.wallet import Address

_Guard = Callable[[], AbstractContextManager[None]]
_Context = grpc.ServicerContext


class _Route(NamedTuple):
    method: Method[Any, Any] | DuplexMethod[Any, Any, Any]
    handler: Callable[[Address, Any, Any], Any]
    guard: _Guard

    def run(self, caller: Address, request: bytes, rest: object) -> Any:
        with self.guard():
            return self.handler(caller, records.decode(request, self.method.request), rest)


class Listener(grpc.GenericRpcHandler):
    """Runs each call's handler in a thread of its own, once the caller has proved its address.

    Anyone can make an address: it is for the handler to refuse those that it does not know.
    Every handler runs inside `guard`, which may change the errors that it raises.
    """

    def __init__(self, identity: Identity, bind: str, guard: _Guard = nullcontext) -> None:
        self._identity, self._bind, self._guard = identity, bind, guard
        self._routes: dict[str, _Route] = {}
        self._scopes = {"": self._routes}
        self._verifier = credentials.Verifier(identity.certificate)
        self._watchdog = Watchdog()
        self._calls = Slots(limits.MAX_CALLS, limits.MAX_CALLS_PER_CALLER)
        self._standing = Slots(limits.MAX_STANDING_CALLS, limits.MAX_STANDING_CALLS_PER_CALLER)
        self._server: grpc.Server | None = None

    def serve(self, method: Method[Q, R], handler: Callable[[Address, Q], R]) -> None:
        self._add(method, lambda caller, request, _: (handler(caller, request), ()))

    def serve_stream(
        self,
        method: Method[Q, R],
        handler: Callable[[Address, Q, Iterator[bytes]], tuple[R, Iterable[Bytes]]],
    ) -> None:
        """A payload that is cut short raises `PeerUnreachableError` as the handler reads it."""
        if not method.uploads and not method.downloads:
            raise ValueError(f"Give the method {method.name} uploads=True or downloads=True.")
        self._add(method, handler)

    def serve_duplex(
        self,
        method: DuplexMethod[Q, Up, Down],
        handler: Callable[[Address, Q, Duplex[Down, Up]], None],
    ) -> None:
        """The call lasts until the handler returns, and what it has sent has gone out."""
        self._add(method, handler)

    def mount(self, scope: str, other: "Listener") -> None:
        """Answer the calls that name `scope` with the handlers of another, unstarted listener."""
        self._scopes[scope] = other._routes

    def start(self) -> int:
        """Begin to answer, and return the port."""
        server, port = open_server(self._identity, self._bind)
        first_release = legacy.LegacyService(
            self._identity.certificate, self._short_route, self._calls, self._watchdog
        )
        server.add_generic_rpc_handlers([self, first_release])
        server.start()
        self._server = server
        return port

    def stop(self, grace_seconds: float = 0) -> None:
        """Free the port, and cut off the calls that outlast the grace. Their handlers run on."""
        server, self._server = self._server, None
        if server is not None:
            server.stop(grace_seconds or None).wait()

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        """For gRPC, which answers UNIMPLEMENTED where there is no handler.

        Every request is read as a stream, which is the same on the wire. For a unary one gRPC
        would wait without limit, and take in its body before the caller had proved anything.
        """
        if details.method == credentials.GET_NONCE.path:
            return grpc.stream_unary_rpc_method_handler(self._give_nonce)
        scope = str(dict(details.invocation_metadata).get(credentials.SCOPE, ""))
        if (route := self._scopes.get(scope, {}).get(details.method)) is None:
            return None
        if isinstance(route.method, DuplexMethod):
            answer = partial(self._answer_duplex, route, route.method.upstream)
            return grpc.stream_stream_rpc_method_handler(answer)
        if route.method.downloads:
            return grpc.stream_stream_rpc_method_handler(partial(self._answer_stream, route))
        return grpc.stream_unary_rpc_method_handler(partial(self._answer_unary, route))

    def _add(
        self, method: Method[Any, Any] | DuplexMethod[Any, Any, Any], handler: Callable[..., Any]
    ) -> None:
        if method.path in self._routes:
            raise ValueError(f"The method {method.name} already has a handler.")
        self._routes[method.path] = _Route(method, handler, self._guard)

    def _short_route(self, name: str) -> legacy.Handler | None:
        routes = [route for route in list(self._routes.values()) if route.method.name == name]
        return routes[0].run if routes and isinstance(routes[0].method, Method) else None

    def _give_nonce(self, _: Iterator[bytes], context: _Context) -> bytes:
        return next(framing.write(credentials.Nonce(self._verifier.nonce(context.peer()))))

    def _admit(
        self, call: IncomingCall, slots: Slots, held: ExitStack
    ) -> tuple[Address, framing.Part]:
        """The caller and its first message. Every call that reaches a handler passes here."""
        context = call.context
        authorization = dict(context.invocation_metadata()).get(credentials.AUTHORIZATION, "")
        caller = self._verifier.caller(str(authorization), context.peer())
        held.enter_context(slots.hold(caller))
        first = framing.next_part(call)
        if not first.last or slots is self._standing:
            context.send_initial_metadata(((credentials.CALLER, caller),))
        return caller, first

    def _run(self, route: _Route, call: IncomingCall, held: ExitStack) -> Iterator[bytes]:
        caller, first = self._admit(call, self._calls, held)
        uploads = isinstance(route.method, Method) and route.method.uploads
        if not uploads and (first.piece or not first.last):
            raise RefusedError(f"The method {route.method.name} takes no payload.")
        return framing.write(*route.run(caller, first.record, framing.payload_of(first, call)))

    def _answer_unary(self, route: _Route, messages: Iterator[bytes], context: _Context) -> bytes:
        call = IncomingCall(messages, context, self._watchdog)
        with reporting(context), ExitStack() as held:
            [reply] = self._run(route, call, held)
            # gRPC sends the reply after this returns, and a caller may be slow to take it.
            held.enter_context(call.waiting())
            _when_over(context, held.pop_all().close)
            return reply
        return b""

    def _answer_stream(
        self, route: _Route, messages: Iterator[bytes], context: _Context
    ) -> Iterator[bytes]:
        call = IncomingCall(messages, context, self._watchdog)
        with reporting(context), ExitStack() as held:
            yield from call.send(self._run(route, call, held))

    def _answer_duplex(
        self, route: _Route, upstream: type, messages: Iterator[bytes], context: _Context
    ) -> Iterator[bytes]:
        call, outbox = IncomingCall(messages, context, self._watchdog), Outbox()

        def run(held: ExitStack) -> None:
            _run_duplex(route, caller, first.record, stream, outbox)
            held.enter_context(call.waiting())
            _when_over(context, held.close)

        with reporting(context), ExitStack() as held:
            caller, first = self._admit(call, self._standing, held)
            incoming = _until_cancelled(messages)
            stream = Duplex[Any, Any](upstream, incoming, outbox, context.cancel, self._watchdog)
            _when_over(context, outbox.discard)
            threading.Thread(
                target=run, args=(held.pop_all(),), name="tdml-duplex", daemon=True
            ).start()
            yield from _drain(outbox)


def _run_duplex(
    route: _Route, caller: Address, request: bytes, stream: Duplex[Any, Any], outbox: Outbox
) -> None:
    try:
        route.run(caller, request, stream)
    except Exception as error:
        outbox.finish(error)
    outbox.finish()


def _drain(outbox: Outbox) -> Iterator[bytes]:
    """What a handler sends, and then what it raised, unless that was only the end of the call."""
    yield from outbox
    if outbox.ended and not isinstance(outbox.ended, StreamClosedError):
        raise outbox.ended


def _until_cancelled(messages: Iterator[bytes]) -> Iterator[bytes]:
    with suppress(grpc.RpcError):
        yield from messages


def _when_over(context: _Context, act: Callable[[], None]) -> None:
    if not context.add_callback(act):
        act()
