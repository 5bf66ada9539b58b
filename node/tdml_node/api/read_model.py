"""The ledger, with what an operator asks of it besides: totals, and where each figure came from."""

from collections import Counter
from collections.abc import Mapping

from tdml.chain.connection import Log
from tdml.chain.deployment import Deployment, Event
from tdml.chain.ledger import Ledger, Totals
from tdml.chain.v1 import events
from tdml.core import Record
from tdml.protocol.state import JobState, NodeState, Stamp
from tdml.protocol.terms import Role, Verdict
from tdml.wallet import Address


class Claim(Record, frozen=True):
    role: Role
    """At the time: a node can register again in another."""
    changed: Stamp


class JobProvenance(Record, frozen=True):
    """The transactions that last changed a job, and each claim on its budget or on a bond."""

    updated: Stamp
    claims: dict[Address, Claim]
    """In the order in which they first arose."""


class ReadModel(Record, frozen=True):
    """All that is known at the end of one block. It never changes."""

    block: int
    jobs: Mapping[int, JobState]
    provenance: Mapping[int, JobProvenance]
    nodes: Mapping[Address, NodeState]
    totals: Mapping[Address, Totals]
    events: Mapping[str, int]
    burnt: int


class ReadModelBuilder:
    """For one thread. Others read what it builds, which never shows half a transaction."""

    def __init__(self, deployment: Deployment | None = None) -> None:
        self.ledger = Ledger(deployment)
        self._provenance: dict[int, JobProvenance] = {}
        self._events: Counter[str] = Counter()

    def apply(self, log: Log) -> Event | None:
        event = self.ledger.apply(log)
        if event is None:
            return None
        self._events[type(event).__name__] += 1
        if isinstance(event, events.JobEvent):
            self._follow_claims(event, Stamp(log.block, log.timestamp, log.transaction))
        return event

    def build(self, block: int) -> ReadModel:
        return ReadModel(
            block=block,
            jobs=dict(self.ledger.jobs),
            provenance=dict(self._provenance),
            nodes=dict(self.ledger.nodes),
            totals=dict(self.ledger.totals),
            events=dict(self._events),
            burnt=self.ledger.burnt,
        )

    def _follow_claims(self, event: events.JobEvent, at: Stamp) -> None:
        job = self.ledger.jobs[event.job]
        claims = self._provenance[job.id].claims if job.id in self._provenance else {}
        if changed := _claimants(event, job):
            claims = claims | {who: Claim(self.ledger.nodes[who].role, at) for who in changed}
        self._provenance[job.id] = JobProvenance(at, claims)


def _claimants(event: events.JobEvent, job: JobState) -> list[Address]:
    """Whose earnings or bond the event changed. `job` is the state after it."""
    match event:
        case events.RoundClosed():
            seats = [
                each.seat
                for each in event.judgements
                if each.verdict.paid or each.verdict is Verdict.FRAUD
            ]
            return [job.terms.validator, *seats] if event.outcome.advance else seats
        case events.WagePaid() | events.Equivocated():
            return [event.seat]
        case events.Voted():
            return [event.voter]
        case events.AppealResolved():
            subject = job.appeals[event.appeal - 1].subject
            at_fault = event.fees_forfeited or event.validator_convicted
            return ([subject] if subject else []) + ([job.terms.validator] if at_fault else [])
        case _:
            return []
