"""Drawing the batches that the validator replays, and sending them to it."""

import logging
import random
import secrets
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tdml.core import TdmlError
from tdml.core.retry import retry
from tdml.rpc.errors import PASSING_ERRORS
from tdml.services.serving import Sample
from tdml.serving.answers import Replica

SUSPECTS_PER_WINDOW = 4
"""So many of a replica's failures are always replayed. The rest are drawn as any batch is."""
MAX_QUEUED_BYTES = 64 * 2**20
_RECORD_BYTES = 4096
"""What a sample counts for besides its columns."""

_log = logging.getLogger("tdml")


class Drawn(NamedTuple):
    replica: Replica
    sample: Sample
    columns: bytes

    @property
    def size_bytes(self) -> int:
        return len(self.columns) + _RECORD_BYTES


class SampleUploads:
    """A bounded queue, and the thread that empties it. `send` raises what the validator does."""

    def __init__(self, send: Callable[[Sample, bytes], object], patience_seconds: float) -> None:
        self._send, self._patience_seconds = send, patience_seconds
        self._changed = threading.Condition()
        self._queued: deque[Drawn] = deque()
        self._queued_bytes, self._closed = 0, False
        self.sent = self.lost = self._dropped = 0

    def put(self, drawn: Drawn, *, always: bool = False) -> bool:
        """False if there is no room."""
        with self._changed:
            if self._queued_bytes >= MAX_QUEUED_BYTES and not always:
                self._note_lost("it takes them more slowly than they are drawn")
                return False
            self._queued.append(drawn)
            self._queued_bytes += drawn.size_bytes
            self._changed.notify_all()
            return True

    def holds_any_of(self, replica: Replica) -> bool:
        with self._changed:
            return any(each.replica == replica for each in self._queued)

    def note_dropped(self, total: int) -> None:
        """Of those that were sent, the validator says that it could not replay so many."""
        if total.bit_length() > self._dropped.bit_length():
            _log.warning(
                "The validator could not replay %d of the audit samples, so a wrong answer among "
                "them convicts nobody. Its log has the cause.",
                total,
            )
        self._dropped = max(self._dropped, total)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def run(self) -> None:
        """Until it is closed."""
        while drawn := self._next():
            try:
                retry(
                    partial(self._send, drawn.sample, drawn.columns),
                    on=PASSING_ERRORS,
                    stop_if=lambda _: self._closed,
                    seconds=self._patience_seconds,
                    max_pause_seconds=1,
                )
                self.sent += 1
            except TdmlError as error:
                self._note_lost(error)
            with self._changed:
                self._queued_bytes -= self._queued.popleft().size_bytes

    def _next(self) -> Drawn | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queued or self._closed)
            return None if self._closed else self._queued[0]

    def _note_lost(self, why: object) -> None:
        self.lost += 1
        if self.lost.bit_count() == 1 and not self._closed:
            _log.warning("The validator has missed %d of the audit samples: %s", self.lost, why)


class Sampler:
    """For one replica. Each draw is secret, and made after the answer has been signed.

    In a window in which no batch is drawn, one of its batches is, each as likely as the next.
    """

    def __init__(
        self, rate: float, uploads: SampleUploads, chance: random.Random | None = None
    ) -> None:
        self._rate, self._uploads = rate, uploads
        self._chance, self._lock = chance or secrets.SystemRandom(), threading.Lock()
        self._batches = self._suspects = 0
        self._reserve: Drawn | None = None
        self._has_drawn = False

    def offer(self, batch: Drawn, *, suspect: bool = False) -> None:
        with self._lock:
            self._suspects += suspect
            if suspect and self._suspects <= SUSPECTS_PER_WINDOW:
                # It is no draw: a replica could fail on purpose, to be let off the window's one.
                self._uploads.put(batch, always=True)
            elif self._chance.random() < self._rate and self._uploads.put(batch):
                self._has_drawn, self._reserve = True, None
            elif not self._has_drawn:
                self._batches += 1
                if self._chance.randrange(self._batches) == 0:
                    self._reserve = batch

    def end_window(self) -> None:
        """Also when the replica leaves."""
        with self._lock:
            if self._reserve:
                self._uploads.put(self._reserve, always=True)
            self._batches = self._suspects = 0
            self._reserve, self._has_drawn = None, False
