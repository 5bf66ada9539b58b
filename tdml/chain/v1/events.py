"""The contracts' events as typed records, with the names that they have in Solidity."""

import math
import struct
from typing import Any

from tdml.chain.deployment import Event
from tdml.core import Digest, Record
from tdml.protocol.state import EndReason
from tdml.protocol.terms import Role, Ruling, Terms, Verdict
from tdml.wallet import Address


class Hire(Record, frozen=True):
    pipeline: int
    server: Address


class LineUp(Record, frozen=True):
    pipeline: int
    trainers: tuple[Address, ...]
    shares_bps: tuple[int, ...]
    plan: bytes


class PostedCommitment(Record, frozen=True):
    """The rest of what was signed is the open attempt's."""

    pipeline: int
    stage: int
    update: Digest
    trace: Digest
    r: str
    s: str
    v: int

    @property
    def signature(self) -> bytes:
        return bytes.fromhex(self.r + self.s) + bytes([self.v])


class PostedOutcome(Record, frozen=True):
    secret: str
    model: Digest
    report: Digest
    advance: bool
    loss_bits: int

    @property
    def loss(self) -> float | None:
        (loss,) = struct.unpack(">d", self.loss_bits.to_bytes(8))
        return loss if math.isfinite(loss) else None


class Judgement(Record, frozen=True):
    seat: Address
    verdict: Verdict
    reason: int


class Payout(Record, frozen=True):
    account: Address
    amount: int
    bond: int
    slashed: bool


class Registered(Event, frozen=True):
    node: Address
    role: Role
    listing: bytes


class Admitted(Event, frozen=True):
    node: Address


class FundsChanged(Event, frozen=True):
    node: Address
    stake: int
    locked: int
    balance: int


class Withdrawn(Event, frozen=True):
    node: Address
    to: Address
    amount: int


class Burnt(Event, frozen=True):
    amount: int


class JobEvent(Event, frozen=True):
    job: int


class JobPosted(JobEvent, frozen=True):
    client: Address
    budget: int
    deadline: int
    terms: Terms
    notice: bytes

    @classmethod
    def from_abi(cls, values: dict[str, Any]) -> Event:
        values["terms"] |= {"panel": values.pop("panel"), "allow": values.pop("allow")}
        return super().from_abi(values)


class JobAccepted(JobEvent, frozen=True):
    deadline: int


class WagePaid(JobEvent, frozen=True):
    seat: Address
    wage: int


class JobEnded(JobEvent, frozen=True):
    reason: EndReason
    note: str
    deadline: int
    reserve: int


class JobSettled(JobEvent, frozen=True):
    payouts: tuple[Payout, ...]
    refund: int


class Applied(JobEvent, frozen=True):
    node: Address
    role: Role


class ApplicationWithdrawn(JobEvent, frozen=True):
    node: Address


class ServersHired(JobEvent, frozen=True):
    hires: tuple[Hire, ...]


class TrainersRequested(JobEvent, frozen=True):
    pipeline: int


class Staffed(JobEvent, frozen=True):
    line_up: LineUp


class Dismissed(JobEvent, frozen=True):
    nodes: tuple[Address, ...]
    reason: str


class Announced(JobEvent, frozen=True):
    author: Address
    text: str


class RoundOpened(JobEvent, frozen=True):
    round: int
    attempt: int
    pipelines: int
    """One bit for each."""
    secret_hash: Digest
    commit_deadline: int
    deadline: int


class Committed(JobEvent, frozen=True):
    seat: Address
    signed: PostedCommitment


class Equivocated(JobEvent, frozen=True):
    seat: Address
    signed: PostedCommitment


class Delivered(JobEvent, frozen=True):
    server: Address


class RoundSealed(JobEvent, frozen=True):
    deadline: int


class Challenged(JobEvent, frozen=True):
    seat: Address
    segments: bytes
    """A little-endian bitmap."""
    answer_deadline: int
    deadline: int


class Answered(JobEvent, frozen=True):
    seat: Address
    digest: Digest


class RoundClosed(JobEvent, frozen=True):
    outcome: PostedOutcome
    judgements: tuple[Judgement, ...]
    wages: tuple[int, ...]
    ending: EndReason | None
    deadline: int
    reserve: int


class AppealFiled(JobEvent, frozen=True):
    appeal: int
    appellant: Address
    round: int
    attempt: int
    subject: Address
    deadline: int


class Voted(JobEvent, frozen=True):
    appeal: int
    voter: Address
    ruling: Ruling
    fee: int


class AppealResolved(JobEvent, frozen=True):
    appeal: int
    ruling: Ruling
    wage_restored: int
    subject_guilty: bool
    subject_barred: bool
    validator_convicted: bool
    fees_forfeited: bool
