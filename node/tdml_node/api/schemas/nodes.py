"""Nodes and their money."""

from typing import Literal

from tdml.core import Record
from tdml.protocol.terms import Role
from tdml_node.api.schemas.common import Account, Page, Source, Text, Wei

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


class Price(Record, frozen=True):
    """What a node says that it charges."""

    per_petaflop: Wei
    """For each petaFLOP of work."""
    per_ether: Wei
    """For each ether that it spends on gas."""
    min_wage: Wei
    """The least that it takes for a round."""
    any_budget: bool
    """Whether it comes down to what a job can pay, as far as `min_wage`."""


class Money(Record, frozen=True):
    """The money of nodes, as `tdml-node account` reports it."""

    earned: Wei
    """Wages and fees that have been paid, whether or not they were withdrawn."""
    pending: Wei
    """What unsettled jobs would pay as things stand. A conviction or an appeal can change it."""
    withdrawable: Wei
    """What a withdrawal would pay now."""
    staked: Wei
    """The stake, `locked` included."""
    locked: Wei
    """The part of the stake that jobs hold as bonds."""
    slashed: Wei
    """What bonds have lost."""


class Node(Money, frozen=True):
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
    price: Price | None
    """Null if its listing names none."""
    serves: bool
    """Whether it says that it takes part in services."""
    stake: Wei
    """The same as `staked`."""
    balance: Wei
    """The same as `withdrawable`."""
    paid: Wei
    """The same as `earned`."""
    verdicts: dict[str, int]
    """How often it got each verdict, before any appeal."""
    registered: Source
    """Its first registration."""
    funds_changed: Source | None
    """What last set `staked`, `locked` and `withdrawable`."""
    rewards: str
    """The path that lists its rewards by job. It begins with a proxy's `X-Forwarded-Prefix`."""


class NodePage(Page[Node], frozen=True):
    """One page of the nodes that match."""

    count: int
    """How many match, on all pages."""
    totals: Money
    """The sums over all that match."""


class Reward(Record, frozen=True):
    """What one job owes one address."""

    job: int
    """The job's number."""
    contract: Account
    """The job's deployment."""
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
    pending: Wei
    """What settlement would pay it as things stand. Zero once the job is settled."""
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
