"""What a client asks for, how its network stands, and what a job is then posted with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tdml.core.units import ETHER, Currency
from tdml.protocol.metadata import Notice, Workloads
from tdml.protocol.state import NodeState
from tdml.protocol.terms import Role, Terms
from tdml.scheduling import timing
from tdml.scheduling.asks import USUAL_GAS_PRICE, Position
from tdml.scheduling.floors import NO_FLOORS, Floors
from tdml.wallet import Address
from tdml_client import deadlines

if TYPE_CHECKING:
    from tdml_client.session import Session


@dataclass(frozen=True, kw_only=True)
class Request:
    """The client's own choices. None leaves one to the estimate."""

    budget: int
    bond: int | None
    audit_rate: float
    allow: tuple[Address, ...]
    round_timeout: float | None
    hire_timeout: float | None
    appeal_window: float | None
    budget_has_unit: bool = False
    quorum: int = 0


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """Those of a network now."""

    nodes: Mapping[Address, NodeState] = field(default_factory=dict)
    paces: Mapping[Address, int] = field(default_factory=dict)
    client: Address = ""
    contracts_version: int = 2
    currency: Currency = ETHER
    floors: Floors = NO_FLOORS
    gas_price: int = USUAL_GAS_PRICE
    dev: bool = False

    @classmethod
    def of(cls, session: "Session") -> "Conditions":
        contracts, recalled = session.contracts, session.recent_jobs()
        latency = timing.latency_seconds(contracts.min_timeout)
        return cls(
            nodes=session.watch.ledger.nodes,
            paces=timing.measured_paces(recalled, math.ceil(session.watch.now()), latency),
            client=session.address,
            contracts_version=contracts.version,
            currency=contracts.currency,
            floors=Floors.of(contracts),
            gas_price=session.connection.gas_price(),
            dev=session.connection.is_dev_chain,
        )


@dataclass(frozen=True, kw_only=True)
class Posting:
    terms: Terms
    notice: Notice
    budget: int
    work: Workloads
    costs: dict[Position, int]
    """Over the whole job, if the cheapest nodes take it and no round is run twice."""
    times: deadlines.Times
    takers: dict[Role, int]
    """How many servers and trainers would take it."""
    computing: list[NodeState]
    """Its validators, and the trainers that would take it."""
    staffed: bool
    """Whether all its seats can be filled."""
    backed: bool
    """Whether its validator has the bond free."""
    shut_out: str | None = None
    """If seats stay empty for want of nodes with the validator's numeric profile, about those."""

    @property
    def ready(self) -> bool:
        return self.staffed and self.backed
