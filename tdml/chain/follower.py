"""Follows the logs of some contracts: each once, in order, and with reorgs reported.

The only state is a cursor on this side, so a node that restarts or forgets filters loses nothing.
"""

import contextlib
import time
import weakref
from collections.abc import Iterable, Sequence

from tdml.chain.connection import BlockHeader, Connection, Log, expecting_answers
from tdml.chain.errors import ChainError, RpcRefusedError
from tdml.chain.jsonrpc.subscription import LogSubscription, Topics
from tdml.chain.reading.block_search import header_of
from tdml.chain.reading.bloom import may_have_logs_of
from tdml.chain.reading.trail import Cursor as Cursor
from tdml.chain.reading.trail import Trail
from tdml.chain.timing.clock import ChainClock
from tdml.chain.timing.pacing import Pacer, chosen_confirmations
from tdml.chain.timing.poll_schedule import PollSchedule
from tdml.core import Record
from tdml.wallet import Address

BATCH_BLOCKS = 10_000
_SLOW_FINALITY_SECONDS = 3600.0
"""Where finality comes later than the confirmations, it is asked for only this often."""

_ask_finality_after = weakref.WeakKeyDictionary[Connection, dict[int, float]]()
"""By the number of confirmations. The followers of a connection share it."""


class Batch(Record, frozen=True):
    """The logs up to `cursor`, with the chain's time as they were read.

    After a reorg `rewound` is set and there are no logs: forget all that came after `cursor`.
    """

    logs: tuple[Log, ...]
    cursor: Cursor
    caught_up: bool
    chain_time: float
    rewound: bool = False
    quiet: bool = False
    """Whether the headers alone showed that there are no logs."""


