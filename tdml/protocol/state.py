"""What the chain knows about nodes and jobs, as frozen records.

Amounts are in wei, or in a token's smallest unit. Times are in Unix seconds by the chain's clock,
and a deadline has passed once the clock is beyond it.
Rounds, attempts, jobs and appeals count from 1; pipelines and stages from 0.
The dicts in these records are never changed in place.
"""

import math
from bisect import bisect
from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property
from heapq import merge
from itertools import chain, islice
from operator import attrgetter

from msgspec import field

from tdml.core import Digest, Record
from tdml.core.units import ETHER, Currency
from tdml.protocol.commitment import SERVER_STAGE, SignedCommitment
from tdml.protocol.terms import BPS, Role, Ruling, Terms, Verdict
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


class Stamp(Record, frozen=True):
    """Where and when something happened on the chain."""

    block: int
    timestamp: int
    transaction: str


class NodeState(Record, frozen=True):
    address: Address
    role: Role
    listing: bytes
    registered: Stamp
    stake: int = 0
    """Free and locked together."""
    locked: int = 0
    balance: int = 0
    """Earned and not yet withdrawn."""
    admitted: bool = False
    pools: tuple[Digest, ...] = ()
    """Those for whose panels it has volunteered."""

    @property
    def free_stake(self) -> int:
        return self.stake - self.locked


class Seat(Record, frozen=True):
    address: Address
    pipeline: int
    stage: int
    """`SERVER_STAGE` for the server."""

    @property
    def role(self) -> Role:
        return Role.SERVER if self.stage == SERVER_STAGE else Role.TRAINER

    def computes(self, terms: Terms) -> bool:
        return self.role is Role.TRAINER or terms.servers_commit


class PipelineState(Record, frozen=True, dict=True):
    index: int
    server: Address | None = None
    requested: bool = False
    """The server has asked for trainers, and has not staffed the pipeline since."""
    trainers: tuple[Address | None, ...] = ()
    """In stage order, with None for a vacancy."""
    shares_bps: tuple[int, ...] = ()
    plan: bytes = b""

    @property
    def staffed(self) -> bool:
        return self.server is not None and bool(self.trainers) and None not in self.trainers

    @cached_property
    def seats(self) -> tuple[Seat, ...]:
        """The filled seats, the server's first."""
        stages = [(SERVER_STAGE, self.server), *enumerate(self.trainers)]
        return tuple(Seat(who, self.index, stage) for stage, who in stages if who is not None)


def _seat_in(pipelines: tuple[PipelineState, ...], address: Address) -> Seat | None:
    for pipeline in pipelines:
        if address == pipeline.server or address in pipeline.trainers:
            return next(seat for seat in pipeline.seats if seat.address == address)
    return None


class Dismissal(Record, frozen=True):
    address: Address
    reason: str
    at: Stamp


class Announcement(Record, frozen=True):
    author: Address
    text: str
    at: Stamp


class Challenge(Record, frozen=True):
    segments: tuple[int, ...]
    deadline: int
    at: Stamp
    answer: Digest | None = None


class Rollback(Record, frozen=True):
    round: int
    """The first that is undone."""
    seat: Address
    """Who forged it."""


class Outcome(Record, frozen=True):
    """What the validator said when it closed an attempt."""

    secret: bytes
    model: Digest
    """The starting model again, unless `advanced`. A rollback takes the job further back."""
    report: Digest
    advanced: bool
    loss: float | None
    verdicts: dict[Address, Verdict]
    reasons: dict[Address, int]
    at: Stamp
    rollback: Rollback | None = None
    audited: bool = True
    """Whether every audit that had been drawn, in this attempt or before, had finished."""
    usage_bps: dict[Address, int] = field(default_factory=dict)
    """Of each seat whose usage was less than whole."""


