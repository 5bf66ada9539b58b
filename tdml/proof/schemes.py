"""The kinds of audit. Each says what a trace stores, what is drawn, and what a bond must cover."""

import math
from abc import ABC, abstractmethod
from fractions import Fraction
from typing import TYPE_CHECKING, ClassVar

from tdml.core import Digest
from tdml.core.versions import AuditName
from tdml.proof.sampling import audit_count, draw_round, draw_segments

if TYPE_CHECKING:
    from tdml.protocol.state import Seat

ROLLBACK_ROUNDS = 2
"""A default bond pays for undoing at least so many rounds."""
MAX_ROLLBACK_ROUNDS, MAX_STATE_INTERVAL = 20, 32


class AuditScheme(ABC):
    """Throughout, `rate` is the job's `audit_rate`. No scheme changes the model."""

    checkpoints: ClassVar[bool]
    """Whether each segment ends in one. Without them, a replay is always of a whole round."""
    kept_states: ClassVar[int]
    """Of how many rounds a trainer keeps them. For a deeper rollback the validator replays."""

    @abstractmethod
    def draw(self, seed: Digest, seat: "Seat", segments: int, rate: float) -> tuple[int, ...]:
        """The segments of a seat's round that are replayed."""

    @abstractmethod
    def replayed_share(self, rate: float, segments: int, state_interval: int | None) -> float:
        """The part of honest work that is replayed on average, if nobody is suspect."""

    @abstractmethod
    def state_interval(self, rate: float) -> int:
        """The most rounds from one carried state that the validator holds to the next."""

    @abstractmethod
    def rebuilt_rounds(self, rate: float, rounds: int) -> int:
        """Those that the time for judging must allow for, if a seat hides its state."""

    @abstractmethod
    def rollback_rounds(self, rate: float, rounds: int) -> int:
        """How many the default bond pays for undoing, in a job of so many."""

    @abstractmethod
    def least_bond(self, wage: int, rate: float) -> int:
        """Below it, a seat that does no work expects a gain. At a rate of 0 no bond stops that."""


class SegmentAudits(AuditScheme):
    """Some segments of every seat's every round, each from its checkpoint."""

    checkpoints, kept_states = True, 2

    def draw(self, seed: Digest, seat: "Seat", segments: int, rate: float) -> tuple[int, ...]:
        return draw_segments(seed, seat.address, segments, rate)

    def replayed_share(self, rate: float, segments: int, state_interval: int | None) -> float:
        return audit_count(rate, segments) / segments

    def state_interval(self, rate: float) -> int:
        # Every deadline for judging allows for replaying five rounds: three to rebuild a state,
        # and the seat's own round twice.
        return 4

    def rebuilt_rounds(self, rate: float, rounds: int) -> int:
        return 0

    def rollback_rounds(self, rate: float, rounds: int) -> int:
        return ROLLBACK_ROUNDS

    def least_bond(self, wage: int, rate: float) -> int:
        return 0  # it is caught in its first round, and so is never paid


class RoundAudits(AuditScheme):
    """All of some pipelines' rounds. The states that they start from are the only ones fetched."""

    checkpoints, kept_states = False, 12

    def draw(self, seed: Digest, seat: "Seat", segments: int, rate: float) -> tuple[int, ...]:
        return tuple(range(segments)) if draw_round(seed, seat.pipeline, rate) else ()

    def replayed_share(self, rate: float, segments: int, state_interval: int | None) -> float:
        if state_interval is None:
            return rate
        # Multiplied out, since a power's last bit differs between C libraries.
        undrawn = (math.prod([1 - rate] * rounds) for rounds in range(state_interval))
        return 1 / math.fsum(undrawn)

    def state_interval(self, rate: float) -> int:
        # The draw misses a pipeline for three times the mean gap in one case of twenty.
        return _mean_gaps(3, rate, MAX_STATE_INTERVAL)

    def rebuilt_rounds(self, rate: float, rounds: int) -> int:
        return min(self.state_interval(rate), rounds - 1)

    def rollback_rounds(self, rate: float, rounds: int) -> int:
        return max(ROLLBACK_ROUNDS, min(_mean_gaps(2, rate, MAX_ROLLBACK_ROUNDS), rounds - 1))

    def least_bond(self, wage: int, rate: float) -> int:
        chance = Fraction(str(rate))
        return math.floor(wage * (1 - chance) / chance) + 1 if 0 < chance < 1 else 0


_SCHEMES: dict[AuditName | None, AuditScheme] = {None: SegmentAudits(), "rounds": RoundAudits()}


def scheme_named(audit: AuditName | None) -> AuditScheme:
    """By a recipe's or a notice's `audit`."""
    return _SCHEMES[audit]


def _mean_gaps(times: int, rate: float, most: int) -> int:
    """So many times the mean number of rounds from one draw of a pipeline to the next."""
    return min(math.ceil(times / Fraction(str(rate))), most) if rate else most
