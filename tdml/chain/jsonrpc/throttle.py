"""Spaces a process's calls to one URL while it fails or limits them."""

import os
import random
import threading
import time

from tdml.chain.errors import ChainError, RateLimitedError

_FIRST_PAUSE_SECONDS = 0.02
_FIRST_LIMITED_PAUSE_SECONDS = 0.2
_MAX_PAUSE_SECONDS = 15.0
_MAX_CLOSED_PORT_PAUSE_SECONDS = 0.3
_MAX_RETRY_AFTER_SECONDS = 300.0
_MAX_SPACING_SECONDS = 0.2
_jitter = random.SystemRandom()  # Forked or seeded processes must not all come back at once.
_throttles: dict[tuple[int, str], "Throttle"] = {}


class Throttle:
    """After a failure, one call at a time goes out, after a pause that grows until one succeeds.

    After a rate limit, calls stay spaced for a while, so that they do not run into it again.
    """

    def __init__(self) -> None:
        self.problem: ChainError | None = None
        """The last failure, until a call succeeds."""
        self.failed_at = 0.0
        self._lock = threading.Lock()
        self._failing_since = self._next_call = 0.0
        self._pause_seconds = self._spacing_seconds = 0.0

    @staticmethod
    def of(url: str) -> "Throttle":
        key = os.getpid(), url
        return _throttles.get(key) or _throttles.setdefault(key, Throttle())

    @property
    def wait_seconds(self) -> float:
        return max(0.0, self._next_call - time.monotonic())

    def take_turn(self) -> bool:
        """Whether a call may go out now."""
        with self._lock:
            now = time.monotonic()
            if now < self._next_call:
                return False
            self._next_call = now + max(self._pause_seconds, self._spacing_seconds)
            return True

    def note_success(self, began: float) -> None:
        with self._lock:
            if began < self.failed_at:  # It was under way already, and says nothing of now.
                return
            if self.problem is not None:
                self.problem, self._pause_seconds = None, 0.0
                self._next_call = began + self._spacing_seconds
            self._spacing_seconds *= 0.9 if self._spacing_seconds > 0.002 else 0.0

    def note_failure(self, began: float, error: ChainError, *, port_closed: bool = False) -> None:
        """A closed port costs nobody a call, and opens again as soon as a node has restarted."""
        with self._lock:
            now, limited = time.monotonic(), isinstance(error, RateLimitedError)
            if self.problem is None:
                self._failing_since = now
            if began >= self.failed_at:  # Calls that fail together count once.
                least = _FIRST_LIMITED_PAUSE_SECONDS if limited else _FIRST_PAUSE_SECONDS
                # The end of a short outage is noticed soon.
                most = min(1 + (now - self._failing_since) / 3, _MAX_PAUSE_SECONDS)
                most = _MAX_CLOSED_PORT_PAUSE_SECONDS if port_closed else most
                self._pause_seconds = min(max(2 * self._pause_seconds, least), most)
                self._next_call = now + self._pause_seconds * _jitter.uniform(0.75, 1.25)
                if limited:
                    self._spacing_seconds = min(
                        2 * self._spacing_seconds + 0.01, _MAX_SPACING_SECONDS
                    )
                self.failed_at = now
            if isinstance(error, RateLimitedError):
                asked_seconds = min(error.retry_seconds, _MAX_RETRY_AFTER_SECONDS)
                self._next_call = max(self._next_call, now + asked_seconds)
            self.problem = error
