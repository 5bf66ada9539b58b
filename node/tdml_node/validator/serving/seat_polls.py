"""Which of a service's seats are alive, and have committed to its next window."""

import time

from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.state import JobState, PipelineState, Seat
from tdml.rpc.errors import RefusedError
from tdml.serving.windows import commitment_to, next_window
from tdml.wallet import Address
from tdml_node.runtime.node import Node

SILENT_SECONDS = 10.0
"""A seat that has not polled for this long is taken to be down."""


class SeatPolls:
    """It is all in memory: each poll repeats what a restart would lose."""

    def __init__(self, node: Node) -> None:
        self._node, self._started = node, time.monotonic()
        self._latest: dict[Address, tuple[SignedCommitment, float]] = {}

    def hear(self, job: JobState, seat: Seat, signed: SignedCommitment | None) -> bool:
        """Whether that is the commitment which is due. Nothing else is a sign of life."""
        if signed is None or signed.commitment != commitment_to(job, seat, *next_window(job)):
            return False
        known = self._fresh(seat.address) == signed
        if not known and signed.recover(self._node.contracts.domain) != seat.address:
            raise RefusedError("That commitment does not bear the caller's signature.")
        self._latest[seat.address] = signed, time.monotonic()
        if not known:
            self._node.watch.notify()
        return True

    def commitment_of(self, job: JobState, seat: Seat) -> SignedCommitment | None:
        """To the next window, if the seat still polls."""
        signed, due = self._fresh(seat.address), commitment_to(job, seat, *next_window(job))
        return signed if signed and signed.commitment == due else None

    def commitments_of(self, job: JobState, pipeline: PipelineState) -> list[SignedCommitment]:
        """Those of all its seats, or else none."""
        found = [signed for seat in pipeline.seats if (signed := self.commitment_of(job, seat))]
        return found if pipeline.staffed and len(found) == len(pipeline.seats) else []

    def heard_at(self, address: Address) -> float:
        """By the monotonic clock. After a restart, a seat needs a moment to call again."""
        return latest[1] if (latest := self._latest.get(address)) else self._started

    def is_silent(self, address: Address, seconds: float = 0.0) -> bool:
        """Whether it is down, and has been for `seconds` more. This node's lapses do not count."""
        silent_seconds = time.monotonic() - self.heard_at(address)
        return min(silent_seconds, self._node.watch.steady_seconds) > SILENT_SECONDS + seconds

    def _fresh(self, address: Address) -> SignedCommitment | None:
        latest = self._latest.get(address)
        return latest[0] if latest and time.monotonic() - latest[1] <= SILENT_SECONDS else None
