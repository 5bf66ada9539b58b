"""Version 1 does not number its events, so the ledger is compared with what its views give.

That shows each lost job, change of a job's phase or deadline, movement of ether and admission.
Any other event that is lost shows only in the newest blocks, by their `logsBloom`.
"""

import contextlib
from collections.abc import Sequence
from itertools import filterfalse
from typing import TYPE_CHECKING

from tdml.chain.connection import Log, RpcRefusedError
from tdml.chain.reading.block_search import first_block_where, header_of
from tdml.chain.reading.bloom import may_have_logs_of
from tdml.chain.reading.tally import Tally
from tdml.chain.v1.events import FundsChanged
from tdml.core import FormatError
from tdml.protocol.state import JobState, JobStatus
from tdml.protocol.terms import Role
from tdml.wallet import Address

if TYPE_CHECKING:
    from tdml.chain.contracts import Contracts
    from tdml.chain.ledger import Ledger

_NEWEST_BLOCKS = 2
_RECENT_STATE_BLOCKS = 64
"""Every node keeps the state of so many."""
_SAMPLED_BLOCKS = 16
_MOST_OF_STRANGERS = 8
"""Anyone can add unaccepted jobs, unadmitted validators and gifts. So many of each are examined."""


class ViewTally(Tally):
    def __init__(self, contracts: "Contracts", ledger: "Ledger", after: int) -> None:
        super().__init__(contracts, ledger, after)
        self._before, self._ledger = ledger, ledger.copy()
        self._blocks: set[int] = set()
        self._funds: list[tuple[int, FundsChanged]] = []

    def add(self, logs: Sequence[Log]) -> None:
        for log in logs:
            try:
                event = self._ledger.apply(log)
            except (FormatError, LookupError):
                raise self._missing(
                    f"an event in block {log.block} cannot follow those that came before it"
                ) from None
            self._blocks.add(log.block)
            if isinstance(event, FundsChanged):
                self._funds.append((log.block, event))
                if event.stake and event.node not in self._ledger.nodes:
                    raise self._missing(f"{event.node} has stake, and no registration came")

    def compare(self, block: int) -> None:
        contracts, ledger = self._contracts, self._ledger
        if (count := contracts.read("jobCount", block=block)) != len(ledger.jobs):
            raise self._missing(
                f"by block {block} it had {count} jobs, and {len(ledger.jobs)} came"
            )
        jobs = [job for job in ledger.jobs.values() if not job.settled]
        unaccepted = [job for job in jobs if not (job.accepted or job.attempts)]
        accepted = [job for job in jobs if job.accepted or job.attempts]
        for job in (*accepted, *unaccepted[-_MOST_OF_STRANGERS:]):
            if difference := difference_from_state(contracts, job, block):
                raise self._missing(difference)
        awaiting = [n for n in ledger.nodes.values() if n.role is Role.VALIDATOR and not n.admitted]
        for node in awaiting[-_MOST_OF_STRANGERS:]:
            if contracts.read("account", node.address, block=block)["admitted"]:
                raise self._missing(f"{node.address} is admitted, and no such event came")
        if surplus := self._surplus(block):
            self._check_gifts(block, surplus)
        for number in range(max(self._after, block - _NEWEST_BLOCKS) + 1, block + 1):
            if self._lost_its_logs(number):
                raise self._missing(f"block {number} has logs, and none came")

    def _surplus(self, block: int) -> int:
        """The registry's ether, less all the stakes and balances that the logs account for."""
        before = self._before
        funds: dict[Address, int] = dict(before.balances)
        funds |= {a: node.stake + node.balance for a, node in before.nodes.items()}
        funds |= {e.node: e.stake + e.balance for at, e in self._funds if at <= block}
        held = self._contracts.connection.balance(self._contracts.registry, max(0, block))
        return held - sum(funds.values())

    def _check_gifts(self, block: int, surplus: int) -> None:
        """Anyone can force ether on the registry with no event, and that must stop nobody."""
        lost = self._missing(f"by block {block} the registry's ether differs from its events'")
        if surplus < 0:
            raise lost
        known = self._after
        try:
            earlier = self._surplus(known)
        except RpcRefusedError:  # Without the old state, what counts is whether it has old logs.
            known = max(known, block - _RECENT_STATE_BLOCKS)
            if (earlier := self._surplus(known)) and not self._serves_old_logs(block):
                raise lost from None
        for _ in range(_MOST_OF_STRANGERS):
            if earlier == surplus:
                return
            known = self._next_change(earlier, known, block)
            earlier, before = self._surplus(known), earlier
            if earlier < before or self._lost_its_logs(known):
                raise lost

    def _next_change(self, surplus: int, after: int, last: int) -> int:
        return min(first_block_where(lambda n: self._surplus(n) != surplus, after + 1, last), last)

    def _lost_its_logs(self, number: int) -> bool:
        if number in self._blocks:
            return False
        addresses = self._contracts.addresses
        header = header_of(self._contracts.connection, number)
        if not header.bloom or not any(may_have_logs_of(header.bloom, a) for a in addresses):
            return False
        # A bloom has false positives, and then the block has other contracts' logs alone.
        emitters = self._emitters(number)
        return emitters is not None and not (emitters and emitters.isdisjoint(addresses))

    def _serves_old_logs(self, last: int) -> bool:
        """Nodes prune the oldest blocks, so one log vouches for all the blocks after it."""
        connection = self._contracts.connection
        stamps = (totals.funds_changed for totals in self._before.totals.values())
        if known := max((stamp.block for stamp in stamps if stamp), default=0):
            with contextlib.suppress(RpcRefusedError):
                if connection.logs([self._contracts.registry], known, known):
                    return True
        for number in range(self._after + 1, min(last, self._after + _SAMPLED_BLOCKS) + 1):
            if number in self._blocks:
                return True
            if header_of(connection, number).bloom:
                return bool(self._emitters(number)) or connection.has_receipt_logs(number)
        return False

    def _emitters(self, number: int) -> set[Address] | None:
        """Of all the logs in a block. None from a provider that wants to be given addresses."""
        with contextlib.suppress(RpcRefusedError):
            return {log.address for log in self._contracts.connection.logs([], number, number)}
        return None


def difference_from_state(contracts: "Contracts", job: JobState, block: int) -> str | None:
    """Between a job as its logs give it, and as the contracts held it after `block`."""
    summary = contracts.read("summary", job.id, block=block)
    folded = {name: getattr(job, name) for name in ("status", "deadline", "rounds_done", "reserve")}
    folded |= {"appeal_count": len(job.appeals), "open_appeals": len(job.open_appeals)}
    for name, value in folded.items():
        if summary[name] != value:
            return f"job {job.id} has the {name} {summary[name]}, and its events give {value}"
    if job.current and job.status is JobStatus.JUDGING:
        seats = (seat.address for seat in job.current.seats)
        for address in filterfalse(job.current.has_committed, seats):
            seat = contracts.read("seat", job.id, address, block=block)
            if seat["committed_in"] == len(job.attempts):
                return f"{address} has committed in job {job.id}, and no such event came"
    return None
