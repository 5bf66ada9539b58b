"""The two ways in which a validator ends a job: for the job's fault, and for its own."""

import logging
import threading

from tdml.protocol.state import EndReason, JobState
from tdml_node.runtime.node import Node
from tdml_node.validator.standby_link import StandbyLink

_RECHECK_SECONDS = 0.5

_log = logging.getLogger(__name__)


class JobEnding:
    def __init__(self, node: Node, job: int, standby: StandbyLink) -> None:
        self._node, self._id, self._standby = node, job, standby
        self.turn = threading.RLock()
        """Held from deciding on a call that moves the job on until the ledger shows it."""
        self.fault: str | None = None
        """Why this node cannot go on with the job, if it cannot."""

    @property
    def acting(self) -> bool:
        """Whether the job still runs, and this node runs it."""
        return self._job.running and self._job.validator == self._node.address

    def abandon(self, reason: str) -> None:
        """In version 2, an attempt that has commitments must still be sealed, judged and closed."""
        with self.turn:
            if self.acting and self._job.stopping is not EndReason.ABANDONED:
                _log.warning("Job %d: ending it. %s", self._id, reason)
                self._node.send(self._node.contracts.abandon, self._id, reason)

    def note_fault(self, reason: str) -> None:
        """From now on the node's one duty is to `give_up`."""
        self.fault = self.fault or reason
        self._node.watch.notify()

    def give_up(self, margin_seconds: float) -> None:
        """Leave the job to the standby, or else end it. Seats that have committed are paid."""
        node, reason = self._node, self.fault or ""
        if self._job.contracts_version == 1:
            self.abandon(reason)
            return
        if self._standby.is_up:
            _log.error("Job %d: leaving it to the standby. %s", self._id, reason)
            self._standby.hand_over()
        while self.acting and self._standby.is_up:
            if node.watch.now() > self._job.wind_up_deadline - margin_seconds:
                break
            node.watch.wait(lambda: not self.acting, _RECHECK_SECONDS)
        with self.turn:
            if self.acting:
                _log.error("Job %d: ending it at this node's cost. %s", self._id, reason)
                node.send(node.contracts.drop_job, self._id, reason)

    @property
    def _job(self) -> JobState:
        return self._node.job(self._id)
