"""The validator's side of mirroring. The standby polls it, so each knows that the other is up."""

import logging
import time

from tdml.rpc.errors import RefusedError
from tdml.services import messages
from tdml_node.runtime.node import Node

SILENT_SECONDS = 10.0
"""A standby that has not polled for this long is taken to be down."""
_RECHECK_SECONDS = 0.5

_log = logging.getLogger(__name__)


class StandbyLink:
    def __init__(self, node: Node, job: int) -> None:
        self._node, self._id = node, job
        self._heard = time.monotonic()  # after a restart the standby needs a moment to call again
        self._closing: messages.Closing | None = None
        self._poll = messages.StandbyPoll(job)
        self._stuck_at: list[messages.Closing | None] = []
        """What it held when it last kept the job waiting in vain."""
        self._handed_over = False

    @property
    def is_up(self) -> bool:
        recent = time.monotonic() - self._heard < SILENT_SECONDS
        return recent and self._node.job(self._id).standby is not None

    def hear(self, poll: messages.StandbyPoll) -> None:
        self._heard = time.monotonic()
        if self._handed_over:
            raise RefusedError(f"The validator cannot go on with job {self._id}.")
        # Two of its threads poll, and the one with the older news may come second.
        if self._poll.held != self._closing or self._closing is None:
            self._poll = poll
            self._node.watch.notify()

    def next_closing(self, poll: messages.StandbyPoll) -> messages.Closing | None:
        """The attempt that is about to close. If the standby knows of it, this waits a while."""
        if poll.waits:
            self._node.watch.wait(
                lambda: self._closing not in (None, poll.seen), messages.POLL_SECONDS
            )
        return self._closing

    def hand_over(self) -> None:
        """Refuse its polls from now on, so that it queries on the chain and takes over."""
        self._handed_over = True

    def await_mirror(self, closing: messages.Closing, until: float) -> None:
        """Return once the standby holds the attempt, or is down, or at the chain time `until`.

        One that has let that time pass is not waited for again until it has copied something.
        """
        watch = self._node.watch

        def mirrored() -> bool:
            return self._poll.held == closing

        self._closing = closing
        watch.notify()
        while self.is_up and not mirrored() and self._poll.held not in self._stuck_at:
            if watch.now() >= until:
                self._stuck_at = [self._poll.held]
            else:
                watch.wait(mirrored, _RECHECK_SECONDS, until)
        if not mirrored():
            round = closing.attempt.round
            _log.warning("Job %d: closing round %d, which the standby lacks.", self._id, round)
