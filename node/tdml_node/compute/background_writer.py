"""Writes that go on behind a seat's computation."""

import threading
from collections import deque
from collections.abc import Callable

from tdml.core import AbandonedError, StorageError, TdmlError
from tdml.core.retry import retry

MAX_PENDING_BYTES = 128 * 2**20
_FULL_DISK_SECONDS = 0.5


class BackgroundWriter:
    """Runs writes in the order given. On a full disk it tries for as long as that is `wanted`.

    After any other failure it calls `on_failure`, and raises the error to whoever waits.
    """

    def __init__(self, wanted: Callable[[], bool], on_failure: Callable[[TdmlError], None]) -> None:
        self._wanted, self._on_failure = wanted, on_failure
        lock = threading.Lock()
        self._queued, self._written = threading.Condition(lock), threading.Condition(lock)
        self._pending: deque[tuple[Callable[[], None], int]] = deque()
        self._pending_bytes = self._submitted = 0
        self._failure: TdmlError | None = None
        self._thread: threading.Thread | None = None

    def submit(self, write: Callable[[], None], size_bytes: int = 0) -> int:
        """A ticket for `wait`. This waits only while too many bytes are still to be written."""
        with self._written:
            self._wait(lambda: self._pending_bytes < MAX_PENDING_BYTES)
            self._pending.append((write, size_bytes))
            self._pending_bytes += size_bytes
            self._submitted += 1
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
            self._queued.notify()
            return self._submitted

    def wait(self, ticket: int) -> None:
        """Until that write is done, and all before it."""
        with self._written:
            self._wait(lambda: self._submitted - len(self._pending) >= ticket)

    def flush(self) -> None:
        self.wait(self._submitted)

    def close(self) -> None:
        """Drop what has not begun. No write happens once this has returned."""
        self._fail(AbandonedError("The work has ended."))
        if self._thread:
            self._thread.join()

    def _wait(self, done: Callable[[], bool]) -> None:
        self._written.wait_for(lambda: self._failure or done())
        if self._failure:
            raise self._failure

    def _fail(self, error: TdmlError) -> None:
        with self._written:
            self._failure = self._failure or error
            self._written.notify_all()
            self._queued.notify()

    def _run(self) -> None:
        while True:
            with self._queued:
                self._queued.wait_for(lambda: self._failure or self._pending)
                if self._failure:
                    return None
                write, size_bytes = self._pending[0]
            try:
                self._write(write)
            except Exception as error:  # whatever it is, or those who wait would never wake
                failure = error if isinstance(error, TdmlError) else TdmlError(repr(error))
                self._fail(failure)
                return self._on_failure(failure)
            with self._written:
                self._pending.popleft()
                self._pending_bytes -= size_bytes
                self._written.notify_all()

    def _write(self, write: Callable[[], None]) -> None:
        try:
            write()  # setting a retry up costs a tenth of a small write
        except StorageError:
            retry(
                write,
                on=StorageError,
                stop_if=lambda _: bool(self._failure) or not self._wanted(),
                pause_seconds=_FULL_DISK_SECONDS,
            )
