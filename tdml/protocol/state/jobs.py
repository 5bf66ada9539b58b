"""A job, with its seats, attempts, appeals and money."""

import math
from bisect import bisect
from collections.abc import Iterator
from enum import StrEnum
from heapq import merge
from itertools import chain, islice
from operator import attrgetter

from msgspec import field

from tdml.core import Digest, Record
from tdml.core.units import ETHER, Currency
from tdml.protocol.state.appeals import AppealState
from tdml.protocol.state.attempts import AttemptState
from tdml.protocol.state.pipelines import PipelineState, Seat, seat_in
from tdml.protocol.state.stamp import Stamp
from tdml.protocol.terms import BPS, Role, Terms
from tdml.wallet import Address


class JobStatus(StrEnum):
    POSTED = "posted"
    """The validator has not accepted yet."""
    HIRING = "hiring"
    """No round is open: before the first, and between any two."""
    TRAINING = "training"
    """A round is open and takes commitments."""
    JUDGING = "judging"
    """The open round is sealed."""
    ENDED = "ended"
    """No more rounds; the money waits for the appeal window."""
    SETTLED = "settled"


class EndReason(StrEnum):
    COMPLETED = "completed"
    DECLINED = "declined"
    ABANDONED = "abandoned"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    OUT_OF_ATTEMPTS = "out-of-attempts"
    OUT_OF_RESERVE = "out-of-reserve"
    OVERTURNED = "overturned"


class Dismissal(Record, frozen=True):
    address: Address
    reason: str
    at: Stamp


class Announcement(Record, frozen=True):
    author: Address
    text: str
    at: Stamp


