"""What the ledger says of one address's money and record."""

from tdml.chain.ledger import Ledger
from tdml.core import Record
from tdml.protocol.state import JobState
from tdml.protocol.terms import Role, Verdict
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


def forfeited(job: JobState, address: Address) -> bool:
    return job.fees_forfeited if address == job.terms.validator else address in job.convicted


def earnings_of(ledger: Ledger, address: Address) -> Earnings:
    node, jobs = ledger.nodes.get(address), list(ledger.jobs.values())
    totals = ledger.totals_of(address)
    return Earnings(
        role=node.role if node else None,
        admitted=bool(node and node.admitted),
        stake=node.stake if node else 0,
        locked=node.locked if node else 0,
        balance=ledger.balances.get(address, 0),
        earned=totals.paid,
        pending=sum(
            job.earned.get(address, 0)
            for job in jobs
            if not job.settled and not forfeited(job, address)
        ),
        slashed=totals.slashed,
        running_jobs=sum(
            job.running and (job.terms.validator == address or job.seat(address) is not None)
            for job in jobs
        ),
        verdicts={verdict: totals.verdicts[verdict] for verdict in Verdict},
    )
