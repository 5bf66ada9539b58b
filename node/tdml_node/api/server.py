"""Runs the indexer and the web server, and stops them in order."""

import asyncio
import contextlib
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path

import filelock
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from tdml.chain.connection import Connection
from tdml.core import StorageError, TdmlError
from tdml.core.listeners import listen, url_of
from tdml.wallet import parse_address
from tdml_node.api.app import build_app
from tdml_node.api.feed import Feed
from tdml_node.api.indexer import Indexer
from tdml_node.api.store import EventStore

_GRACE_SECONDS = 2


def serve(
    rpc_url: str,
    contract: str,
    folder: Path,
    host: str,
    port: int,
    ready: Callable[[str], None],
    *,
    confirmations: int | None = None,
) -> None:
    """Serve the API and dashboard until SIGTERM or Ctrl-C. Port 0 picks a free one.

    The index lives in `folder`. `ready` gets the URL once requests are taken, which may be before
    the index has caught up: /healthz says when it has.
    """
    if confirmations is not None and confirmations < 0:
        raise TdmlError(
            f"Confirmations count blocks, so {confirmations} cannot be. Give 0 or more."
        )
    connection, address = Connection(rpc_url), parse_address(contract)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has stopped, and a stop is no failure.
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            cleanup.callback(signal.signal, signal.SIGTERM, previous)
        listener = cleanup.enter_context(listen(host, port))
        cleanup.callback(_lock(folder).release)
        store = cleanup.enter_context(contextlib.closing(EventStore(folder)))
        indexer = Indexer(connection, address, store, confirmations)
        cleanup.callback(indexer.stop)
        indexer.start()
        url = url_of(host, listener)
        _Server(indexer, lambda: ready(url)).run([listener])


def _attending(app: ASGIApp, indexer: Indexer) -> ASGIApp:
    """Each block is read while someone asks for data. Health checks and scrapes do not count."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        if "/v1/" in scope["path"]:
            indexer.attend()
        await app(scope, receive, send)

    return respond


class _Server(uvicorn.Server):
    def __init__(self, indexer: Indexer, ready: Callable[[], None]) -> None:
        self._indexer, self._feed, self._ready = indexer, Feed(indexer), ready
        super().__init__(
            uvicorn.Config(
                _attending(build_app(indexer, self._feed), indexer),
                log_config=None,
                log_level="warning",
                access_log=False,
                server_header=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()

        def wake() -> None:
            if self._feed.streams:
                with contextlib.suppress(RuntimeError):  # The loop closes before the indexer stops.
                    loop.call_soon_threadsafe(self._feed.wake)

        self._indexer.on_change = wake
        await super().startup(sockets)
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._feed.close()
        await super().shutdown(sockets)


def _lock(folder: Path) -> filelock.BaseFileLock:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / "index.lock")
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise TdmlError(f"Another API uses {folder}. Stop it, or choose another folder.") from None
    except OSError as error:
        raise StorageError(f"Cannot use {folder}: {error.strerror}. Choose another.") from error
    return lock
