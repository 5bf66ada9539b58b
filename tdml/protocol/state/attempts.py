"""An attempt at a round, from its opening to its outcome."""

from msgspec import field

from tdml.core import Digest, Record
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.state.pipelines import PipelineState, Seat, seat_in
from tdml.protocol.state.stamp import Stamp
from tdml.protocol.terms import BPS, Verdict
from tdml.wallet import Address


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
    credit: int = 0
    """What the forger's bond pays for the rounds that `rollback` undoes."""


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
    equivocated_at: dict[Address, Stamp] = field(default_factory=dict)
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
        return seat_in(self.pipelines, address)

    def pipeline(self, index: int) -> PipelineState | None:
        return next((pipeline for pipeline in self.pipelines if pipeline.index == index), None)

    def is_part_of(self, attempt: "AttemptState") -> bool:
        """The stamp alone does not tell, since one transaction can open several attempts."""
        numbers = self.round, self.attempt
        return self.opened == attempt.opened and numbers == (attempt.round, attempt.attempt)

    def has_committed(self, address: Address) -> bool:
        return address in self.commitments or address in self.delivered
