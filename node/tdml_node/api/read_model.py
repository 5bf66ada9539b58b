"""The ledger, with what an operator asks of it besides: totals, and where each figure came from."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Self, TypeVar

from msgspec import field
from msgspec.structs import replace

from tdml.chain.abi import NOBODY
from tdml.chain.connection import Log
from tdml.chain.contracts import DEPLOYMENTS
from tdml.chain.deployment import Event
from tdml.chain.ledger import Ledger, Totals
from tdml.chain.v1 import events
from tdml.chain.v2 import events as v2
from tdml.core import Record
from tdml.protocol.state import JobState, NodeState, Stamp
from tdml.protocol.terms import Role, Verdict
from tdml.wallet import Address
from tdml_node.api.entries import addresses_in, row_of
from tdml_node.api.schemas import Deployment
from tdml_node.api.store import Indexed

R = TypeVar("R", bound=Record)


class Claim(Record, frozen=True):
    role: Role
    """At the time: a node can register again in another."""
    changed: Stamp


class JobProvenance(Record, frozen=True):
    """The transactions that last changed a job, and each claim on its budget or on a bond."""

    contract: Address
    updated: Stamp
    claims: dict[Address, Claim]
    """In the order in which they first arose."""


class ReadModel(Record, frozen=True):
    """All that is known at the end of one block. It never changes."""

    block: int
    jobs: Mapping[int, JobState]
    provenance: Mapping[int, JobProvenance]
    nodes: Mapping[Address, NodeState]
    balances: Mapping[Address, int]
    totals: Mapping[Address, Totals]
    events: Mapping[str, int]
    burnt: int
    parts: "Mapping[Address, ReadModel]" = field(default_factory=dict)
    """Each deployment alone, by its jobs contract."""


class ReadModelBuilder:
    """For one thread. Others read what it builds, which never shows half a transaction."""

    def __init__(self, contract: Address, deployments: Sequence[Deployment] = ()) -> None:
        """`contract` is the one whose job a number means, if two deployments have it."""
        self._folds = {each.contract: _Fold(each.contract, each.version) for each in deployments}
        self._folds.setdefault(contract, _Fold(contract, 1))
        self._by_registry = {each.registry: each.contract for each in deployments}
        self._contract = contract

    @property
    def ledgers(self) -> Sequence[Ledger]:
        """Oldest first."""
        return list(self._folds.values())

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._folds = {contract: fold.copy() for contract, fold in self._folds.items()}
        return twin

    def apply(self, log: Log) -> Indexed | None:
        fold = self._fold_of(log)
        event = fold.apply(log)
        return None if event is None else (row_of(log, event, fold.jobs), addresses_in(event))

    def build(self, block: int) -> ReadModel:
        parts = {contract: fold.build(block) for contract, fold in self._folds.items()}
        whole = reduce(_merged, parts.values())
        if len(parts) > 1:
            own = parts[self._contract]
            jobs, provenance = {**whole.jobs, **own.jobs}, {**whole.provenance, **own.provenance}
            whole = replace(whole, jobs=jobs, provenance=provenance)
        return replace(whole, parts=parts)

    def _fold_of(self, log: Log) -> "_Fold":
        contract = self._by_registry.get(log.address, log.address)
        return self._folds.get(contract) or self._folds[self._contract]


class _Fold(Ledger):
    """One deployment's events."""

    _provenance: dict[int, JobProvenance]
    _events: Counter[str]

    def __init__(self, contract: Address, version: int) -> None:
        super().__init__(DEPLOYMENTS[version])
        self._contract = contract
        self._provenance, self._events = {}, Counter()

    def apply(self, log: Log) -> Event | None:
        event = super().apply(log)
        if event is None:
            return None
        self._events[type(event).__name__] += 1
        if isinstance(event, events.JobEvent):
            self._follow_claims(event, Stamp(log.block, log.timestamp, log.transaction))
        return event

    def build(self, block: int) -> ReadModel:
        return ReadModel(
            block=block,
            jobs=dict(self.jobs),
            provenance=dict(self._provenance),
            nodes=dict(self.nodes),
            balances=dict(self.balances),
            totals=dict(self.totals),
            events=dict(self._events),
            burnt=self.burnt,
        )

    def _follow_claims(self, event: events.JobEvent, at: Stamp) -> None:
        job = self.jobs[event.job]
        claims = self._provenance[job.id].claims if job.id in self._provenance else {}
        if changed := _claimants(event, job):
            claims = claims | {who: Claim(self.nodes[who].role, at) for who in changed}
        self._provenance[job.id] = JobProvenance(self._contract, at, claims)


def _merged(old: ReadModel, new: ReadModel) -> ReadModel:
    """A node that is in both has its newer listing, and its funds and record added up."""
    nodes, totals = {**old.nodes, **new.nodes}, {**old.totals, **new.totals}
    for address in old.nodes.keys() & new.nodes.keys():
        nodes[address] = _added(old.nodes[address], nodes[address], "stake", "locked", "balance")
    for address in old.totals.keys() & new.totals.keys():
        summed = ("verdicts", "paid", "slashed")
        totals[address] = _added(old.totals[address], totals[address], *summed)
    return ReadModel(
        block=new.block,
        jobs={**old.jobs, **new.jobs},
        provenance={**old.provenance, **new.provenance},
        nodes=nodes,
        balances=Counter(old.balances) + Counter(new.balances),
        totals=totals,
        events=Counter(old.events) + Counter(new.events),
        burnt=old.burnt + new.burnt,
    )


def _added(old: R, new: R, *fields: str) -> R:
    return replace(new, **{name: getattr(old, name) + getattr(new, name) for name in fields})


def _claimants(event: events.JobEvent, job: JobState) -> list[Address]:
    """Whose earnings or bond the event changed. `job` is the state after it."""
    match event:
        case events.RoundClosed():
            seats = _paid_or_convicted(event.judgements)
            paid = event.fees_earned if isinstance(event, v2.RoundClosed) else event.outcome.advance
            return [*filter(None, (job.validator, job.standby)), *seats] if paid else seats
        case v2.LateWorkClosed():
            return _paid_or_convicted(event.judgements)
        case events.WagePaid() | events.Equivocated():
            return [event.seat]
        case v2.AttemptDropped():
            dropped = job.past_work[-1]
            return [
                job.validator,
                *dropped.compensation,
                *job.convicted & dropped.challenges.keys(),
            ]
        case v2.PanelPaid():
            return list(event.members)
        case v2.AppealResolved():
            subject = job.appeals[event.appeal - 1].subject
            return [each for each in (subject, event.loser) if each and each != NOBODY]
        case events.Voted() if job.contracts_version == 1:
            return [event.voter]
        case events.AppealResolved():
            subject = job.appeals[event.appeal - 1].subject
            at_fault = event.fees_forfeited or event.validator_convicted
            return ([subject] if subject else []) + ([job.terms.validator] if at_fault else [])
        case _:
            return []


def _paid_or_convicted(judgements: Sequence[events.Judgement]) -> list[Address]:
    return [each.seat for each in judgements if each.verdict.paid or each.verdict is Verdict.FRAUD]
