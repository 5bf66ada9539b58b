"""Long-lived children that do a node's arithmetic, with pinned threads and a memory cap.

They hold neither the wallet's key nor its password. That contains a crash; it is no sandbox.
"""

import queue
import resource
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar, TypeVarTuple, cast

from tdml.arithmetic.portable.kernel import allow_compiled
from tdml.core import AbandonedError, Bytes, TdmlError
from tdml.core.retry import retry
from tdml.core.units import format_bytes
from tdml.proof import executor
from tdml.proof.kept import drop_kept
from tdml.proof.profile import Profile, detect_profile, pin_numerics
from tdml.proof.recording import StageTransport
from tdml.proof.trace import Envelope, Message
from tdml_node.settings import NodeSettings
from tdml_node.workers import cards, compiling, hardware, payloads, replies
from tdml_node.workers.allocator import keep_freed_memory, release_freed_memory
from tdml_node.workers.forkserver import Child, Forks

T = TypeVar("T")
Args = TypeVarTuple("Args")

MAX_CRASHES = 4
"""Work that kills this many workers in a row, each of which started well, is itself the cause."""
_LOOK_UP_SECONDS = 0.25
_IDLE_SECONDS = 10.0
_UNUSED_SECONDS = 600.0
"""After so long without a call, a worker drops the model that it keeps loaded."""
_KEPT_BYTES = 256 * 2**20
_COMPILER_BYTES = 192 * 2**20
"""What numba takes once it is loaded. It is no part of the work, for which the cap is meant."""


class Worker:
    """One child at a time, started on demand and replaced after a crash. For one thread at once."""

    def __init__(self, forks: Forks, settings: NodeSettings) -> None:
        self._forks, self._settings = forks, settings
        self._child: Child | None = None
        self._crashed = False

    def call(
        self,
        function: Callable[..., T],
        *arguments: object,
        threads: int = 0,
        transport: StageTransport | None = None,
        wanted: Callable[[], bool] = lambda: True,
    ) -> T:
        """With `transport`, the function gets a stand-in for it as one more argument."""
        returns, threads = replies.return_type(function), threads or self._settings.threads
        started = self._child is not None
        try:
            if self._child is None:
                target, device = f"{__name__}:serve", self._settings.device
                self._child = start_worker(self._forks, self._settings, target, device)
                payloads.widen(self._child.connection)
                greeting = _converse(self._child.connection, None, None, wanted)
                if isinstance(greeting, replies.Raised):
                    raise executor.WorkerStartError(greeting.text)
            pipe, started = self._child.connection, True
            call = self._wrap(function), arguments, threads, transport is not None
            # A compiled loop may be what crashed, and the definition gives the same bits.
            pipe.send((*call, self._forks in compiling.compiled and not self._crashed))
            reply = _converse(pipe, returns, transport, wanted)
        except (EOFError, OSError):
            self.close()
            self._crashed = True
            kind = executor.WorkerDiedError if started else executor.WorkerStartError
            raise kind("The worker process died.") from None
        except BaseException:
            self.close()
            raise
        self._crashed = False
        if reply.last:
            self.close()
        if isinstance(reply, replies.Raised):
            raise reply.error()
        return cast(T, reply.value)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()

    def _wrap(self, function: Callable[..., T]) -> Callable[..., T]:
        return function


def start_worker(forks: Forks, settings: NodeSettings, target: str, *rest: object) -> Child:
    # CUDA maps far more than it uses, so only the card itself can cap a GPU worker.
    cap_bytes = settings.memory_bytes if settings.device == "cpu" else None
    try:
        return forks.start(target, cap_bytes, *rest)
    except TdmlError as error:
        raise executor.WorkerStartError(str(error)) from error


def retry_crashes(call: Callable[[], T]) -> T:
    """A crash may be no fault of the work, and a wage may hang on it."""
    return retry(
        call,
        on=executor.WorkerDiedError,
        stop_if=lambda error: isinstance(error, executor.WorkerStartError),
        attempts=MAX_CRASHES,
        pause_seconds=0.5,
        max_pause_seconds=2,
    )


def _converse(
    pipe: Connection, returns: Any, transport: StageTransport | None, wanted: Callable[[], bool]
) -> replies.Returned[Any] | replies.Raised:
    while True:
        while not pipe.poll(_LOOK_UP_SECONDS):
            if not wanted():
                raise AbandonedError("The round closed before the work was done.")
        reply = replies.read_reply(pipe, returns)
        if isinstance(reply, replies.Returned | replies.Raised):
            return reply
        if transport is None:
            raise executor.WorkerDiedError(
                "The worker was ended for using a transport that it lacks."
            )
        if isinstance(reply, replies.Sent):
            payload = payloads.read_payload(pipe, reply.payload_bytes)
            transport.send(reply.message, [payload] if payload else [])
        elif isinstance(reply, replies.Progressed):
            transport.note_progress(reply.segments)
        else:
            envelope = transport.receive_any(reply.sequences)
            payload = transport.take_payload() or bytearray()
            pipe.send((envelope, len(payload)))
            payloads.write_payload(pipe, [payload])


