"""Timeouts on silence. gRPC itself can only limit the length of a whole call."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TICK_SECONDS = 0.1


class IdleTimeout:
    """How long one call has been kept waiting by the other side."""

    def __init__(self, limit_seconds: float) -> None:
        self.limit_seconds = limit_seconds
        self.expired = False
        self._since = time.monotonic()
        self._excused = False

    def reset(self) -> None:
        self._since = time.monotonic()

    @contextmanager
    def excused(self) -> Iterator[None]:
        """While this side is the slow one."""
        self._excused = True
        try:
            yield
        finally:
            self.reset()
            self._excused = False

    def is_too_long(self) -> bool:
        return not self._excused and time.monotonic() - self._since > self.limit_seconds


class Watchdog:
    """Cancels calls that fall silent, from one thread that runs only while some call waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[IdleTimeout, Callable[[], object]] = {}
        self._running = False

    @contextmanager
    def waiting(self, silence: IdleTimeout, cancel: Callable[[], object]) -> Iterator[None]:
        silence.reset()
        with self._lock:
            if not self._running:
                threading.Thread(target=self._watch, name="tdml-watchdog", daemon=True).start()
                self._running = True
            self._waiting[silence] = cancel
        try:
            yield
        finally:
            with self._lock:
                self._waiting.pop(silence, None)

    def _watch(self) -> None:
        running = True
        while running:
            time.sleep(_TICK_SECONDS)
            running = self._cancel_silent_calls()

    def _cancel_silent_calls(self) -> bool:
        with self._lock:
            for silence in [silence for silence in self._waiting if silence.is_too_long()]:
                silence.expired = True
                self._waiting.pop(silence)()
            self._running = bool(self._waiting)
            return self._running
