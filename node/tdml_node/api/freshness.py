"""Tells that the index is out of date when no call has failed: the RPC node hangs, or lags."""

import time
from collections.abc import Callable

from tdml.chain.connection import BlockHeader

PATIENCE_SECONDS = 10.0
OVERDUE_SECONDS = 60.0
"""Five of Ethereum's slots."""


class Freshness:
    """One thread notes each poll, which ends every few seconds. Any thread may ask."""

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.lag_seconds: int | None = None
        """The age of the RPC node's newest block, if the next is long overdue.

        That is no `problem`, since some chains make a block only for a transaction.
        """
        self._monotonic = monotonic
        self._polled_at = self._level_at = monotonic()
        self._head: BlockHeader | None = None

    def note_poll(self, indexed_block: int, head: BlockHeader | None, *, regular: bool) -> None:
        """`head` is the last that the node gave. `regular` is whether blocks should keep coming."""
        self._polled_at = self._monotonic()
        if head is None or head.number >= indexed_block:
            self._level_at = self._polled_at
        # An idle indexer asks seldom, so a head is only as old as it was when it was given.
        if head is not None and head is not self._head:
            age_seconds = int(time.time()) - head.timestamp
            self.lag_seconds = age_seconds if regular and age_seconds > OVERDUE_SECONDS else None
        self._head = head

    @property
    def problem(self) -> str | None:
        if self._monotonic() - self._polled_at > PATIENCE_SECONDS:
            return "Cannot reach the chain: the RPC node does not answer."
        if self._polled_at - self._level_at > PATIENCE_SECONDS:
            return "The RPC node lags: it lacks blocks that it gave before."
        return None
