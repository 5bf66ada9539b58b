"""Follows the logs of some contracts: each once, in order, and with reorgs reported.

The only state is a cursor on this side, so a node that restarts or forgets filters loses nothing.
"""

import time
from collections import deque
from collections.abc import Iterable

from tdml.chain.connection import (
    Block,
    Connection,
    Log,
    RpcRefusedError,
    UnreachableError,
    expecting_answers,
)
from tdml.records import Record
from tdml.wallet import Address

_BATCH_BLOCKS = 10_000
_REMEMBERED_CURSORS = 256


class Cursor(Record, frozen=True):
    """The last block that was read. Without a hash, it is taken on trust."""

    block: int
    hash: str | None = None


class Batch(Record, frozen=True):
    """The logs up to `cursor`, with the chain's time as they were read.

    After a reorg `rewound` is set and there are no logs: forget all that came after `cursor`.
    """

    logs: tuple[Log, ...]
    cursor: Cursor
    caught_up: bool
    chain_time: float
    rewound: bool = False


class Follower:
    """Reads from `first_block`, or resumes after `cursor`. For one thread at a time.

    A block is read once `confirmations` more lie on top of it. The dev chain never reorganises
    and mines only on demand, so its blocks are read at once.
    """

    def __init__(
        self,
        connection: Connection,
        addresses: Iterable[Address],
        first_block: int = 0,
        cursor: Cursor | None = None,
        *,
        confirmations: int = 0,
        poll_seconds: float = 0.25,
    ) -> None:
        self._connection = connection
        self._addresses = list(addresses)
        self._origin = Cursor(first_block - 1)
        self._trail = deque([cursor] if cursor else [], maxlen=_REMEMBERED_CURSORS)
        self._confirmations = confirmations
        self._poll_seconds = poll_seconds
        self._timed_head: Block | None = None
        self._clock_offset = 0.0

    @property
    def cursor(self) -> Cursor:
        return self._trail[-1] if self._trail else self._origin

    @expecting_answers()
    def poll(self, wait_seconds: float = 0.0) -> Batch:
        """The next batch: empty if no block comes in time. An error leaves the cursor in place."""
        deadline = time.monotonic() + wait_seconds
        while True:
            batch = self._await(wait_seconds) if self._connection.is_dev_chain else self._read()
            if batch.cursor != self.cursor:
                self._trail.append(batch.cursor)
                return batch
            if batch.rewound or self._connection.is_dev_chain or time.monotonic() >= deadline:
                return batch
            time.sleep(self._poll_seconds)

    def _await(self, wait_seconds: float) -> Batch:
        cursor = self.cursor
        news = self._connection.request(
            "tdml_awaitLogs", [self._addresses, cursor.block, cursor.hash, wait_seconds]
        )
        if news["diverged"]:  # Another chain has taken this one's URL.
            return self._rewind(news["time"])
        logs = tuple(self._connection.parse_logs(news["logs"]))
        return Batch(logs, Cursor(news["block"], news["hash"]), news["caughtUp"], news["time"])

    def _read(self) -> Batch:
        connection, cursor = self._connection, self.cursor
        head = connection.head()
        now = self._chain_time(head)
        confirmed = head.number - self._confirmations
        last = min(confirmed, cursor.block + _BATCH_BLOCKS)
        if last <= cursor.block:
            # A node that merely lags is waited for; one that contradicts what was read is not.
            known = next((c for c in reversed(self._trail) if c.block <= head.number), None)
            if known and known.hash != head.hash and not self._is_canonical(known):
                return self._rewind(now)
            return Batch((), cursor, True, now)
        # The end is pinned before and checked after, so that all between is from one branch.
        end = Cursor(last, head.hash if last == head.number else self._hash(last))
        if not self._is_canonical(cursor):
            return self._rewind(now)
        logs = connection.logs(self._addresses, cursor.block + 1, last)
        if not self._is_canonical(end):
            return Batch((), cursor, False, now)
        return Batch(tuple(logs), end, last == confirmed, now)

    def _rewind(self, chain_time: float) -> Batch:
        height = self._connection.head().number
        trail = self._trail.copy()
        while trail and (trail[-1].block > height or not self._is_canonical(trail[-1])):
            trail.pop()
        self._trail = trail
        return Batch((), self.cursor, False, chain_time, rewound=True)

    def _is_canonical(self, cursor: Cursor) -> bool:
        return cursor.hash is None or cursor.hash == self._hash(cursor.block)

    def _hash(self, number: int) -> str:
        block = self._connection.block(number)
        if block is None:
            raise UnreachableError(f"{self._connection.origin} lacks block {number} for now.")
        return block.hash

    def _chain_time(self, head: Block) -> float:
        if head != self._timed_head:
            # The head of an idle chain is old, and the pending block of a busy one lies ahead.
            try:
                pending = self._connection.request("eth_getBlockByNumber", ["pending", False])
            except RpcRefusedError:
                pending = None
            present = min(int(pending["timestamp"], 16), time.time()) if pending else 0
            self._clock_offset = max(head.timestamp, present) - time.monotonic()
            self._timed_head = head
        return time.monotonic() + self._clock_offset
