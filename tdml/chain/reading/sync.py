"""The one loop that follows the chain on a thread, keeps its time, and rides out its outages."""

import logging
import threading
import time
from abc import ABC, abstractmethod

from tdml.chain.connection import ChainError
from tdml.chain.follower import Batch, Follower
from tdml.chain.jsonrpc.provider import waiting_out_rate_limits
from tdml.core.retry import retry

_POLL_SECONDS = 2.0
_ATTENTION_SECONDS = 5.0
_RATE_LIMIT_SECONDS = 5.0
"""A rate limit that lasts longer counts as an outage."""
_RECHECK_SECONDS, _MAX_RETRY_SECONDS = 0.5, 30.0

_log = logging.getLogger(__name__)


class ChainSync(ABC):
    """A subclass says where to read from, and what becomes of each batch."""

    def __init__(self) -> None:
        self.caught_up = False
        self.problem: str | None = None
        """Why the chain is not being followed."""
        self._follower: Follower | None = None
        self._clock_offset = time.time() - time.monotonic()
        self._problem_began = self._attentive_until = 0.0
        self._current_at = 0.0
        """When the last poll began that caught up."""
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tdml-sync", daemon=True)

    @property
    def outage_seconds(self) -> float:
        """How long the chain has been out of reach, or 0 while it answers."""
        return 0.0 if self.problem is None else time.monotonic() - self._problem_began

    @property
    def hole(self) -> str | None:
        """What shows that logs are missing. Until they have come, nothing new may be begun."""
        return follower.hole if (follower := self._follower) else None

    def now(self) -> float:
        """The chain's time in Unix seconds, carried forward from its last answer."""
        return time.monotonic() + self._clock_offset

    def attend(self) -> None:
        """Poll about once a block for the next few seconds. Otherwise calls are rationed."""
        was_idle = not self._attentive()
        self._attentive_until = time.monotonic() + _ATTENTION_SECONDS
        if was_idle and (follower := self._follower):
            follower.schedule.wake()

    def notify(self) -> None:
        """Have every waiter look again."""
        with self._changed:
            self._changed.notify_all()

    def stop(self) -> None:
        """End every wait. No batch is taken in after this; the thread ends with its last poll."""
        with self._changed:
            self._stopped.set()
            self._changed.notify_all()
        if follower := self._follower:
            follower.schedule.close()

    @abstractmethod
    def _follow(self) -> Follower:
        """Called whenever `_follower` is None."""

    @abstractmethod
    def _take(self, batch: Batch) -> None:
        """Called with `_changed` held, before the clock, `caught_up` and `problem` move on."""

    @abstractmethod
    def _fail(self, error: Exception) -> None:
        """The follower may be past logs that were not taken in: stop, or start again."""

    def _drop_follower(self) -> None:
        """The next poll is by a new one, which goes on from what has been taken in."""
        if follower := self._follower:
            follower.schedule.close()
        self._follower = None

    def _attentive(self) -> bool:
        return time.monotonic() < self._attentive_until

    @waiting_out_rate_limits(_RATE_LIMIT_SECONDS)
    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                retry(
                    self._advance,
                    on=ChainError,
                    stop_if=lambda _: self._stopped.is_set(),
                    max_pause_seconds=_MAX_RETRY_SECONDS,
                    sleep=self._pause,
                    warn=self._report,
                )
            except Exception as error:
                if not self._stopped.is_set():
                    self._fail(error)

    def _pause(self, seconds: float) -> None:
        self.notify()  # A waiter may be counting the outage, and `warn` hears of few failures.
        began = time.monotonic()
        while not self._stopped.is_set():
            follower = self._follower
            longest = follower.schedule.retry_seconds if follower else _POLL_SECONDS
            if (left_seconds := began + min(seconds, longest) - time.monotonic()) <= 0:
                return
            self._stopped.wait(min(left_seconds, _RECHECK_SECONDS))

    def _advance(self) -> None:
        follower = self._follower = self._follower or self._follow()
        follower.schedule.attentive = self._attentive
        batch = follower.poll(_POLL_SECONDS if self.caught_up else 0.0)
        with self._changed:
            if self._stopped.is_set():
                return
            if batch.rewound:
                _log.warning("The chain reorganised after block %d.", batch.cursor.block)
            self._take(batch)
            if self.problem is not None:
                _log.info("The chain is back after %.0f s.", self.outage_seconds)
            self._clock_offset = batch.chain_time - time.monotonic()
            self.caught_up, self.problem = batch.caught_up, None
            if batch.caught_up:
                self._current_at = follower.schedule.poll_began
            self.notify()

    def _report(self, problem: object) -> None:
        if self.problem is None:
            self._problem_began = time.monotonic()
            _log.warning("%s Waiting for it.", problem)
        self.caught_up, self.problem = False, str(problem)
        self.notify()
