"""What the ledgers say of one address's money and record."""

from collections.abc import Sequence

from tdml.chain.ledger import Ledger
from tdml.core import Record
from tdml.protocol.state import JobState
from tdml.protocol.terms import Role, Ruling, Verdict
from tdml.wallet import Address


class Earnings(Record, frozen=True, kw_only=True):
    """Amounts are in wei, or in a token's smallest unit."""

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
    lost_appeal_bonds: int
    """Of its appeals that ended as `upheld`. They are not in `slashed`."""
    running_jobs: int
    verdicts: dict[Verdict, int]


def forfeited(job: JobState, address: Address) -> bool:
    return address in job.convicted or (job.fees_forfeited and address == job.validator)


def earnings_of(ledgers: Sequence[Ledger], address: Address) -> Earnings:
    """Summed over a network's deployments. The role and the admission are the newest one's."""
    nodes = [ledger.nodes[address] for ledger in ledgers if address in ledger.nodes]
    jobs = [job for ledger in ledgers for job in ledger.jobs.values()]
    totals = [ledger.totals_of(address) for ledger in ledgers]
    return Earnings(
        role=nodes[-1].role if nodes else None,
        admitted=bool(nodes and nodes[-1].admitted),
        stake=sum(node.stake for node in nodes),
        locked=sum(node.locked for node in nodes),
        balance=sum(ledger.balances.get(address, 0) for ledger in ledgers),
        earned=sum(each.paid for each in totals),
        pending=sum(
            job.earned.get(address, 0)
            for job in jobs
            if not job.settled and not forfeited(job, address)
        ),
        slashed=sum(each.slashed for each in totals),
        lost_appeal_bonds=sum(
            appeal.bond
            for job in jobs
            for appeal in job.appeals
            if appeal.appellant == address and appeal.ruling is Ruling.UPHELD
        ),
        running_jobs=sum(
            job.running and (address in (job.validator, job.standby) or bool(job.seat(address)))
            for job in jobs
        ),
        verdicts={verdict: sum(each.verdicts[verdict] for each in totals) for verdict in Verdict},
    )
