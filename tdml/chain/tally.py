"""Telling whether an RPC node gave all the logs of some blocks.

A node that has pruned blocks, or does not have them yet, may answer with no logs and no error. The
contracts' state is the only other witness, and each version of them is asked in its own way.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from tdml.chain.connection import Connection, Log
from tdml.chain.errors import MissingLogsError, RpcRefusedError, WrongUrlError
from tdml.core.retry import retry

if TYPE_CHECKING:
    from tdml.chain.contracts import Contracts
    from tdml.chain.ledger import Ledger

T = TypeVar("T")

TRIES = 7
"""With the pauses between them, about six seconds. A backend that lags has caught up by then."""
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.1, 5.0


class Tally(ABC):
    """What the logs after block `after` would make of a ledger, which itself is left as it is."""

    exact = False
    """Whether every event shows in `compare`, so that blocks need not be read if it passes."""

    def __init__(self, contracts: "Contracts", ledger: "Ledger", after: int) -> None:
        self._contracts, self._after = contracts, after

    @abstractmethod
    def add(self, logs: Sequence[Log]) -> None:
        """Raises `MissingLogsError` if they cannot follow those that came before."""

    @abstractmethod
    def compare(self, block: int) -> None:
        """Raises `MissingLogsError` if the state after `block` shows an event that was not added.

        Any other `ChainError` may mean that the node no longer has that state.
        """

    def _missing(self, evidence: str) -> MissingLogsError:
        return missing_logs(self._contracts.connection, evidence)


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


def read_patiently(connection: Connection, read: Callable[[], T], tries: int | None = None) -> T:
    """Read again for as long as logs are missing, and from another URL where there is one."""
    failures = 0

    def attempt() -> T:
        nonlocal failures
        try:
            with refusal_as_hole(connection):
                return read()
        except MissingLogsError:
            if (failures := failures + 1) > 1:
                leave_endpoint(connection)
            raise

    return retry(
        attempt,
        on=MissingLogsError,
        attempts=tries or TRIES,
        pause_seconds=FIRST_PAUSE_SECONDS,
        max_pause_seconds=MAX_PAUSE_SECONDS,
    )


def leave_endpoint(connection: Connection) -> None:
    connection.fail_over(f"{connection.origin} has pruned logs, or lags.")
