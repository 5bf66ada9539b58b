"""Nodes and their money."""

from typing import Literal

from tdml.core import Record
from tdml.protocol.terms import Role
from tdml_node.api.schemas.common import Account, Source, Text, Wei

RewardStatus = Literal["accruing", "paid", "forfeited"]


class Hardware(Record, frozen=True):
    """What a node says of itself. Nobody has checked it."""

    device: Text
    """The name of its processor or GPU."""
    memory_bytes: int
    """The memory that one seat may use."""
    threads: int
    """The threads that it computes on."""
    gflops: float
    """Its speed, in billions of floating-point operations a second."""


class Node(Record, frozen=True):
    """A registered trainer, server or validator."""

    address: Account
    """The account that signs for it."""
    role: Role
    """The role in which it last registered."""
    admitted: bool
    """Whether the deployment's owner lets it validate."""
    hardware: Hardware | None
    """Null if its listing cannot be read."""
    portable: bool
    """Whether it says that it runs jobs in portable arithmetic."""
    endpoint: Text | None
    """Where it listens. Null for a trainer, which only dials out."""
    stake: Wei
    """What it has staked, `locked` included."""
    locked: Wei
    """The part of its stake that jobs hold as bonds."""
    balance: Wei
    """What is withdrawable now."""
    paid: Wei
    """What it has earned: the sum that settled jobs paid it."""
    slashed: Wei
    """What settled jobs took from its bonds."""
    verdicts: dict[str, int]
    """How often it got each verdict, before any appeal."""
    registered: Source
    """Its first registration."""
    funds_changed: Source | None
    """What last set `stake`, `locked` and `balance`."""
    rewards: str
    """The path on this server that lists its rewards by job."""


class Reward(Record, frozen=True):
    """What one job owes one address."""

    job: int
    """The job's number."""
    address: Account
    """Whom it owes."""
    role: Role
    """Its role at the time."""
    status: RewardStatus
    """Until the job is settled, an appeal can change it."""
    settled: bool
    """Whether the job is settled, which makes these figures final."""
    earned: Wei
    """The wages and fees that the job has credited to it, before any forfeit."""
    paid: Wei
    """What it was paid from the budget at settlement."""
    compensation: Wei
    """What it was paid from the bonds of others."""
    bond_at_risk: Wei
    """What settlement will take from its bond, if its conviction stands."""
    slashed: Wei
    """What its bond has lost."""
    source: Source
    """The settlement, or else what last changed this line."""
