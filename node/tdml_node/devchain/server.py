"""Serves the chain as JSON-RPC over HTTP, with a thread for each connection."""

import contextlib
import logging
import signal
import socket
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from typing import Any

import msgspec

from tdml.errors import StorageError, TdmlError
from tdml.records import Record
from tdml_node.devchain.chain import Chain, FailedError
from tdml_node.devchain.database import Database
from tdml_node.devchain.methods import Methods
from tdml_node.devchain.transactions import RejectedError

MAX_REQUEST_BYTES = 1 << 20
MAX_BATCH_CALLS = 100
MAX_CONNECTIONS = 512

_MAX_BRACKETS = 4096
_IDLE_SECONDS = 120

_log = logging.getLogger(__name__)


class _Request(Record, frozen=True):
    method: str
    params: list[Any] | None = None
    id: int | str | None = None


def serve(folder: Path, host: str, port: int, ready: Callable[[str], None]) -> None:
    """Run the chain in `folder` until SIGTERM or Ctrl-C. Port 0 picks a free one.

    `ready` gets the URL once requests are taken. The caller keeps other processes off the folder.
    """
    database = Database(folder)
    methods = Methods(Chain(database))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_close, database, methods)
        try:
            server = cleanup.enter_context(_Server(host, port, methods))
        except (OSError, OverflowError) as error:
            raise TdmlError(
                f"Cannot listen on {host}:{port}: {error}. Choose another port, or 0 for any."
            ) from error
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            cleanup.callback(signal.signal, signal.SIGTERM, previous)
        shown = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        with contextlib.suppress(KeyboardInterrupt):
            ready(f"http://{f'[{shown}]' if ':' in shown else shown}:{server.server_address[1]}")
            server.serve_forever()


def _close(database: Database, methods: Methods) -> None:
    # The turn is never given back, so no request finds the database closed.
    methods.turn.acquire()
    database.close()


def _answer(methods: Methods, body: bytes) -> object:
    # py-evm lifts Python's recursion limit so far that deep nesting would overflow the C stack.
    if body.count(b"[") + body.count(b"{") > _MAX_BRACKETS:
        return _failure(None, -32600, f"request too large: over {_MAX_BRACKETS} lists and objects")
    try:
        parsed = msgspec.json.decode(body, type=_Request | list[_Request])
    except msgspec.ValidationError as error:
        return _failure(None, -32600, f"invalid request: {error}")
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _failure(None, -32700, "parse error: the body is not JSON")
    if isinstance(parsed, _Request):
        return _dispatch(methods, parsed)
    if not 0 < len(parsed) <= MAX_BATCH_CALLS:
        return _failure(None, -32600, f"a batch holds 1 to {MAX_BATCH_CALLS} calls")
    return [_dispatch(methods, request) for request in parsed]


def _dispatch(methods: Methods, request: _Request) -> object:
    method = methods.table.get(request.method)
    if method is None:
        return _failure(request.id, -32601, f"the method {request.method[:80]} does not exist")
    try:
        with methods.turn:
            return {"jsonrpc": "2.0", "id": request.id, "result": method(*request.params or ())}
    except FailedError as error:
        if error.outcome.reverted:
            return _failure(request.id, 3, str(error), data="0x" + error.outcome.output.hex())
        return _failure(request.id, -32000, str(error))
    except RejectedError as error:
        return _failure(request.id, -32000, str(error))
    except (TypeError, ValueError, KeyError) as error:
        return _failure(request.id, -32602, f"invalid params: {error}")
    except StorageError as error:
        _log.error("%s.", error)
        return _failure(request.id, -32603, str(error))
    except Exception as error:
        _log.exception("%s failed.", request.method)
        return _failure(request.id, -32603, f"internal error: {type(error).__name__}")


def _failure(request_id: int | str | None, code: int, message: str, **extra: str) -> object:
    error = {"code": code, "message": message, **extra}
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, host: str, port: int, methods: Methods) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.methods = methods
        self._places = threading.BoundedSemaphore(MAX_CONNECTIONS)
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own waits on a DNS lookup.

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # Clients may hang up at any time.
            _log.exception("A request failed.")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = _IDLE_SECONDS
    server: _Server

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or len(length) > 18:
            self._refuse(HTTPStatus.LENGTH_REQUIRED, "a request needs a Content-Length")
        elif int(length) > MAX_REQUEST_BYTES:
            self._refuse(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"request too large: {length} bytes, and the limit is {MAX_REQUEST_BYTES}",
            )
        elif not self.headers.get("Content-Type", "").startswith("application/json"):
            # A web page cannot send this type unasked, so none can drive the chain.
            self._refuse(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "send Content-Type: application/json")
        else:
            self._reply(HTTPStatus.OK, _answer(self.server.methods, self.rfile.read(int(length))))

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug(format, *args)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self.close_connection = True
        self._reply(status, _failure(None, -32600, message))

    def _reply(self, status: HTTPStatus, answer: object) -> None:
        body = msgspec.json.encode(answer)
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n"
        ) + ("Connection: close\r\n\r\n" if self.close_connection else "\r\n")
        self.wfile.write(head.encode() + body)
