"""The ledger, with what an operator asks of it besides: totals, and where each figure came from."""

from collections import Counter
from collections.abc import Mapping

from msgspec import field
from msgspec.structs import replace

from tdml.chain import events
from tdml.chain.connection import Log
from tdml.chain.ledger import Ledger
from tdml.protocol.state import JobState, NodeState, Stamp
from tdml.protocol.terms import Role, Verdict
from tdml.records import Record
from tdml.wallet import Address


class NodeTotals(Record, frozen=True):
    """One address's record over all jobs."""

    verdicts: dict[Verdict, int] = field(default_factory=dict)
    paid: int = 0
    slashed: int = 0
    funds_changed: Stamp | None = None


class Claim(Record, frozen=True):
    role: Role
    """At the time: a node can register again in another."""
    changed: Stamp


class JobProvenance(Record, frozen=True):
    """The transactions that last changed a job, and each claim on its budget or on a bond."""

    updated: Stamp
    claims: dict[Address, Claim]
    """In the order in which they first arose."""


class Snapshot(Record, frozen=True):
    """All that is known at the end of one block. It never changes."""

    block: int
    jobs: Mapping[int, JobState]
    trails: Mapping[int, JobProvenance]
    nodes: Mapping[Address, NodeState]
    tallies: Mapping[Address, NodeTotals]
    events: Mapping[str, int]
    paid: int
    burnt: int


class IndexState:
    """For one thread. Others read its snapshots, which never show half a transaction."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self._trails: dict[int, JobProvenance] = {}
        self._tallies: dict[Address, NodeTotals] = {}
        self._events: Counter[str] = Counter()
        self._paid = 0

    def apply(self, log: Log) -> events.Event | None:
        event = self.ledger.apply(log)
        if event is None:
            return None
        self._events[type(event).__name__] += 1
        at = Stamp(log.block, log.timestamp, log.transaction)
        if isinstance(event, events.JobEvent):
            self._follow_claims(event, at)
        match event:
            case events.FundsChanged():
                self._tallies[event.node] = replace(self._tally(event.node), funds_changed=at)
            case events.RoundClosed():
                for judgement in event.judgements:
                    tally, verdict = self._tally(judgement.seat), judgement.verdict
                    verdicts = tally.verdicts | {verdict: tally.verdicts.get(verdict, 0) + 1}
                    self._tallies[judgement.seat] = replace(tally, verdicts=verdicts)
            case events.JobSettled():
                for line in event.payouts:
                    tally, lost = self._tally(line.account), line.bond if line.slashed else 0
                    self._tallies[line.account] = replace(
                        tally, paid=tally.paid + line.amount, slashed=tally.slashed + lost
                    )
                    self._paid += line.amount
        return event

    def snapshot(self, block: int) -> Snapshot:
        return Snapshot(
            block=block,
            jobs=dict(self.ledger.jobs),
            trails=dict(self._trails),
            nodes=dict(self.ledger.nodes),
            tallies=dict(self._tallies),
            events=dict(self._events),
            paid=self._paid,
            burnt=self.ledger.burnt,
        )

    def _tally(self, address: Address) -> NodeTotals:
        return self._tallies.get(address) or NodeTotals()

    def _follow_claims(self, event: events.JobEvent, at: Stamp) -> None:
        job = self.ledger.jobs[event.job]
        claims = self._trails[job.id].claims if job.id in self._trails else {}
        if changed := _claimants(event, job):
            claims = claims | {who: Claim(self.ledger.nodes[who].role, at) for who in changed}
        self._trails[job.id] = JobProvenance(at, claims)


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