class JobState(Record, frozen=True):
    id: int
    client: Address
    terms: Terms
    notice: bytes
    budget: int
    reserve: int
    """The part of the budget that nothing has a claim on yet."""
    status: JobStatus
    deadline: int
    """After it a standby can take over, and anyone can settle a job that has ended."""
    model: Digest
    posted: Stamp
    pipelines: tuple[PipelineState, ...]
    rounds_done: int = 0
    accepted: Stamp | None = None
    applicants: dict[Address, Role] = field(default_factory=dict)
    """Those that still wait for a seat, in order of application."""
    barred: frozenset[Address] = frozenset()
    """Dismissed or convicted: they cannot sit in this job again."""
    dismissals: tuple[Dismissal, ...] = ()
    announcements: tuple[Announcement, ...] = ()
    history: tuple[AttemptState, ...] = ()
    """The attempts that are over."""
    current: AttemptState | None = None
    """The open attempt."""
    earned: dict[Address, int] = field(default_factory=dict)
    """Wages and fees so far, before any forfeit."""
    convicted: frozenset[Address] = frozenset()
    """Whose bond settlement burns, as things stand. The validator can be among them."""
    fees_forfeited: bool = False
    appeals: tuple[AppealState, ...] = ()
    end_reason: EndReason | None = None
    end_note: str = ""
    """The validator's own words, if it declined or abandoned the job."""
    ended: Stamp | None = None
    payouts: dict[Address, int] = field(default_factory=dict)
    """Fees included. With `refund` they add up to the budget."""
    slashed: dict[Address, int] = field(default_factory=dict)
    """What each bond has lost."""
    refund: int = 0
    settled: Stamp | None = None

    contracts_version: int = 1
    currency: Currency = ETHER
    compensation: dict[Address, int] = field(default_factory=dict)
    """What each has been paid out of bonds: wages in the client's stead, and a panel's fees."""
    bonded: frozenset[Address] = frozenset()
    """Of the validator and the standby, those that have accepted."""
    asks: dict[Address, int] = field(default_factory=dict)
    """Each applicant's wage for a whole share."""
    staffings: int = 0
    resigned: dict[Address, int] = field(default_factory=dict)
    """When each did. One that still has its seat leaves it at the next close."""
    left: dict[Address, int] = field(default_factory=dict)
    """When each lost its seat. An appeal window later its bond can be released."""
    released: frozenset[Address] = frozenset()
    stopping: EndReason | None = None
    """Why the job will end at the next close, or with the last of its late work."""
    extensions: int = 0
    query_deadline: int | None = None
    """Until when the validator can answer its standby's query."""
    next_query: int = 0
    """How many attempts there must be before the standby may query again."""
    taken_over: Stamp | None = None
    ended_event: int = 0
    """The number of the event that ended it. These numbers order what happens in one block."""
    settlement_order: tuple[Address, ...] = ()
    """The order in which settlement took the parties, on which its rounding depends."""
    open_late: tuple[AttemptState, ...] = ()
    """Late work that is not over. Its pipelines sit out the rounds that open meanwhile."""
    late_history: tuple[AttemptState, ...] = ()
    """Late work that is over."""

    @property
    def validator(self) -> Address:
        """The one that runs the job now."""
        return (
            self.terms.standby if self.taken_over and self.terms.standby else self.terms.validator
        )

    @property
    def standby(self) -> Address | None:
        """The one that could still take over."""
        return None if self.taken_over else self.terms.standby

    @property
    def wind_up_deadline(self) -> int:
        """After it anyone can wind up a job that still runs."""
        waits = self.standby and self.accepted
        return self.deadline + (self.terms.challenge_timeout if waits else 0)

    @property
    def seat_stake(self) -> int:
        """What a hire locks: the bond and, in version 2, the bond for appealing a conviction."""
        prepaid = self.contracts_version > 1 and self.terms.has_panel
        return self.terms.bond + (self.terms.appeal_bond if prepaid else 0)

    @property
    def audits_pending(self) -> bool:
        """If the job ends so, its validator's bond pays for the attempts that await them."""
        outcomes = (each.outcome for each in reversed(self.history) if each.outcome)
        return not next((outcome.audited for outcome in outcomes), True)

    def wage(self, attempt: AttemptState, seat: Seat) -> int:
        """What the seat's work in the attempt is worth, if it is paid in full."""
        terms, pipeline = self.terms, attempt.pipeline(seat.pipeline)
        trains = pipeline is not None and seat.role is Role.TRAINER
        share_bps = pipeline.shares_bps[seat.stage] if pipeline and trains else BPS
        ask = self.asks.get(seat.address, terms.trainer_wage(BPS) if trains else terms.server_wage)
        usage_bps = attempt.outcome.usage_bps.get(seat.address, BPS) if attempt.outcome else 0
        share = share_bps * (BPS**2 - terms.metered_bps * (BPS - usage_bps))
        return ask * (share * attempt.share_bps * 10**6 // BPS**4) // 10**6

    @property
    def running(self) -> bool:
        return self.status not in (JobStatus.ENDED, JobStatus.SETTLED)

    @property
    def finishing(self) -> bool:
        """Whether it has had its last round, and ends once its late work is over."""
        return bool(self.running and self.stopping) and not (self.current or self.audits_pending)

    @property
    def open_work(self) -> tuple[AttemptState, ...]:
        """The open attempt, and all late work that is not over."""
        return (self.current, *self.open_late) if self.current else self.open_late

    @property
    def past_work(self) -> tuple[AttemptState, ...]:
        """The attempts and the late work that are over, in the order in which they ended."""
        if not self.late_history:
            return self.history
        return tuple(merge(self.history, self.late_history, key=attrgetter("over_event")))

    @property
    def attempts(self) -> tuple[AttemptState, ...]:
        return self.history if self.current is None else (*self.history, self.current)

    @property
    def next_attempt(self) -> tuple[int, int]:
        """The round and attempt that are open, or else that would open next."""
        round = self.rounds_done + 1
        return round, 1 + next((a.attempt for a in reversed(self.history) if a.round == round), 0)

    @property
    def seats(self) -> tuple[Seat, ...]:
        return tuple(seat for pipeline in self.pipelines for seat in pipeline.seats)

    @property
    def open_appeals(self) -> tuple[AppealState, ...]:
        return tuple(appeal for appeal in self.appeals if appeal.ruling is None)

    def is_same_job(self, other: "JobState | None") -> bool:
        """A reorg can move a job to another block, or give its number to another job."""
        return other is not None and (other.client, other.terms) == (self.client, self.terms)

    def seat(self, address: Address) -> Seat | None:
        return seat_in(self.pipelines, address)

    def completion_of(self, round: int) -> AttemptState | None:
        """The attempt with which a round advanced, unless that was undone."""
        attempts = (each for each in reversed(self.history) if each.round == round)
        last = next(attempts, None)
        return last if last and last.outcome and last.outcome.advanced and not last.undone else None

    def attempt(self, round: int, attempt: int, seat: Address | None = None) -> AttemptState | None:
        """If `seat` was late in it, that seat's late work."""
        late = (each for each in (*self.open_late, *self.late_history) if seat and each.seat(seat))
        candidates, wanted = chain(late, reversed(self.attempts)), (round, attempt)
        return next((each for each in candidates if (each.round, each.attempt) == wanted), None)

    def attempt_of(self, address: Address) -> AttemptState | None:
        """The open attempt or late work in which the address has a seat."""
        return next((each for each in self.open_work if each.seat(address)), None)

    def work_of(self, address: Address) -> Iterator[AttemptState]:
        """The attempts and late work that are over and in which it had a seat, latest first."""
        past = reversed(self.history), reversed(self.late_history)
        latest_first = merge(*past, key=attrgetter("over_event"), reverse=True)
        return (each for each in latest_first if each.seat(address))

    def late_work_of(self, attempt: AttemptState) -> list[AttemptState]:
        """That of the pipelines which an attempt went on without, whether or not it is over."""
        over = self.late_history
        first = bisect(over, attempt.over_event or math.inf, key=attrgetter("over_event"))
        late = chain(self.open_late, (over[index] for index in range(first, len(over))))
        own = (each for each in late if each.is_part_of(attempt))
        return list(islice(own, len(attempt.late_pipelines)))

    def still_open(self, attempt: AttemptState) -> AttemptState | None:
        """That attempt or late work as it stands now, unless it is over."""
        return next((each for each in self.open_work if each.key == attempt.key), None)
