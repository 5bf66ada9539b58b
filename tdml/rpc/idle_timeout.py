"""Timeouts on silence. gRPC itself can only limit the length of a whole call."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MIN_SLEEP_SECONDS, _MAX_SLEEP_SECONDS = 0.01, 2.0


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

    def seconds_left(self) -> float:
        return self.limit_seconds - (0 if self._excused else time.monotonic() - self._since)


class Watchdog:
    """Cancels calls that fall silent, from one thread that ends when no call waits."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[IdleTimeout, Callable[[], object]] = {}
        self._running = False

    @contextmanager
    def waiting(self, silence: IdleTimeout, cancel: Callable[[], object]) -> Iterator[None]:
        silence.reset()
        with self._changed:
            self._waiting[silence] = cancel
            if not self._running:
                threading.Thread(target=self._watch, name="tdml-watchdog", daemon=True).start()
                self._running = True
            elif silence.limit_seconds < _MAX_SLEEP_SECONDS:
                self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                self._waiting.pop(silence, None)

    def _watch(self) -> None:
        running = True
        while running:
            running = self._cancel_silent_calls()

    def _cancel_silent_calls(self) -> bool:
        with self._changed:
            seconds = min([_MAX_SLEEP_SECONDS, *(each.seconds_left() for each in self._waiting)])
            self._changed.wait(max(seconds, _MIN_SLEEP_SECONDS))
            for silence in [silence for silence in self._waiting if silence.seconds_left() < 0]:
                silence.expired = True
                self._waiting.pop(silence)()
            self._running = bool(self._waiting)
            return self._running
