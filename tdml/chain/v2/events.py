"""The contracts' events. One that keeps its meaning is version 1's record, or extends it."""

from typing import Any

from tdml.chain.abi import NO_DIGEST, NOBODY
from tdml.chain.deployment import Event
from tdml.chain.v1 import events as v1
from tdml.chain.v1.events import Admitted as Admitted
from tdml.chain.v1.events import Announced as Announced
from tdml.chain.v1.events import Answered as Answered
from tdml.chain.v1.events import ApplicationWithdrawn as ApplicationWithdrawn
from tdml.chain.v1.events import Burnt as Burnt
from tdml.chain.v1.events import Challenged as Challenged
from tdml.chain.v1.events import Committed as Committed
from tdml.chain.v1.events import Delivered as Delivered
from tdml.chain.v1.events import Dismissed as Dismissed
from tdml.chain.v1.events import Equivocated as Equivocated
from tdml.chain.v1.events import FundsChanged as FundsChanged
from tdml.chain.v1.events import JobAccepted as JobAccepted
from tdml.chain.v1.events import JobEnded as JobEnded
from tdml.chain.v1.events import Registered as Registered
from tdml.chain.v1.events import RoundSealed as RoundSealed
from tdml.chain.v1.events import ServersHired as ServersHired
from tdml.chain.v1.events import Staffed as Staffed
from tdml.chain.v1.events import TrainersRequested as TrainersRequested
from tdml.chain.v1.events import Withdrawn as Withdrawn
from tdml.core import Digest, Record
from tdml.protocol.state import EndReason
from tdml.protocol.terms import Ruling
from tdml.wallet import Address


class PostedOutcome(v1.PostedOutcome, frozen=True):
    audited: bool
    forged_round: int
    forger: Address


class Judgement(v1.Judgement, frozen=True):
    usage_bps: int


class Latecomer(Record, frozen=True):
    pipeline: int
    secret_hash: Digest


class Payout(Record, frozen=True):
    account: Address
    amount: int
    compensation: int
    slashed: int
    guilty: bool


class Authorized(Event, frozen=True):
    node: Address
    jobs: Address
    allowed: bool


class Revoked(Event, frozen=True):
    node: Address


class Volunteered(Event, frozen=True):
    node: Address
    pools: tuple[Digest, ...]


class JobPosted(v1.JobPosted, frozen=True):
    @classmethod
    def from_abi(cls, values: dict[str, Any]) -> Event:
        values |= values.pop("posting")
        for name, nothing in (("standby", NOBODY), ("panel_pool", NO_DIGEST)):
            if values["terms"][name] == nothing:
                values["terms"][name] = None
        return super().from_abi(values)


class Bonded(v1.JobEvent, frozen=True):
    validator: Address


class ValidatorQueried(v1.JobEvent, frozen=True):
    deadline: int
    """0 once the validator has answered."""


class TakenOver(v1.JobEvent, frozen=True):
    deadline: int


class JobStopping(v1.JobEvent, frozen=True):
    reason: EndReason
    note: str


class JobFinishing(JobStopping, frozen=True):
    deadline: int


class AttemptDropped(v1.JobEvent, frozen=True):
    seats: tuple[Address, ...]
    amounts: tuple[int, ...]


class LateWorkDropped(AttemptDropped, frozen=True):
    reserve: int


class JobSettled(v1.JobEvent, frozen=True):
    payouts: tuple[Payout, ...]
    refund: int


class Applied(v1.Applied, frozen=True):
    ask: int


class Resigned(v1.JobEvent, frozen=True):
    seat: Address
    at_close: bool


class BondReleased(v1.JobEvent, frozen=True):
    seat: Address


class RoundOpened(v1.RoundOpened, frozen=True):
    @classmethod
    def from_abi(cls, values: dict[str, Any]) -> Event:
        return super().from_abi(values.pop("opening") | values)


class DeadlineExtended(v1.JobEvent, frozen=True):
    deadline: int


class RoundClosed(v1.RoundClosed, frozen=True):
    outcome: PostedOutcome
    judgements: tuple[Judgement, ...]
    fees_earned: bool
    credit: int
    """What the forger's bond pays for a rollback."""

    @classmethod
    def from_abi(cls, values: dict[str, Any]) -> Event:
        return super().from_abi(values.pop("closing") | values)


class QuorumReached(v1.JobEvent, frozen=True):
    latecomers: tuple[Latecomer, ...]
    reserve: int


class LateWorkSealed(v1.JobEvent, frozen=True):
    pipeline: int


class LateWorkClosed(v1.JobEvent, frozen=True):
    secret: str
    report: Digest
    judgements: tuple[Judgement, ...]
    wages: tuple[int, ...]
    reserve: int


class AppealFiled(v1.AppealFiled, frozen=True):
    evidence: bytes

    @classmethod
    def from_abi(cls, values: dict[str, Any]) -> Event:
        """It has no deadline until its panel is convened."""
        return super().from_abi(values.pop("decision") | values | {"deadline": 0})


class PanelConvened(v1.JobEvent, frozen=True):
    appeal: int
    panel: tuple[Address, ...]
    ballot_deadline: int
    deadline: int
    """0 if the last panel was silent, and another is to be drawn."""


class VoteCommitted(v1.JobEvent, frozen=True):
    appeal: int
    voter: Address
    hash: Digest


class Voted(v1.Voted, frozen=True):
    fee: int = 0
    """Fees are paid at the ruling."""


class AppealResolved(v1.JobEvent, frozen=True):
    appeal: int
    ruling: Ruling
    loser: Address
    wage_restored: int
    wage_voided: int
    validator_convicted: bool
    subject_guilty: bool
    subject_barred: bool

    @classmethod
    def from_abi(cls, values: dict[str, Any]) -> Event:
        return super().from_abi(values.pop("remedy") | values)


class PanelPaid(v1.JobEvent, frozen=True):
    payer: Address
    members: tuple[Address, ...]
    fee: int
