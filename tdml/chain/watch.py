"""Keeps a ledger in step with the chain, and wakes whoever waits on it."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, Self, TypeVar

from tdml.chain.connection import ChainError, Connection
from tdml.chain.contracts import Contracts
from tdml.chain.dev import has_play_money
from tdml.chain.disk.cache import CachedHistory
from tdml.chain.errors import MissingLogsError
from tdml.chain.follower import Batch, Follower
from tdml.chain.jsonrpc.subscription import Topics
from tdml.chain.ledger import Ledger
from tdml.chain.reading.checked_follower import CheckedFollower
from tdml.chain.reading.sync import ChainSync
from tdml.chain.timing.pacing import chosen_confirmations, transaction_seconds
from tdml.core import TdmlError
from tdml.wallet import Address

T = TypeVar("T")

GRACE_SECONDS = 5.0
"""After a lapse of its own, a node gives others at least this long to meet a deadline."""

_LAPSE_SECONDS = 5.0
_RECHECK_SECONDS = 0.1
_HOLE_SECONDS = 60.0
"""Logs that are missing for longer are an error to whoever waits to catch up."""

_log = logging.getLogger(__name__)


class StoppedError(TdmlError):
    """The watch has stopped, so the wait would never end."""


class Watch(ChainSync):
    """A reorg replaces `ledger` with a new one, so look it up afresh and keep no reference.

    The ledger changes on a background thread, but never while a predicate of `wait` runs.
    With a `folder`, what has been read is kept there, and the next watch goes on from it.
    """

    _NEEDS_ALL_LOGS: ClassVar[bool] = True

    def __init__(
        self,
        connection: Connection,
        contracts: Contracts,
        confirmations: int | None = None,
        folder: Path | None = None,
    ):
        super().__init__()
        new_ledger = partial(Ledger, contracts.deployment, contracts.currency)
        self._history = CachedHistory(contracts, folder, new_ledger)
        if folder and self._NEEDS_ALL_LOGS and self._history.fold.baseline_block is not None:
            self._history.close(saving=False)  # A daemon's file, which lacks the older logs.
            self._history = CachedHistory(contracts, None, new_ledger)
        self.ledger = self._history.fold
        self._connection = connection
        self._contracts = contracts
        self._confirmations = confirmations
        self._prompt: Sequence[Topics] = ()
        self._heard = time.monotonic()
        self._steady_since = math.inf
        self._lapse_seconds = _LAPSE_SECONDS
        self._last_lapse_seconds = math.inf
        self.waits_are_urgent = True
        """Whether each block is read during a `wait`. If not, `attend` says when."""
        self._urgent_waits = 0
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def confirmations(self) -> int:
        return chosen_confirmations(self._connection, self._confirmations)

    @property
    def transaction_seconds(self) -> float:
        """From sending a transaction until the ledger shows it. It is 0 on the dev chain."""
        return transaction_seconds(self._connection, self._confirmations)

    @property
    def grace_seconds(self) -> float:
        """What others get after a lapse. If it held them up too, they need to be mined first."""
        return max(GRACE_SECONDS, min(self._last_lapse_seconds, self.transaction_seconds))

    @property
    def steady_seconds(self) -> float:
        """The time since the last lapse: a start, an outage, or a pause of either side."""
        return 0.0 if self._lapsing() else max(0.0, self.now() - self._steady_since)

    def note_lapse(self) -> None:
        """This node has just failed others, in a way that the watch cannot see."""
        self._steady_since = self.now()

    def passed(self, deadline: float, grace_seconds: float | None = None) -> bool:
        """Whether a deadline can fairly be held against others."""
        grace_seconds = self.grace_seconds if grace_seconds is None else grace_seconds
        return self.now() >= deadline and self.steady_seconds >= grace_seconds

    def wait_with_grace(self, predicate: Callable[[], T], until: float) -> T | None:
        """Like `wait`, but it gives up only once `until` has `passed`."""
        while True:
            value = self.wait(predicate, until=max(until, self.now() + _RECHECK_SECONDS))
            if value or self.passed(until):
                return value

    def batch_commitments(self, but: Address) -> None:
        """Before `start`: let other seats' commitments reach the ledger up to two seconds late.

        If each woke every node, a node's work in a round would grow with the pipelines.
        """
        self._prompt = self._contracts.deployment.concerning(but)

    def start(self) -> Self:
        """Return once caught up. If the chain is down this raises, and can be called again."""
        if self._thread.ident is None:
            self._read_backlog()
            self._thread.start()
        return self

    def read(self) -> Ledger:
        """Instead of `start`: catch up once, and stop."""
        try:
            self._read_backlog()
        finally:
            self.stop()
        return self.ledger

    def stop(self) -> None:
        super().stop()
        self._history.close(saving=self._is_checked())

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
                with self._attending() if self.waits_are_urgent else contextlib.nullcontext():
                    self._changed.wait(min(left_seconds, threading.TIMEOUT_MAX))

    def catch_up(self, block: int | None = None) -> None:
        """Return once the ledger includes `block`, or with None the chain's present head.

        That takes as long as the block's confirmations do.
        """
        wanted = self._connection.head().number if block is None else block
        if follower := self._follower:
            follower.expect(wanted)
        with self._changed, self._attending():
            self.wait(partial(self._includes, wanted))

    def refresh(self) -> None:
        """Return once the ledger includes all that is confirmed by now."""
        if not self.confirmations:
            self.catch_up()
            return
        # Only a poll can tell what is confirmed: the chain may have finality, or be quiet.
        asked = time.monotonic()
        if follower := self._follower:
            follower.schedule.request_poll()
        self.attend()
        while not self.wait(lambda: self._includes(-1) and self._current_at >= asked, 1.0):
            self.attend()
            if self.problem:
                self._connection.head()  # It waits out a rate limit, and raises in an outage.

    @contextlib.contextmanager
    def _attending(self) -> Iterator[None]:
        """With `_changed` held."""
        self.attend()
        self._urgent_waits += 1
        try:
            yield
        finally:
            self.attend()
            self._urgent_waits -= 1

    def _includes(self, block: int) -> bool:
        if (hole := self.hole) and self.outage_seconds > _HOLE_SECONDS:
            raise MissingLogsError(hole)
        return self._history.cursor.block >= block and self.ledger is self._history.fold

    def _attentive(self) -> bool:
        return self._urgent_waits > 0 or super()._attentive()

    def _read_backlog(self) -> None:
        saved = self._history.cursor
        while not self.caught_up:
            self._raise_if_stopped()
            self._advance()
            if self.caught_up and saved.hash and self._history.cursor == saved:
                saved = self._history.trail.origin
                self._forget_unconfirmed()
        self._history.save()

    def _forget_unconfirmed(self) -> None:
        """The file may be ahead: its writer waited for fewer blocks, or a test chain was reverted.

        Where money is real, a node that is behind the file only lags.
        """
        read, head = self._history.cursor.block, self._connection.head().number
        height = head if has_play_money(self._connection) else max(head, read)
        if read > (confirmed := height - self.confirmations):
            self._history.rewind(confirmed)
            self._drop_follower()
            self.caught_up = False

    def _advance(self) -> None:
        super()._advance()
        if self._is_checked():
            self._history.save_if_due()

    def _is_checked(self) -> bool:
        """Only that is saved, since the next start could not tell how far back to read again."""
        return not ((follower := self._follower) and follower.logs_uncompared)

    def _follow(self) -> Follower:
        return CheckedFollower(
            self._connection,
            [self._contracts],
            self._folds,
            self._history.trail,
            confirmations=self._confirmations,
            prompt=self._prompt,
            trusting=True,
        )

    def _folds(self) -> Sequence[Ledger]:
        with self._changed:  # Another thread may be folding it afresh, to include a job.
            return [self._history.fold]

    def _take(self, batch: Batch) -> None:
        if batch.caught_up:  # A backlog is part of the lapse, since the ledger is still behind.
            self._note_answer(batch.chain_time)
        elif self.problem is not None:
            self._steady_since = max(self._steady_since, batch.chain_time)
        history = self._history
        if batch.rewound:
            history.rewind(batch.cursor.block)
            if history.cursor != batch.cursor:
                self._drop_follower()
            return
        try:
            history.extend(batch.logs, batch.cursor)
        except BaseException as error:
            self._drop_follower()  # It is past logs that were not taken in.
            if isinstance(error, ChainError):  # This is no outage to ride out.
                raise StoppedError(str(error)) from error
            raise
        if batch.caught_up:  # Until then a rewound ledger lacks what the new branch has too.
            self.ledger = history.fold

    def _fail(self, error: Exception) -> None:
        # A ledger that has missed a log must not pass for a current one.
        _log.exception("Cannot follow the chain.")
        self._failure = error
        self.stop()

    def _lapsing(self) -> bool:
        silent = time.monotonic() - self._heard > self._lapse_seconds
        return silent or self.problem is not None

    def _note_answer(self, chain_time: float) -> None:
        now = time.monotonic()
        if self._steady_since == math.inf:
            self._steady_since = chain_time
        elif self._lapsing():  # an answer that lay unread during a pause tells an old time
            self._steady_since = max(chain_time, self.now())
            self._last_lapse_seconds = now - self._heard
        # An RPC node that is always slow is no lapse, or no deadline would ever pass.
        self._lapse_seconds = max(_LAPSE_SECONDS, 2 * (now - self._heard))
        self._heard = now

    def _raise_if_stopped(self) -> None:
        if self._failure is not None:
            raise StoppedError(f"Cannot follow the chain: {self._failure}") from self._failure
        if self._stopped.is_set():
            raise StoppedError("No longer watching the chain.")
