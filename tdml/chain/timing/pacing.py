"""How often a chain is read, and how long a transaction takes, both from its block time."""

import math
import statistics
import weakref
from collections import deque

from tdml.chain.connection import BlockHeader, Connection
from tdml.chain.dev import has_play_money
from tdml.chain.errors import ChainError, RpcRefusedError

IDLE_CALLS_PER_DAY = 14_000
"""What the followers of one connection spend in all while nothing is at stake."""
MAX_IDLE_SECONDS = 90.0
"""An idle follower polls at least this often, whatever that costs."""
SLOT_SECONDS = 12.0
"""Ethereum's. Longer gaps are those of a chain that mines on demand, and say nothing of delay."""

_MEASURED_BLOCKS = 64
_LEAST_CONFIRMATIONS, _MOST_CONFIRMATIONS = 2, 24
_CONFIRMING_SECONDS = 6.0
_LEAST_QUIET_SECONDS = 10.0
_LEAST_POLL_SECONDS, _LEAST_PLAY_POLL_SECONDS = 0.5, 0.25
_USUAL_POLL_CALLS = 4
_DAY_SECONDS = 24 * 3600


class BlockTime:
    """The usual gap between a chain's blocks, from a first measurement that ended at `head`.

    Without one, it is that of a chain of play money that mines each transaction at once: 0.
    """

    def __init__(self, seconds: float = 0.0, head: BlockHeader | None = None) -> None:
        self.seconds = min(seconds, SLOT_SECONDS)
        self._gaps = deque([self.seconds], maxlen=9)
        self._last = head

    def observe(self, head: BlockHeader) -> None:
        if (last := self._last) is None:
            return
        if head.number < last.number:
            self._last = head
        # Timestamps are whole seconds, so a fast chain is measured over several blocks.
        elif head.number > last.number and head.timestamp > last.timestamp + 1:
            self._gaps.append((head.timestamp - last.timestamp) / (head.number - last.number))
            self._last, self.seconds = head, min(statistics.median(self._gaps), SLOT_SECONDS)


_block_times = weakref.WeakKeyDictionary[Connection, BlockTime]()
_pacers = weakref.WeakKeyDictionary[Connection, weakref.WeakSet["Pacer"]]()


def block_time(connection: Connection) -> BlockTime:
    """Measured with two calls at first use. Followers keep it current."""
    if connection not in _block_times:
        _block_times[connection] = (
            BlockTime() if _mines_at_once(connection) else _measure(connection)
        )
    return _block_times[connection]


def _mines_at_once(connection: Connection) -> bool:
    if connection.is_dev_chain:
        return True
    try:
        return has_play_money(connection) and connection.request("anvil_getAutomine") is True
    except RpcRefusedError:
        return False


def _measure(connection: Connection) -> BlockTime:
    head = connection.head()
    earlier = connection.block(max(1, head.number - _MEASURED_BLOCKS))  # genesis may be ancient
    if earlier is None or earlier.number >= head.number:
        return BlockTime(SLOT_SECONDS, head)
    return BlockTime((head.timestamp - earlier.timestamp) / (head.number - earlier.number), head)


def confirmations_for(block_seconds: float) -> int:
    """Where money is real: two blocks, or six seconds' worth if that is more."""
    blocks = round(_CONFIRMING_SECONDS / block_seconds) if block_seconds > 0 else math.inf
    return int(min(max(_LEAST_CONFIRMATIONS, blocks), _MOST_CONFIRMATIONS))


def chosen_confirmations(connection: Connection, given: int | None = None) -> int:
    """What was `given`, or else the chain's default, which is 0 for play money."""
    if given is not None:
        if isinstance(given, bool) or not isinstance(given, int) or given < 0:
            raise ChainError(f"Confirmations count blocks, so {given!r} cannot be. Give 0 or more.")
        return given
    if has_play_money(connection):
        return 0
    return confirmations_for(block_time(connection).seconds)


def transaction_seconds(connection: Connection, confirmations: int | None = None) -> float:
    """From sending a transaction until an attentive node acts on it, with one block to spare."""
    return (chosen_confirmations(connection, confirmations) + 3) * block_time(connection).seconds


class Pacer:
    """The pauses of one follower."""

    def __init__(self, connection: Connection) -> None:
        self.block_time = block_time(connection)
        self.play_money = has_play_money(connection)
        self.least_seconds = _LEAST_PLAY_POLL_SECONDS if self.play_money else _LEAST_POLL_SECONDS
        self._peers = _pacers.setdefault(connection, weakref.WeakSet())
        self._peers.add(self)
        self._connection, self._calls = connection, _USUAL_POLL_CALLS
        self._calls_before: int | None = None
        self._next_block_seconds = 0.0

    def close(self) -> None:
        """Leave its share of the calls to the others."""
        self._peers.discard(self)

    def begin_poll(self, *, backlog: bool) -> None:
        """What it costs to catch up with a backlog says nothing of the next poll."""
        self._calls = _USUAL_POLL_CALLS
        self._calls_before = None if backlog else self._connection.calls

    def note_poll(self, head: BlockHeader, chain_time: float) -> None:
        self.block_time.observe(head)
        self._next_block_seconds = head.timestamp + self.block_time.seconds - chain_time

    def end_poll(self) -> None:
        """Once the batch has been taken in, since checking it can take calls too."""
        if self._calls_before is not None:
            self._calls, self._calls_before = self._connection.calls - self._calls_before, None

    @property
    def retry_seconds(self) -> float:
        return max(self.least_seconds, self.block_time.seconds / 4)

    @property
    def attentive_seconds(self) -> float:
        """Until the next block should have arrived, which is a little after its timestamp."""
        due_seconds = min(self._next_block_seconds, self.block_time.seconds)
        return max(self.retry_seconds, due_seconds + self.block_time.seconds / 6)

    @property
    def idle_seconds(self) -> float:
        """As long as it takes to earn back the calls of the last poll."""
        earning_seconds = self._calls * len(self._peers) * _DAY_SECONDS / IDLE_CALLS_PER_DAY
        return min(max(earning_seconds, self.attentive_seconds), MAX_IDLE_SECONDS)

    def is_quiet(self, head_age_seconds: float, confirmations: int) -> bool:
        """Whether the blocks that would confirm the head are overdue.

        Some rollups make a block only for a transaction, so those might never come.
        """
        due_seconds = max(_LEAST_QUIET_SECONDS, (confirmations + 2) * self.block_time.seconds)
        return not self.play_money and head_age_seconds > due_seconds
