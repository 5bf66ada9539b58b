"""Keeps a ledger in step with the chain, and wakes whoever waits on it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol, Self, TypeVar

from tdml.chain.connection import ChainError, Connection
from tdml.chain.follower import Batch, Follower
from tdml.chain.ledger import Ledger
from tdml.errors import TdmlError
from tdml.wallet import Address

T = TypeVar("T")

GRACE_SECONDS = 5.0
"""After a lapse of its own, a node gives others at least this long to meet a deadline."""

_POLL_SECONDS = 2.0
_LAPSE_SECONDS = 5.0
_RETRY_SECONDS = 0.1

_log = logging.getLogger(__name__)


class StoppedError(TdmlError):
    """The watch has stopped, so the wait would never end."""


class Deployment(Protocol):
    """What a watch needs to know of the contracts."""

    @property
    def addresses(self) -> Iterable[Address]: ...

    @property
    def first_block(self) -> int: ...


class Watch:
    """A reorg replaces `ledger` with a new one, so look it up afresh and keep no reference.

    The ledger changes on a background thread, but never while a predicate of `wait` runs.
    """

    def __init__(self, connection: Connection, contracts: Deployment, confirmations: int = 0):
        self.ledger = Ledger()
        self._connection = connection
        self._contracts = contracts
        self._confirmations = confirmations
        self._follower = self._follow()
        self._rebuilding: Ledger | None = None
        self._block = contracts.first_block - 1
        self._clock_offset = time.time() - time.monotonic()
        self._outage_began: float | None = None
        self._heard = time.monotonic()
        self._steady_since = math.inf
        self._lapse_seconds = _LAPSE_SECONDS
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="tdml-watch", daemon=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def outage_seconds(self) -> float:
        """How long the chain has been out of reach, or 0 while it answers."""
        began = self._outage_began
        return 0.0 if began is None else time.monotonic() - began

    @property
    def steady_seconds(self) -> float:
        """The time since the last lapse: a start, an outage, or a pause of either side."""
        return 0.0 if self._lapsing() else max(0.0, self.now() - self._steady_since)

    def note_lapse(self) -> None:
        """This node has just failed others, in a way that the watch cannot see."""
        self._steady_since = self.now()

    def passed(self, deadline: float, grace_seconds: float = GRACE_SECONDS) -> bool:
        """Whether a deadline can fairly be held against others."""
        return self.now() >= deadline and self.steady_seconds >= grace_seconds

    def wait_with_grace(self, predicate: Callable[[], T], until: float) -> T | None:
        """Like `wait`, but it gives up only once `until` has `passed`."""
        while True:
            value = self.wait(predicate, until=max(until, self.now() + _RETRY_SECONDS))
            if value or self.passed(until):
                return value

    def start(self) -> Self:
        """Return once caught up. If the chain is down this raises, and can be called again."""
        if self._thread.ident is None:
            while not self._advance(0.0).caught_up:
                self._raise_if_stopped()
            self._thread.start()
        return self

    def stop(self) -> None:
        """End every wait. The ledger stays as it is, and the thread ends with its last request."""
        with self._changed:
            self._stopped.set()
            self._changed.notify_all()

    def now(self) -> float:
        """The chain's time in Unix seconds, carried forward from its last answer."""
        return time.monotonic() + self._clock_offset

    def notify(self) -> None:
        """Have every waiter look again, since something off the chain has changed."""
        with self._changed:
            self._changed.notify_all()

    def wait(
        self, predicate: Callable[[], T], timeout: float | None = None, until: float | None = None
    ) -> T | None:
        """The predicate's first truthy value, or None after `timeout` or at chain time `until`."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._changed:
            while True:
                self._raise_if_stopped()
                if value := predicate():
                    return value
                left_seconds = deadline - time.monotonic()
                if until is not None:
                    left_seconds = min(left_seconds, until - self.now())
                if left_seconds <= 0:
                    return None
                self._changed.wait(min(left_seconds, threading.TIMEOUT_MAX))

    def catch_up(self, block: int | None = None) -> None:
        """Return once the ledger includes `block`, or with None the chain's present head."""
        wanted = self._connection.head().number if block is None else block
        self.wait(lambda: self._block >= wanted and self._rebuilding is None)

    def _follow(self) -> Follower:
        return Follower(
            self._connection,
            self._contracts.addresses,
            self._contracts.first_block,
            confirmations=self._confirmations,
        )

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                self._advance(_POLL_SECONDS if self._outage_began is None else 0.0)
            except ChainError as error:
                if self._outage_began is None and not self._stopped.is_set():
                    self._outage_began = time.monotonic()
                    _log.warning("%s Waiting for it.", error)
                self.notify()
                self._stopped.wait(_RETRY_SECONDS)
            except Exception as error:
                # A ledger that has missed a log must not pass for a current one.
                _log.exception("Cannot follow the chain.")
                self._failure = error
                self.stop()

    def _advance(self, wait_seconds: float) -> Batch:
        batch = self._follower.poll(wait_seconds)
        with self._changed:
            if self._stopped.is_set():
                return batch
            self._note_answer(batch.chain_time)
            if self._outage_began is not None:
                _log.info("The chain is back after %.0f s.", self.outage_seconds)
                self._outage_began = None
            if batch.rewound:
                _log.warning("The chain reorganised after block %d.", batch.cursor.block)
                self._follower, self._rebuilding = self._follow(), Ledger()
            else:
                self._fold(batch)
            self._changed.notify_all()
        return batch

    def _lapsing(self) -> bool:
        silent = time.monotonic() - self._heard > self._lapse_seconds
        return silent or self._outage_began is not None

    def _note_answer(self, chain_time: float) -> None:
        now = time.monotonic()
        if self._steady_since == math.inf:
            self._steady_since = chain_time
        elif self._lapsing():  # an answer that lay unread during a pause tells an old time
            self._steady_since = max(chain_time, self.now())
        # An RPC node that is always slow is no lapse, or no deadline would ever pass.
        self._lapse_seconds = max(_LAPSE_SECONDS, 2 * (now - self._heard))
        self._heard, self._clock_offset = now, chain_time - now

    def _fold(self, batch: Batch) -> None:
        ledger = self.ledger if self._rebuilding is None else self._rebuilding
        try:
            for log in batch.logs:
                ledger.apply(log)
        except ChainError as error:  # The cursor has moved on, so this is no outage to ride out.
            raise StoppedError(str(error)) from error
        self._block = batch.cursor.block
        if batch.caught_up:  # Until then a rebuilt ledger would show the distant past.
            self.ledger, self._rebuilding = ledger, None

    def _raise_if_stopped(self) -> None:
        if self._failure is not None:
            raise StoppedError(f"Cannot follow the chain: {self._failure}") from self._failure
        if self._stopped.is_set():
            raise StoppedError("No longer watching the chain.")
