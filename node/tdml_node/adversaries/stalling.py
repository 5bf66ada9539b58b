"""Trainers that take all the time that the validator will give them, and open nothing."""

from tdml.core import Digest
from tdml.proof.trace import Delivery
from tdml.protocol.state import AttemptState
from tdml_node.compute.seat_session import SeatSession

_MARGIN_SECONDS = 3.0
_PAUSE_SECONDS = 0.5


class UnopeningSeat(SeatSession):
    """It goes on asking what it owes, and opens none of it. It does answer a challenge."""

    def open_blobs(self, attempt: AttemptState, digests: tuple[Digest, ...]) -> None:
        self.node.watch.wait(lambda: not self.open(attempt), _PAUSE_SECONDS)


class StallingSeat(UnopeningSeat):
    """It also hands in at the last moment."""

    def deliver(self, attempt: AttemptState, delivery: Delivery) -> None:
        last_moment = attempt.commit_deadline - _MARGIN_SECONDS
        self.node.watch.wait(lambda: not self.open(attempt), until=last_moment)
        super().deliver(attempt, delivery)
