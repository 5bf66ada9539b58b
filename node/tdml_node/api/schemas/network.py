"""The network as a whole, and its ledger."""

from typing import Any, Literal

from tdml.core import Record
from tdml_node.api.schemas.common import Account, Source, Time, Wei
from tdml_node.api.schemas.jobs import Words

Health = Literal["live", "syncing", "stalled"]


class Deployment(Record, frozen=True):
    """One set of contracts."""

    contract: Account
    """The address of its jobs contract."""
    registry: Account
    """The address of the contract that lists its nodes and holds their stakes."""
    version: int
    """The version of the contracts."""
    symbol: str
    """`ether`, or the token that it pays in."""
    decimals: int
    """How many decimal places the smallest unit is from a whole one."""


class Status(Record, frozen=True):
    """How fresh the index is."""

    health: Health
    """`syncing` while it catches up. `stalled` if the RPC node is silent, lags or lacks logs."""
    problem: str | None
    """Why it has stalled."""
    chain_id: int | None
    """Null until the chain has first answered."""
    contract: Account
    """The jobs contract that the API was started with."""
    block: int
    """The last block that the index holds, or -1."""
    confirmations: int
    """How many blocks it stays behind the chain's head."""
    lag_seconds: int | None
    """The age of the RPC node's newest block, if that is over a minute. Null on a dev chain.

    Either the node lags, or the chain makes blocks only for transactions.
    """
    time: Time
    """The present."""
    deployments: list[Deployment]
    """The one at `contract` and any that an upgrade ties to it, oldest first."""


class Overview(Record, frozen=True):
    """Totals over the network."""

    jobs: dict[str, int]
    """How many jobs have each status."""
    nodes: dict[str, int]
    """How many nodes have each role."""
    events: dict[str, int]
    """How many ledger entries there are of each kind."""
    staked: Wei
    """The stakes of all nodes."""
    escrow: Wei
    """The budgets of the jobs that are not settled."""
    paid: Wei
    """The same as `earned`."""
    earned: Wei
    """The wages and fees that nodes have been paid."""
    pending: Wei
    """What the jobs that are not settled owe to nodes."""
    withdrawable: Wei
    """What nodes can withdraw now. The refunds of clients are not in it."""
    slashed: Wei
    """What the bonds of nodes have lost."""
    burnt: Wei
    """What was taken from bonds and paid to nobody."""


class Entry(Record, frozen=True):
    """One event of the contracts."""

    id: str
    """Names the entry, and serves as a cursor."""
    contract: Account
    """The contract that emitted it."""
    kind: str
    """The event's name in the contracts."""
    job: int | None
    """The job that it concerns, if any."""
    round: int | None
    """The round that it concerns, if any."""
    words: Words | None
    """What the mode of that job calls things."""
    addresses: list[Account]
    """The addresses that it names."""
    details: dict[str, Any]
    """The event's fields, with amounts as decimal text."""
    source: Source
    """The transaction that emitted it."""