class Follower:
    """Reads from `first_block`, or resumes after `cursor`. For one thread at a time.

    A block is read once `confirmations` more lie on top of it, or the node calls it final. By
    default they follow from the chain. `schedule` says when the chain is polled, and
    `poll_seconds` replaces its shortest pause.

    With `prompt`, only a log that passes one of those filters is read at once. The others come
    with the next that does, or within two seconds.
    """

    def __init__(
        self,
        connection: Connection,
        addresses: Iterable[Address],
        first_block: int = 0,
        cursor: Cursor | Trail | None = None,
        *,
        confirmations: int | None = None,
        poll_seconds: float | None = None,
        prompt: Sequence[Topics] = (),
    ) -> None:
        self._connection = connection
        self._addresses = list(addresses)
        if isinstance(cursor, Trail):
            self._trail = cursor.copy()
        else:
            self._trail = Trail(Cursor(first_block - 1), [cursor] if cursor else [])
        self._confirmations = confirmations
        subscription = connection.heads
        if not self.confirmations and prompt:  # they take blocks that no log announces
            subscription = LogSubscription(connection, self._addresses, prompt)
        self._pacer = Pacer(connection)
        # Anyone can set the time of a chain of play money, so an earlier answer may not hold.
        self._clock = (ChainClock if self._pacer.play_money else ChainClock.resumed)(connection)
        if poll_seconds is not None:
            self._pacer.least_seconds = poll_seconds
        self.schedule = PollSchedule(subscription, self._pacer)
        self._head: BlockHeader | None = None
        """That of the last poll, if it caught up."""
        self.hole: str | None = None
        """What shows that logs are missing, from a follower that checks."""
        self.logs_uncompared = False
        """Whether such a follower has handed on logs that it has yet to check."""

    @property
    def cursor(self) -> Cursor:
        return self._trail.last

    @property
    def confirmations(self) -> int:
        return chosen_confirmations(self._connection, self._confirmations)

    @expecting_answers()
    def confirmed_head(self) -> BlockHeader:
        head = self._connection.head()
        number = max(0, self._confirmed(head))
        return head if number == head.number else self._header(number)

    def expect(self, block: int) -> None:
        """Read as far as this block without delay. Any thread may call it."""
        if block > self.cursor.block:
            self.schedule.expect(block)

    @expecting_answers()
    def poll(self, wait_seconds: float = 0.0) -> Batch:
        """The next batch: empty if no block comes in time. An error leaves the cursor in place.

        Without a wait, the chain is always asked. With one, only if the schedule says so.
        """
        deadline = time.monotonic() + wait_seconds
        while True:
            announced, last = None, self._head
            if last and wait_seconds > 0:
                self._pacer.end_poll()
                due, announced = self.schedule.wait(self.cursor.block, deadline)
                if not due:
                    return Batch((), self.cursor, True, self._clock.read(last))
            self._head = None
            self._pacer.begin_poll(backlog=last is None)
            requested = self.schedule.begin_poll()
            head = announced or self._connection.head()
            if last and head.hash == last.hash and self._is_done_with(head):
                batch = Batch((), self.cursor, True, self._clock.read(head))
            else:
                batch = self._read(head)
            self._head = head if batch.caught_up else None
            self._pacer.note_poll(head, batch.chain_time)
            self.schedule.note_poll(head, None if batch.rewound else batch.logs)
            if batch.cursor != self.cursor:
                self._trail.add(batch.logs, batch.cursor)
                return batch
            if batch.rewound or requested or time.monotonic() >= deadline:
                return batch

    def _is_done_with(self, head: BlockHeader) -> bool:
        return self._confirmed(head) <= self.cursor.block

    def _read(self, head: BlockHeader) -> Batch:
        return self._read_after(self.cursor, head)

    def _read_after(self, cursor: Cursor, head: BlockHeader) -> Batch:
        connection = self._connection
        now, confirmed = self._clock.read(head), self._confirmed(head)
        last = min(confirmed, cursor.block + BATCH_BLOCKS)
        if last <= cursor.block:
            # A node that merely lags is waited for; one that contradicts what was read is not.
            known = self._trail.at(head.number)
            if known.hash not in (head.hash, head.parent_hash) and not self._is_canonical(known):
                return self._rewind(now)
            return Batch((), cursor, True, now)
        header = head if last == head.number else self._header(last)
        end = Cursor(last, header.hash)
        if header.parent_hash == cursor.hash:
            if not any(may_have_logs_of(header.bloom, each) for each in self._addresses):
                return Batch((), end, last == confirmed, now, quiet=True)
            # The usual case takes one call: logs that are asked for by hash are of that branch.
            with contextlib.suppress(RpcRefusedError):
                query = {"address": self._addresses, "blockHash": header.hash}
                logs = connection.parse_logs(connection.request("eth_getLogs", [query]))
                return Batch(tuple(logs), end, last == confirmed, now)
        # The end is pinned before and checked after, so that all between is from one branch.
        # Logs bear their block's hash, so where both ends have some, one call checks it all.
        logs = connection.logs(self._addresses, cursor.block + (cursor.hash is None), last)
        fresh = tuple(log for log in logs if log.block > cursor.block)
        if not logs or (logs[0].block_hash, logs[-1].block_hash) != (cursor.hash, end.hash):
            if not self._is_canonical(cursor):
                return self._rewind(now)
            # With nothing to act on, the next poll's check of its cursor is soon enough.
            if fresh and not self._is_canonical(end):
                return Batch((), cursor, False, now)
        return Batch(fresh, end, last == confirmed, now)

    def _confirmed(self, head: BlockHeader) -> int:
        age_seconds = self._clock.read(head) - head.timestamp
        if not self.confirmations or self._pacer.is_quiet(age_seconds, self.confirmations):
            return head.number
        confirmed = head.number - self.confirmations
        ask_after = _ask_finality_after.setdefault(self._connection, {})
        if time.monotonic() >= ask_after.get(self.confirmations, 0.0):
            with contextlib.suppress(ChainError):  # Not every chain has finality.
                if (final := self._connection.block("finalized")) and final.number > confirmed:
                    return min(final.number, head.number)
            ask_after[self.confirmations] = time.monotonic() + _SLOW_FINALITY_SECONDS
        return confirmed

    def _rewind(self, chain_time: float) -> Batch:
        height = self._connection.head().number
        fork = self._trail.fork_point(
            lambda each: each.block <= height and self._is_canonical(each)
        )
        self._trail.cut(fork.block)
        self._clock = ChainClock(self._connection)
        return Batch((), self.cursor, False, chain_time, rewound=True)

    def _is_canonical(self, cursor: Cursor) -> bool:
        return cursor.hash is None or cursor.hash == self._header(cursor.block).hash

    def _header(self, number: int) -> BlockHeader:
        return header_of(self._connection, number)
