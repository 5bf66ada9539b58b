"""Where an auditor gets what the seats did not hand in with their updates."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from tdml.core import Digest
from tdml.judging.context import Deliveries, RoundContext
from tdml.protocol.state import Seat

ClosedRound = tuple[RoundContext, Deliveries]
OpenRound = Callable[[int], ClosedRound | None]
"""Gives an earlier round of the job by its number, as it stood when it advanced."""


class EvidenceSource(Protocol):
    """The auditor's way to the trainers, and to the job's past. Each call blocks."""

    def request(self, seat: Seat, digests: Collection[Digest]) -> bool:
        """Ask for blobs, and say whether they are now among the artifacts."""

    def challenge(self, seat: Seat, digests: Collection[Digest]) -> bool:
        """Ask again on the chain, and say whether the seat answered there in time."""

    def earlier_round(self, number: int) -> ClosedRound | None: ...


@dataclass(frozen=True)
class StoredEvidence:
    """For an audit after the fact, which has only what was stored."""

    open_round: OpenRound | None = None

    def request(self, seat: Seat, digests: Collection[Digest]) -> bool:
        return not digests

    def challenge(self, seat: Seat, digests: Collection[Digest]) -> bool:
        return True

    def earlier_round(self, number: int) -> ClosedRound | None:
        return self.open_round(number) if self.open_round else None
