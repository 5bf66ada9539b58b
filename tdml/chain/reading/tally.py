"""Telling whether an RPC node gave all the logs of some blocks.

A node that has pruned blocks, or does not have them yet, may answer with no logs and no error. The
contracts' state is the only other witness, and each version of them is asked in its own way.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tdml.chain.connection import Log
from tdml.chain.errors import MissingLogsError
from tdml.chain.reading.holes import missing_logs

if TYPE_CHECKING:
    from tdml.chain.contracts import Contracts
    from tdml.chain.ledger import Ledger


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