class ProcessPool(executor.Executor):
    def __init__(self, forks: Forks, settings: NodeSettings) -> None:
        self._workers = [Worker(forks, settings) for _ in range(settings.workers)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # the warmest goes first
        for worker in self._workers:
            self._idle.put(worker)
        super().__init__(
            settings.device, self.run(detect_profile, settings.device, settings.threads)
        )

    @property
    def workers(self) -> int:
        return len(self._workers)

    def run(
        self, function: Callable[[*Args], T], *arguments: *Args, profile: Profile | None = None
    ) -> T:
        return self.run_while(lambda: True, function, *arguments, profile=profile)

    def run_while(
        self,
        wanted: Callable[[], bool],
        function: Callable[[*Args], T],
        *arguments: *Args,
        profile: Profile | None = None,
    ) -> T:
        """As `run`, but the worker is ended, with `AbandonedError`, once it is not wanted."""
        threads = profile.threads if profile else 0
        with self.borrowed() as worker:
            call = partial(worker.call, function, *arguments, threads=threads, wanted=wanted)
            return retry_crashes(call)

    @contextmanager
    def borrowed(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)


class DaemonTransport:
    """In a worker, it stands for the transport that the daemon holds."""

    max_payload_bytes = payloads.MAX_PAYLOAD_BYTES

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._last_sent = pipe, ""
        self._payload: bytearray | None = None

    def send(self, message: Message, payload: Sequence[Bytes] = ()) -> None:
        if message.payload == self._last_sent:  # as when a server answers all its trainers
            payload = ()
        self._last_sent = message.payload
        replies.send_reply(self._pipe, replies.Sent(message, sum(map(len, payload))))
        payloads.write_payload(self._pipe, payload)

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        replies.send_reply(self._pipe, replies.Awaited(dict(sequences)))
        envelope, size_bytes = self._pipe.recv()
        self._payload = payloads.read_payload(self._pipe, size_bytes) or None
        return cast(Envelope, envelope)

    def take_payload(self) -> bytearray | None:
        payload, self._payload = self._payload, None
        return payload

    def note_progress(self, segments: int) -> None:
        replies.send_reply(self._pipe, replies.Progressed(segments))


def cap_memory(cap_bytes: int | None) -> None:
    if cap_bytes and (idle_bytes := hardware.data_bytes()):
        resource.setrlimit(resource.RLIMIT_DATA, (idle_bytes + cap_bytes, resource.RLIM_INFINITY))
    # What is kept counts against the cap.
    keep_freed_memory(min(_KEPT_BYTES, cap_bytes // 8) if cap_bytes else _KEPT_BYTES)


def _raise_cap(extra_bytes: int) -> None:
    cap_bytes, most = resource.getrlimit(resource.RLIMIT_DATA)
    if cap_bytes != resource.RLIM_INFINITY and most == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes + extra_bytes, most))


def serve(pipe: Connection, cap_bytes: int | None, device: str) -> None:
    """A worker's whole life."""
    cap_memory(cap_bytes)
    payloads.widen(pipe)
    if cause := cards.why_unusable(device):
        return replies.send_reply(pipe, replies.Raised.of(TdmlError(cause)))
    replies.send_reply(pipe, replies.Returned(None))  # from here on, a crash may be the work's
    has_room = False
    while True:
        _tidy_while_idle(pipe)
        function, arguments, threads, with_transport, compiled = pipe.recv()
        drop_kept(but=function)
        pin_numerics(threads)
        allow_compiled(compiled)
        if compiled and not has_room:
            has_room = True
            _raise_cap(_COMPILER_BYTES)
        try:
            stand_ins = [DaemonTransport(pipe)] * with_transport
            value = function(*arguments, *stand_ins)
            cards.check_memory_sufficed()
            replies.send_reply(pipe, replies.Returned(value, last=cards.is_spoiled()))
        except Exception as error:
            raised = replies.Raised.of(_explain(error, cap_bytes))
            raised.last = cards.is_spoiled()
            replies.send_reply(pipe, raised)


def _tidy_while_idle(pipe: Connection) -> None:
    if pipe.poll(_IDLE_SECONDS):
        return
    _release_memory()
    if not pipe.poll(_UNUSED_SECONDS):
        drop_kept()
        _release_memory()


def _release_memory() -> None:
    release_freed_memory()
    cards.release_memory()


def _explain(error: Exception, cap_bytes: int | None) -> TdmlError:
    named = error if isinstance(error, TdmlError) else executor.WorkerError.of(error)
    if cap_bytes and isinstance(named, executor.OutOfMemoryError):
        named.args = (f"The work needs more than its memory cap of {format_bytes(cap_bytes)}.",)
    return named
