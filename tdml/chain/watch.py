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

_POLL_SECONDS = 2.0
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

    def poke(self) -> None:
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
                self.poke()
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
            self._clock_offset = batch.chain_time - time.monotonic()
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
