"""A daemon's end of its connection to Ray, and the fork servers that it leases there."""

import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any
from urllib.parse import urlsplit

from tdml.core import TdmlError
from tdml_node.workers.forkserver import Child, ForkServer
from tdml_node.workers.ray.requests import (
    Fork,
    Lease,
    ListNodes,
    RayError,
    RayNode,
    Request,
    read_answer,
)

DEFAULT_PORT = 10001
_DIAL_SECONDS, _LIST_SECONDS, _STOP_SECONDS = 10, 30, 10
_START_SECONDS = 90
_FORK_SECONDS = 300
"""A node's first child waits for PyTorch to load. A node that is lost ends the wait sooner."""
_CLIENT_SETTINGS = {
    "RAY_CLIENT_RECONNECT_GRACE_PERIOD": "0",  # or old actors would keep the new ones' CPUs
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # it uploads the working folder, where a key may lie
}


def parse_address(address: str) -> tuple[str, int]:
    """The host and port, once it is clear that Ray is installed."""
    try:
        url = urlsplit(address)
        host, port = url.hostname, DEFAULT_PORT if url.port is None else url.port
        if url.scheme != "ray" or not (host and port) or url.username or url.path.strip("/"):
            raise ValueError
    except ValueError:
        raise TdmlError(
            "--executor takes the Ray Client address of a cluster's head, such as "
            f"ray://10.0.0.1:{DEFAULT_PORT}."
        ) from None
    if not find_spec("ray"):
        raise TdmlError("--executor needs Ray, which TDML's `ray` extra installs.")
    return host, port


class RayConnection:
    """Safe to use from many threads. Every failure is a `RayError`, and none mends by itself."""

    def __init__(self, address: str) -> None:
        host, port = parse_address(address)
        try:  # Ray itself would try for half a minute
            socket.create_connection((host, port), _DIAL_SECONDS).close()
        except OSError as error:
            raise RayError(error.strerror or str(error)) from None
        own = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        self._lock = threading.Lock()
        with ExitStack() as stack:
            forks = ForkServer.spawn(environment=own | _CLIENT_SETTINGS)
            stack.enter_context(closing(forks))
            dialled = f"ray://[{host}]:{port}" if ":" in host else f"ray://{host}:{port}"
            client = forks.start("tdml_node.workers.ray.client:serve", dialled)
            self._control = stack.enter_context(client.connection)
            read_answer(self._control, None, _START_SECONDS, "no Ray Client server answers")
            self._forks = forks
            stack.pop_all()

    def nodes(self) -> list[RayNode]:
        pipe, nodes = self.ask(ListNodes(), list[RayNode], _LIST_SECONDS, "the head is silent")
        pipe.close()
        return nodes or []

    def lease(
        self, node: RayNode, *, cpus: int, cards: int, memory_bytes: int, children: int, s3: bool
    ) -> "RemoteForks":
        lease = Lease(secrets.token_hex(8), node.id, cpus, cards, memory_bytes, children, s3)
        busy = "other work holds the CPUs, cards or memory that the workers need"
        return RemoteForks(self, lease.name, *self.ask(lease, str, _START_SECONDS, busy))

    def ask(
        self, request: Request, kind: Any, seconds: float, silence: str
    ) -> tuple[Connection, Any]:
        """The request's own pipe, and the answer that came on it."""
        ours, theirs = Pipe()
        with self._lock, theirs, suppress(OSError):  # which `read_answer` then reports
            self._control.send(request)
            send_handle(self._control, theirs.fileno(), 0)
        try:
            return ours, read_answer(ours, kind, seconds, silence)
        except BaseException:
            ours.close()
            raise

    def close(self) -> None:
        """Every pipe ends with it, and Ray then ends its actors."""
        self._forks.close()
        with self._lock:
            self._control.close()


class RemoteForks:
    """A fork server on a Ray node."""

    def __init__(self, connection: RayConnection, name: str, lease: Connection, release: str):
        self._connection, self._name, self._lease = connection, name, lease
        self._lock = threading.Lock()
        self.release = release

    @property
    def alive(self) -> bool:
        with self._lock:
            return not self._lease.closed and not self._lease.poll()

    def start(self, target: str, *arguments: object) -> Child:
        from tdml_node.workers.replies import MAX_REPLY_BYTES  # which loads PyTorch

        fork = Fork(self._name, target, MAX_REPLY_BYTES)
        pipe, _ = self._connection.ask(fork, None, _FORK_SECONDS, "its workers do not start")
        with suppress(OSError):  # the child's silence tells
            pipe.send(arguments)
        return _RemoteChild(pipe)

    def close(self) -> None:
        with self._lock:
            self._lease.close()


class _RemoteChild(Child):
    def __init__(self, connection: Connection) -> None:
        self.pid, self.connection, self._process = 0, connection, None

    def stop(self, grace_seconds: float = 0) -> None:
        """The client kills a child whose pipe ends, and hangs up when it is gone."""
        pipe, give_up = self.connection, time.monotonic() + _STOP_SECONDS
        with suppress(OSError), pipe, socket.socket(fileno=os.dup(pipe.fileno())) as end:
            end.shutdown(socket.SHUT_WR)
            while pipe.poll(give_up - time.monotonic()) and end.recv(2**20):
                pass
