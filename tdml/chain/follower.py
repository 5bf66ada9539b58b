"""Follows the logs of some contracts: each once, in order, and with reorgs reported.

The only state is a cursor on this side, so a node that restarts or forgets filters loses nothing.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Sequence

from tdml.chain.clock import ChainClock
from tdml.chain.connection import BlockHeader, Connection, Log, expecting_answers
from tdml.chain.errors import ChainError, RpcRefusedError, UnreachableError
from tdml.chain.subscription import LogSubscription, Topics
from tdml.core import Record
from tdml.wallet import Address

_BATCH_BLOCKS = 10_000
_CHECK_SECONDS = 2.0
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

    A block is read once `confirmations` more lie on top of it, or the node calls it final. While
    there is no subscription, or it lags, the head is asked for every `poll_seconds`.

    With `prompt`, only a log that passes one of those filters is read at once. The others come
    with the next that does, or within two seconds.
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
        prompt: Sequence[Topics] = (),
    ) -> None:
        self._connection = connection
        self._addresses = list(addresses)
        self._origin = Cursor(first_block - 1)
        self._trail = deque([cursor] if cursor else [], maxlen=_REMEMBERED_CURSORS)
        self._confirmations = confirmations
        self._poll_seconds = poll_seconds
        self._clock = ChainClock(connection)
        self._subscription = connection.heads
        if prompt and not confirmations:  # which take blocks that have no log to announce them
            self._subscription = LogSubscription(connection, self._addresses, prompt)
        self._announced: object = None
        self._due_block = self._expected_block = 0
        self._caught_up = False

    @property
    def cursor(self) -> Cursor:
        return self._trail[-1] if self._trail else self._origin

    def expect(self, block: int) -> None:
        """Read as far as this block without delay. Any thread may call it."""
        if block > max(self._expected_block, self.cursor.block):
            self._expected_block = block
            self._subscription.interrupt()

    @expecting_answers()
    def poll(self, wait_seconds: float = 0.0) -> Batch:
        """The next batch: empty if no block comes in time. An error leaves the cursor in place."""
        deadline = time.monotonic() + wait_seconds
        while True:
            head = self._next_head(deadline - time.monotonic())
            self._caught_up = False
            batch = self._read(head)
            self._caught_up = batch.caught_up
            due_block = self._subscription.due(head, batch.logs)
            self._due_block = 0 if batch.rewound else max(self._due_block, due_block)
            if batch.cursor != self.cursor:
                self._trail.append(batch.cursor)
                return batch
            if batch.rewound or time.monotonic() >= deadline:
                return batch

    def _next_head(self, wait_seconds: float) -> BlockHeader:
        subscription = self._subscription
        if self._caught_up and wait_seconds > 0:
            latest = subscription.latest
            lags = latest is None or latest.number < self._due_block
            awaited = self._expected_block > self.cursor.block
            pause_seconds = self._poll_seconds if lags or awaited else _CHECK_SECONDS
            announced = subscription.wait(self._announced, min(wait_seconds, pause_seconds))
            seen, self._announced = self._announced, announced
            least = max(self.cursor.block + 1, self._expected_block)
            if announced is not seen and announced and announced.number >= least:
                return announced
        return self._connection.head()

    def _read(self, head: BlockHeader) -> Batch:
        connection, cursor = self._connection, self.cursor
        now, confirmed = self._clock.read(head), self._confirmed(head)
        if confirmed == head.number and head.parent_hash == cursor.hash:
            # The usual case takes one call: logs that are asked for by hash are of that branch.
            with contextlib.suppress(RpcRefusedError):
                query = {"address": self._addresses, "blockHash": head.hash}
                logs = connection.parse_logs(connection.request("eth_getLogs", [query]))
                return Batch(tuple(logs), Cursor(head.number, head.hash), True, now)
        last = min(confirmed, cursor.block + _BATCH_BLOCKS)
        if last <= cursor.block:
            # A node that merely lags is waited for; one that contradicts what was read is not.
            known = next((c for c in reversed(self._trail) if c.block <= head.number), None)
            if known and known.hash != head.hash and not self._is_canonical(known):
                return self._rewind(now)
            return Batch((), cursor, True, now)
        # The end is pinned before and checked after, so that all between is from one branch.
        end = Cursor(last, head.hash if last == head.number else self._hash(last))
        # Logs bear their block's hash, so where both ends have some, one call checks it all.
        logs = connection.logs(self._addresses, cursor.block + (cursor.hash is None), last)
        if not logs or (logs[0].block_hash, logs[-1].block_hash) != (cursor.hash, end.hash):
            if not self._is_canonical(cursor):
                return self._rewind(now)
            if not self._is_canonical(end):
                return Batch((), cursor, False, now)
        return Batch(
            tuple(log for log in logs if log.block > cursor.block), end, last == confirmed, now
        )

    def _confirmed(self, head: BlockHeader) -> int:
        confirmed = head.number - self._confirmations
        with contextlib.suppress(ChainError):  # Not every chain has finality.
            if self._confirmations and (final := self._connection.block("finalized")):
                return max(confirmed, min(final.number, head.number))
        return confirmed

    def _rewind(self, chain_time: float) -> Batch:
        height = self._connection.head().number
        trail = self._trail.copy()
        while trail and (trail[-1].block > height or not self._is_canonical(trail[-1])):
            trail.pop()
        self._trail, self._clock = trail, ChainClock(self._connection)
        return Batch((), self.cursor, False, chain_time, rewound=True)

    def _is_canonical(self, cursor: Cursor) -> bool:
        return cursor.hash is None or cursor.hash == self._hash(cursor.block)

    def _hash(self, number: int) -> str:
        block = self._connection.block(number)
        if block is None:
            raise UnreachableError(f"{self._connection.origin} lacks block {number} for now.")
        return block.hash
