"""What the ledger says of one address's money and record."""

from collections import Counter

from tdml.chain.ledger import Ledger
from tdml.protocol.terms import Role, Verdict
from tdml.records import Record
from tdml.wallet import Address


class Earnings(Record, frozen=True, kw_only=True):
    """Amounts are in wei."""

    role: Role | None
    """None for an address that has not registered."""
    admitted: bool
    stake: int
    locked: int
    balance: int
    """What a withdrawal would pay now."""
    earned: int
    """Wages and fees from settled jobs, withdrawn or not."""
    pending: int
    """Wages and fees from other jobs. A conviction or an appeal can still change them."""
    slashed: int
    running_jobs: int
    verdicts: dict[Verdict, int]


def earnings_of(ledger: Ledger, address: Address) -> Earnings:
    node, jobs = ledger.nodes.get(address), list(ledger.jobs.values())
    verdicts = Counter(
        attempt.outcome.verdicts.get(address)
        for job in jobs
        for attempt in job.history
        if attempt.outcome
    )
    return Earnings(
        role=node.role if node else None,
        admitted=bool(node and node.admitted),
        stake=node.stake if node else 0,
        locked=node.locked if node else 0,
        balance=ledger.balances.get(address, 0),
        earned=sum(job.payouts.get(address, 0) for job in jobs),
        pending=sum(
            job.earned.get(address, 0)
            for job in jobs
            if not job.settled and address not in job.convicted
        ),
        slashed=sum(job.slashed.get(address, 0) for job in jobs),
        running_jobs=sum(
            job.running and (job.terms.validator == address or job.seat(address) is not None)
            for job in jobs
        ),
        verdicts={verdict: verdicts[verdict] for verdict in Verdict},
    )
