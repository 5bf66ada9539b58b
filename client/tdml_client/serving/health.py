"""Whether a replica has been of no use for so long that it should be replaced."""

import math
import time

FAILING_SECONDS = 10.0
_LEAST_FAILURES = 3


class ReplicaHealth:
    """A replica begins as down. One that passes pings and answers no batch is failing too."""

    def __init__(self) -> None:
        self.problem = "It has not answered a ping yet."
        """The last that it had."""
        self._down_since = time.monotonic()
        self._failures, self._first_failure, self._last_failure = 0, math.inf, -math.inf
        self._false = False

    def note_up(self) -> None:
        self._down_since = math.inf

    def note_down(self, why: str) -> None:
        self.problem, self._down_since = why, min(self._down_since, time.monotonic())

    def note_answer(self) -> None:
        self._failures, self._first_failure = 0, math.inf

    def note_failure(self, why: str) -> None:
        """Of a batch."""
        self.problem, self._last_failure = why, time.monotonic()
        self._failures += 1
        self._first_failure = min(self._first_failure, self._last_failure)

    def note_stall(self, since: float) -> None:
        """It has held a batch for all that time. Waiting for it to do so again would take long."""
        self._failures += _LEAST_FAILURES
        self._first_failure = min(self._first_failure, since)

    def note_false(self, why: str) -> None:
        """It did what no honest replica does."""
        self.problem, self._false = why, True

    def is_failing(self, online_since: float) -> bool:
        """Only the time since the owner itself was last offline counts against it."""
        down_seconds = time.monotonic() - max(self._down_since, online_since)
        useless_seconds = self._last_failure - max(self._first_failure, online_since)
        useless = self._failures >= _LEAST_FAILURES and useless_seconds >= FAILING_SECONDS
        return self._false or useless or down_seconds >= FAILING_SECONDS
