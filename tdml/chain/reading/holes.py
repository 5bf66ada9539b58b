"""Reporting that logs are missing from an RPC node's answers, and reading them again."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tdml.chain.connection import Connection
from tdml.chain.errors import MissingLogsError, RpcRefusedError, WrongUrlError

T = TypeVar("T")

TRIES = 7
"""With the pauses between them, about six seconds. A backend that lags has caught up by then."""
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.2, 5.0


def missing_logs(connection: Connection, evidence: str) -> MissingLogsError:
    return MissingLogsError(
        f"Logs are missing from the answers of {connection.origin}: {evidence}. That node has "
        "pruned old logs, or lags behind the chain. Use an RPC node that has them all, or add one "
        "as a second RPC URL."
    )


@contextlib.contextmanager
def refusal_as_hole(connection: Connection) -> Iterator[None]:
    """Some nodes refuse the blocks that they have pruned, each in its own words."""
    try:
        yield
    except WrongUrlError:
        raise
    except RpcRefusedError as error:
        raise missing_logs(connection, f"it refuses a request with {error.reason!r}") from error


class Retries:
    """When to read again: at once, then after doubling pauses and from another URL, if any."""

    def __init__(self, connection: Connection) -> None:
        self.failures = 0
        self._connection, self._due = connection, 0.0

    @property
    def wait_seconds(self) -> float:
        return max(0.0, self._due - time.monotonic())

    def note_failure(self, least_pause_seconds: float = 0.0) -> None:
        self.failures += 1
        if self.failures > 1:
            seconds = min(FIRST_PAUSE_SECONDS * 2 ** min(self.failures - 2, 16), MAX_PAUSE_SECONDS)
            self._due = time.monotonic() + max(seconds, least_pause_seconds)
            self._connection.fail_over(f"{self._connection.origin} has pruned logs, or lags.")

    def note_success(self) -> None:
        self.failures, self._due = 0, 0.0


def read_patiently(connection: Connection, read: Callable[[], T], tries: int | None = None) -> T:
    """Read again for as long as logs are missing, up to `tries` times in all."""
    retries = Retries(connection)
    while True:
        try:
            with refusal_as_hole(connection):
                return read()
        except MissingLogsError:
            retries.note_failure()
            if retries.failures >= (tries or TRIES):
                raise
        time.sleep(retries.wait_seconds)
