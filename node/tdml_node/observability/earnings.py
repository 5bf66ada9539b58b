"""What the ledgers say of one address's money and record."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from msgspec.structs import asdict

from tdml.chain.ledger import Ledger, Totals
from tdml.core import Record
from tdml.protocol.state import JobState, NodeState
from tdml.protocol.summary.costs import pending_in
from tdml.protocol.terms import Role, Ruling, Verdict
from tdml.wallet import Address


class Money(Record, frozen=True, kw_only=True):
    """Amounts are in wei, or in a token's smallest unit."""

    stake: int = 0
    locked: int = 0
    balance: int = 0
    """Withdrawable: what a withdrawal would pay now."""
    earned: int = 0
    """Wages and fees that have been paid, withdrawn or not."""
    pending: int = 0
    """What the unsettled jobs would pay if they settled as things stand."""
    slashed: int = 0


class Earnings(Money, frozen=True, kw_only=True):
    role: Role | None
    """None for an address that has not registered."""
    admitted: bool
    lost_appeal_bonds: int
    """Of its appeals that ended as `upheld`. They are not in `slashed`."""
    running_jobs: int
    verdicts: dict[Verdict, int]


class Books(Protocol):
    """One deployment's ledger, or a copy of it."""

    @property
    def jobs(self) -> Mapping[int, JobState]: ...
    @property
    def nodes(self) -> Mapping[Address, NodeState]: ...
    @property
    def balances(self) -> Mapping[Address, int]: ...
    @property
    def totals(self) -> Mapping[Address, Totals]: ...


def money_by_address(ledgers: Iterable[Books]) -> defaultdict[Address, Money]:
    """Summed over a network's deployments. Every report of a node's money comes from here."""
    sums: defaultdict[Address, Counter[str]] = defaultdict(Counter)
    for ledger in ledgers:
        for address, node in ledger.nodes.items():
            sums[address].update(stake=node.stake, locked=node.locked)
        for address, balance in ledger.balances.items():
            sums[address]["balance"] += balance
        for address, totals in ledger.totals.items():
            sums[address].update(earned=totals.paid, slashed=totals.slashed)
        for job in (each for each in ledger.jobs.values() if not each.settled):
            for address in job.earned:
                sums[address]["pending"] += pending_in(job, address)
            # Bonds pay for panels and for dropped rounds at once, and not at settlement.
            for address, amount in job.compensation.items():
                sums[address]["earned"] += amount
            for address, amount in job.slashed.items():
                sums[address]["slashed"] += amount
    return defaultdict(Money, {address: Money(**each) for address, each in sums.items()})


def earnings_of(ledgers: Sequence[Ledger], address: Address) -> Earnings:
    """Summed over a network's deployments. The role and the admission are the newest one's."""
    nodes = [ledger.nodes[address] for ledger in ledgers if address in ledger.nodes]
    jobs = [job for ledger in ledgers for job in ledger.jobs.values()]
    totals = [ledger.totals_of(address) for ledger in ledgers]
    return Earnings(
        **asdict(money_by_address(ledgers)[address]),
        role=nodes[-1].role if nodes else None,
        admitted=bool(nodes and nodes[-1].admitted),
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
