"""A standing call, on which both sides send records with payloads whenever they like."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, Self, TypeVar

from tdml.core import Bytes, records
from tdml.core.streams import collect
from tdml.rpc import framing, limits
from tdml.rpc.errors import PeerUnreachableError, StreamClosedError
from tdml.rpc.idle_timeout import IdleTimeout, Watchdog

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Outbox:
    """A bounded queue between the threads that send and the one from which gRPC writes."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._messages: deque[bytes] = deque()
        self._held_bytes = 0
        self.ended: Exception | None = None
        """Once it is set, `put` raises it."""

    def __iter__(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._messages or self.ended)
                if not self._messages:
                    return
                message = self._messages.popleft()
                self._held_bytes -= len(message)
                self._changed.notify_all()
            yield message

    def put(self, message: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._held_bytes < limits.OUTBOX_BYTES or self.ended)
            if self.ended:
                raise self.ended.with_traceback(None)
            self._messages.append(message)
            self._held_bytes += len(message)
            self._changed.notify_all()

    def finish(self, reason: Exception | None = None) -> None:
        """Take no more. What is queued still goes out."""
        with self._changed:
            self.ended = self.ended or reason or StreamClosedError("This call has ended.")
            self._changed.notify_all()

    def discard(self, reason: Exception | None = None) -> None:
        with self._changed:
            self._messages.clear()
            self.finish(reason)


class Duplex(Generic[Sent, Received]):
    """One end of a standing call. Any thread may send, receive or close.

    Keepalives notice a dead peer, so a quiet call needs no timeout. A `timeout` is the longest
    wait for one piece to move. When it expires, or anything else fails, the call is over.
    """

    def __init__(
        self,
        received: type[Received],
        incoming: Iterator[bytes],
        outbox: Outbox,
        cancel: Callable[[], object],
        watchdog: Watchdog,
    ) -> None:
        self._received, self._incoming, self._outbox = received, incoming, outbox
        self._cancel, self._watchdog = cancel, watchdog
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        """Whether nothing more can be sent."""
        return self._outbox.ended is not None

    def send(
        self, record: Sent, payload: Bytes | Iterable[Bytes] = (), *, timeout: float | None = None
    ) -> None:
        """Return once the message is queued. That waits while the other side reads too slowly."""
        with self._sending:
            try:
                for message in framing.write(record, payload):
                    with self._within(timeout):
                        self._outbox.put(message)
            except BaseException:
                if not self.closed:  # half a message may have gone
                    self.close()
                raise

    def receive(
        self, *, limit_bytes: int, timeout: float | None = None
    ) -> tuple[Received, bytearray]:
        """The next record and its payload. After the last, this raises `StreamClosedError`."""
        with self._receiving:
            try:
                messages = self._messages(timeout)
                first = framing.next_part(messages)
                record = records.decode(first.record, self._received)
                return record, collect(framing.payload_of(first, messages), limit_bytes=limit_bytes)
            except StreamClosedError:
                raise
            except Exception as error:
                self._fail(error)
                raise

    def finish(self) -> None:
        """Send no more, after what is queued. On the listener's side, that ends the call."""
        with self._sending:
            self._outbox.finish()

    def close(self) -> None:
        """End the call at once, and wake every thread that waits on it."""
        self._fail(StreamClosedError("This call has been closed."))

    def _fail(self, reason: Exception) -> None:
        self._failure = self._failure or reason
        self._outbox.discard(reason)
        self._cancel()

    def _messages(self, timeout: float | None) -> Iterator[bytes]:
        while self._failure is None:
            try:
                with self._within(timeout):
                    message = next(self._incoming, None)
            except PeerUnreachableError:
                if self._failure is None:
                    raise
            if self._failure is None:
                if message is None:
                    return
                yield message
        raise self._failure.with_traceback(None)

    @contextmanager
    def _within(self, timeout: float | None) -> Iterator[None]:
        if timeout is None:
            yield
            return

        def expire() -> None:
            self._fail(PeerUnreachableError(f"The other side was silent for {timeout:g} s."))

        with self._watchdog.waiting(IdleTimeout(timeout), expire):
            yield
