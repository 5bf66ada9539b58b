"""Long-lived children that do a node's arithmetic, with pinned threads and a memory cap.

They are forked before the node opens its keystore. That contains a crash; it is no sandbox.
"""

import queue
import resource
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar, TypeVarTuple, cast

import psutil
import torch._dynamo  # noqa: F401  # the first optimizer imports it: let every worker share that

from tdml.errors import AbandonedError, TdmlError
from tdml.proof.executor import Executor, WorkerError
from tdml.proof.profile import detect_profile, pin_numerics
from tdml.proof.recording import StageTransport
from tdml.proof.trace import Envelope, Message
from tdml.units import format_bytes
from tdml_node.settings import NodeSettings
from tdml_node.workers.allocator import keep_freed_memory, release_freed_memory
from tdml_node.workers.forkserver import Child, ForkServer

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_LOOK_UP_SECONDS = 0.25
_IDLE_SECONDS = 10.0
_KEPT_BYTES = 256 * 2**20


class WorkerDiedError(WorkerError):
    """The process ended in mid-work."""


class Worker:
    """One child at a time, started on demand and replaced after a crash. For one thread at once."""

    def __init__(self, forks: ForkServer, settings: NodeSettings) -> None:
        self._forks, self._settings = forks, settings
        self._child: Child | None = None

    def call(
        self,
        function: Callable[..., T],
        *arguments: object,
        threads: int = 0,
        transport: StageTransport | None = None,
        wanted: Callable[[], bool] = lambda: True,
    ) -> T:
        """With `transport`, the function gets a stand-in for it as one more argument."""
        if self._child is None:
            # CUDA maps far more than it uses, so only the card itself can cap a GPU worker.
            cap = self._settings.memory_bytes if self._settings.device == "cpu" else None
            self._child = self._forks.start(f"{__name__}:serve", cap)
        line = self._child.connection
        try:
            line.send(
                (function, arguments, threads or self._settings.threads, transport is not None)
            )
            kind, value = _converse(line, transport, wanted)
        except (EOFError, OSError):
            self.close()
            raise WorkerDiedError("The worker process died.") from None
        except BaseException:
            self.close()
            raise
        if kind == "raise":
            raise value
        return cast(T, value)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()


def _converse(
    line: Connection, transport: StageTransport | None, wanted: Callable[[], bool]
) -> tuple[str, Any]:
    while True:
        while not line.poll(_LOOK_UP_SECONDS):
            if not wanted():
                raise AbandonedError("The round closed before the work was done.")
        kind, value = line.recv()
        if kind == "send" and transport:
            transport.send(value)
        elif kind == "receive" and transport:
            line.send(transport.receive_any(value))
        else:
            return kind, value


class ProcessPool(Executor):
    def __init__(self, forks: ForkServer, settings: NodeSettings) -> None:
        self._workers = [Worker(forks, settings) for _ in range(settings.workers)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # the warmest goes first
        for worker in self._workers:
            self._idle.put(worker)
        super().__init__(
            settings.device, self.run(detect_profile, settings.device, settings.threads)
        )

    def run(
        self, function: Callable[[*Arguments], T], *arguments: *Arguments, threads: int = 0
    ) -> T:
        with self.borrowed() as worker:
            try:
                return worker.call(function, *arguments, threads=threads)
            except WorkerDiedError:
                # Perhaps through no fault of the work, and a wage may hang on it.
                return worker.call(function, *arguments, threads=threads)

    @contextmanager
    def borrowed(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)


class _ParentTransport:
    def __init__(self, line: Connection) -> None:
        self._line = line

    def send(self, message: Message) -> None:
        self._line.send(("send", message))

    def receive(self, sender: int, sequence: int) -> Envelope:
        return self.receive_any({sender: sequence})

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        self._line.send(("receive", sequences))
        return cast(Envelope, self._line.recv())


def cap_memory(cap_bytes: int | None) -> None:
    if cap_bytes and (idle_bytes := getattr(psutil.Process().memory_info(), "data", 0)):
        resource.setrlimit(resource.RLIMIT_DATA, (idle_bytes + cap_bytes, resource.RLIM_INFINITY))
    # What is kept counts against the cap.
    keep_freed_memory(min(_KEPT_BYTES, cap_bytes // 8) if cap_bytes else _KEPT_BYTES)


def serve(line: Connection, cap_bytes: int | None) -> None:
    """A worker's whole life."""
    cap_memory(cap_bytes)
    while True:
        if not line.poll(_IDLE_SECONDS):
            release_freed_memory()
        function, arguments, threads, with_transport = line.recv()
        pin_numerics(threads)
        try:
            line.send(("return", function(*arguments, *[_ParentTransport(line)] * with_transport)))
        except TdmlError as error:
            line.send(("raise", error))
        except Exception as error:
            line.send(("raise", _explain(error, cap_bytes)))


def _explain(error: Exception, cap_bytes: int | None) -> WorkerError:
    if cap_bytes and (isinstance(error, MemoryError) or "allocate memory" in str(error)):
        return WorkerError(f"The work needs more than its memory cap of {format_bytes(cap_bytes)}.")
    return WorkerError.of(error)
