"""The chain's time between its blocks."""

import math
import time
import weakref
from typing import Self

from tdml.chain.connection import BlockHeader, ChainError, Connection

_ASK_SECONDS = 30.0
_TRUST_SECONDS = 3600.0
"""For so long it is not asked again, while new heads bear out the time that is kept."""
_SLOT_SECONDS = 12
_RETURN_TIMESTAMP = "0x425f5260205ff3"  # TIMESTAMP PUSH0 MSTORE PUSH1 32 PUSH0 RETURN

_answers = weakref.WeakKeyDictionary[Connection, tuple[float, float]]()
"""The last that each connection gave: the chain's time less the monotonic one, and when."""


class ChainClock:
    """Runs on from the newest head. An idle chain's head is old, so the node is asked as well."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._head: BlockHeader | None = None
        self._offset, self._asked = 0.0, -math.inf

    @classmethod
    def resumed(cls, connection: Connection) -> Self:
        """It goes on from the last answer to any clock of this connection."""
        clock = cls(connection)
        if answer := _answers.get(connection):
            clock._offset, clock._asked = answer
        return clock

    def read(self, head: BlockHeader) -> float:
        if head != self._head:
            borne_out = time.monotonic() + self._offset - head.timestamp < 2 * _SLOT_SECONDS
            if time.monotonic() - self._asked >= (_TRUST_SECONDS if borne_out else _ASK_SECONDS):
                self._offset = self._ask(head) - time.monotonic()
                self._asked = time.monotonic()
                _answers[self._connection] = self._offset, self._asked
            self._head, self._offset = head, max(self._offset, head.timestamp - time.monotonic())
        return time.monotonic() + self._offset

    def _ask(self, head: BlockHeader) -> float:
        asked = time.time()
        try:
            answer = self._connection.request("eth_call", [{"data": _RETURN_TIMESTAMP}, "pending"])
            pending = int(answer, 16)
        except (ChainError, TypeError, ValueError):
            self._connection.head()  # Raises if it was an outage, and not a lack of pending state.
            return head.timestamp
        # Our own clock is the better one where it agrees to the second, and where the chain is
        # busy, since its pending block then lies up to a slot ahead.
        if int(asked) <= pending <= max(time.time(), head.timestamp + _SLOT_SECONDS):
            return time.time()
        return pending