class AttemptState(Record, frozen=True):
    """An attempt at a round, or the late work of one pipeline that its quorum went on without.

    Late work keeps its attempt's numbers, starting model and opening. It has a secret, a seal, a
    report and a close of its own, and later rounds run meanwhile.
    """

    round: int
    attempt: int
    pipelines: tuple[PipelineState, ...]
    """Those that take part and are not late, as they stood at the opening, in ascending order."""
    start_model: Digest
    secret_hash: Digest
    commit_deadline: int
    judge_deadline: int
    opened: Stamp
    commitments: dict[Address, SignedCommitment] = field(default_factory=dict)
    """Each seat's first commitment."""
    committed_at: dict[Address, int] = field(default_factory=dict)
    delivered: frozenset[Address] = frozenset()
    """Servers that posted their trainers' commitments. Empty under `servers_commit`."""
    equivocated: dict[Address, SignedCommitment] = field(default_factory=dict)
    """The second, different commitment of each seat that signed two."""
    sealed: Stamp | None = None
    challenges: dict[Address, Challenge] = field(default_factory=dict)
    outcome: Outcome | None = None
    """None while it is open, and for good if the job ended or changed hands under it."""
    wages: dict[Address, int] = field(default_factory=dict)
    """What the attempt paid. A conviction or an appeal can still change what a seat receives."""
    previous_updates: dict[Address, Digest] = field(default_factory=dict)
    """For each trainer whose pipeline goes on from the round before, its gradient hash then."""
    undone: bool = False
    """Whether a rollback has gone back to before this attempt."""
    by_standby: bool = False
    compensation: dict[Address, int] = field(default_factory=dict)
    """What the validator's bond paid to the seats of an attempt that was never closed."""
    over_event: int = 0
    """The number of the job's event that closed or dropped it."""
    late_pipelines: tuple[int, ...] = ()
    """Those that the attempt went on without."""
    late_event: int = 0
    """If this is the late work of one of those, the number of the event that made it so."""
    dropped: Stamp | None = None
    share_bps: int = BPS
    """The part of a wage that its work earns."""

    @property
    def late(self) -> bool:
        return bool(self.late_event)

    @property
    def key(self) -> tuple[Stamp, int | None]:
        """Tells it from any other, also from one that a reorg has given the same numbers."""
        return self.opened, self.pipelines[0].index if self.late else None

    @property
    def seats(self) -> tuple[Seat, ...]:
        return tuple(seat for pipeline in self.pipelines for seat in pipeline.seats)

    @property
    def paid_pipelines(self) -> tuple[int, ...]:
        """Those whose trainers all have a verdict that pays."""
        verdicts = self.outcome.verdicts if self.outcome else {}
        paid = {address for address, verdict in verdicts.items() if verdict.paid}
        return tuple(each.index for each in self.pipelines if paid.issuperset(each.trainers))

    def seat(self, address: Address) -> Seat | None:
        return _seat_in(self.pipelines, address)

    def pipeline(self, index: int) -> PipelineState | None:
        return next((pipeline for pipeline in self.pipelines if pipeline.index == index), None)

    def has_committed(self, address: Address) -> bool:
        return address in self.commitments or address in self.delivered


class AppealState(Record, frozen=True):
    id: int
    """Counts within the job."""
    appellant: Address
    round: int
    """0 where the client demands the job's model."""
    attempt: int
    subject: Address | None
    """The seat whose verdict is disputed, or None for the round's aggregate."""
    bond: int
    deadline: int
    """After it anyone can `resolve`, which counts the votes or draws a panel that is due."""
    filed: Stamp
    votes: dict[Address, Ruling] = field(default_factory=dict)
    ruling: Ruling | None = None
    """The appeal bond is lost if this is `upheld`."""
    wage_restored: int = 0
    resolved: Stamp | None = None
    panel: tuple[Address, ...] = ()
    ballot_deadline: int | None = None
    """For committing a vote. None while a panel is to be drawn, and in version 1."""
    ballots: dict[Address, Digest] = field(default_factory=dict)
    """The hashes that members have committed."""
    evidence: bytes = b""
    wage_voided: int = 0
    resolved_event: int = 0
    """The number of the job's event that gave the ruling."""

    @property
    def won(self) -> bool:
        """The burden is the validator's, so a seat also wins if the panel cannot tell."""
        if self.ruling is Ruling.DISMISSED:
            return self.appellant == self.subject
        return self.ruling in (Ruling.RESTORED, Ruling.OVERTURNED)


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

    def seat(self, address: Address) -> Seat | None:
        return _seat_in(self.pipelines, address)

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
        own = (each for each in late if each.opened == attempt.opened)
        return list(islice(own, len(attempt.late_pipelines)))

    def still_open(self, attempt: AttemptState) -> AttemptState | None:
        """That attempt or late work as it stands now, unless it is over."""
        return next((each for each in self.open_work if each.key == attempt.key), None)
