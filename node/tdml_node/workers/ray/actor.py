"""What runs on a Ray node: a fork server, whose children's pipes it passes on unread."""

import itertools
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import tdml
import tdml_node
from tdml.core import Digest, digest_of
from tdml_node.workers.forkserver import Child, ForkServer

LEASE_SECONDS = 60.0
"""An actor that is not renewed for so long ends, since Ray may not notice that its client has."""


def release_digest() -> Digest:
    """Of the installed source. Work travels as the names of functions, so all of it must agree."""
    files = []
    for package in (tdml, tdml_node):
        root = Path(package.__path__[0])
        for path in root.rglob("*.py"):
            files.append(f"{path.relative_to(root.parent)} {digest_of(path.read_bytes())}\n")
    return digest_of("".join(sorted(files)).encode())


class ForkServerActor:
    """Its methods run on many threads. It loads no PyTorch, and nothing of a job's."""

    def __init__(self, s3: bool) -> None:
        self._forks = ForkServer.spawn("tdml_node.daemons:preload", lazy=True, s3=s3)
        self._children: dict[int, Child] = {}
        self._numbers = itertools.count()
        self._renewed = threading.Event()
        threading.Thread(target=self._end_with_lease, daemon=True).start()

    def release(self) -> str:  # Ray pickles the annotations, and cannot do so with `Digest`
        return release_digest()

    def renew(self) -> None:
        self._renewed.set()

    def fork(self, target: str) -> int:
        number = next(self._numbers)
        self._children[number] = self._forks.fork_child(target)
        return number

    def send(self, child: int, message: bytes) -> None:
        with suppress(OSError):  # `receive` tells of its end
            self._children[child].connection.send_bytes(message)

    def receive(self, child: int, limit_bytes: int) -> bytes | None:
        """None once the child has ended, or has sent too much."""
        with suppress(EOFError, OSError):
            return self._children[child].connection.recv_bytes(limit_bytes)
        return None

    def kill(self, child: int) -> None:
        self._children[child].send_signal(signal.SIGKILL)

    def forget(self, child: int) -> None:
        """Call it once no `send` or `receive` of that child is under way."""
        self._children.pop(child).stop()

    def _end_with_lease(self) -> None:
        while self._renewed.wait(LEASE_SECONDS):
            self._renewed.clear()
        os._exit(1)  # and the fork server then kills its children
