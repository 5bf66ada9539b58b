"""The contracts' whole state, folded from their events."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Self

from msgspec import field

from tdml.chain.connection import Log
from tdml.chain.contracts import DEPLOYMENTS
from tdml.chain.deployment import Deployment, Event
from tdml.chain.v2 import baseline
from tdml.core import Record
from tdml.core.units import ETHER, Currency
from tdml.protocol.state import JobState, NodeState, Stamp
from tdml.protocol.terms import Verdict
from tdml.wallet import Address


class Totals(Record, frozen=True):
    """One address's record over all jobs. Amounts are in wei, from settled jobs."""

    verdicts: Counter[Verdict] = field(default_factory=Counter)
    paid: int = 0
    """Out of budgets and bonds together."""
    slashed: int = 0
    funds_changed: Stamp | None = None


class Ledger:
    """Give `apply` each log of one deployment once, in order, from its first block.

    One thread applies; any number may read. Records are replaced and never changed, and a dict
    is replaced whenever it gains a key, so a reader can iterate over it without a lock. Take
    `jobs`, `nodes` and `balances` afresh each time. Without a `deployment`, each event is read by
    the oldest version that defines it.

    The fields that are annotated here are its whole state, and what a snapshot saves.
    """

    jobs: dict[int, JobState]
    nodes: dict[Address, NodeState]
    """In order of registration."""
    balances: dict[Address, int]
    """What each address can withdraw. Clients, who never register, are here too."""
    totals: dict[Address, Totals]
    burnt: int = 0
    """Slashed bonds and lost appeal bonds, in wei."""
    admitted: frozenset[Address] = frozenset()
    revoked: frozenset[Address] = frozenset()
    """Those that have ever lost their admission, whether or not they have it again."""
    event_counts: dict[str, int]
    """For each series of numbered events, how many have been applied."""
    baseline_block: int | None = None
    """If it began from the contracts' state at this block, and not from their first log. It then
    lacks older jobs, and its `totals` and the balances of clients leave out what came before."""
    unread: dict[int, bool]
    """Of the jobs that it lacks, the unsettled and the latest, with whether each is settled."""
    unread_unaccepted: frozenset[int] = frozenset()
    """Of those, the ones that no validator has accepted. Anyone can post them."""

    def __init__(self, deployment: Deployment | None = None, currency: Currency = ETHER) -> None:
        self.currency = currency
        self.jobs, self.nodes, self.balances, self.totals, self.event_counts = {}, {}, {}, {}, {}
        self.unread = {}
        self._deployments = [deployment] if deployment else DEPLOYMENTS.values()

    @property
    def ledgers(self) -> "Sequence[Ledger]":
        return (self,)

    @property
    def unsettled(self) -> set[int]:
        """The jobs that can have more events, with those that are unread."""
        unread = {number for number, settled in self.unread.items() if not settled}
        return unread.union(number for number, job in self.jobs.items() if not job.settled)

    @property
    def unread_under_way(self) -> list[int]:
        """The jobs that it lacks, and that are accepted and not settled."""
        unsettled = (number for number, settled in self.unread.items() if not settled)
        return [number for number in unsettled if number not in self.unread_unaccepted]

    def latest_numbers(self, count: int) -> list[int]:
        """Of the jobs that were posted last, read or not, oldest first."""
        return sorted({*self.jobs, *self.unread})[-count:]

    def copy(self) -> Self:
        """It shares the records, and so costs little."""
        twin = copy.copy(self)
        vars(twin).update({k: v.copy() for k, v in vars(self).items() if isinstance(v, dict)})
        return twin

    def apply(self, log: Log) -> Event | None:
        """Returns the event, or None for one that the contracts do not define."""
        if baseline.apply_if_baseline(self, log):
            return None
        for deployment in self._deployments:
            if event := deployment.decode_event(log):
                deployment.apply(self, event, Stamp(log.block, log.timestamp, log.transaction))
                return event
        return None

    def totals_of(self, address: Address) -> Totals:
        return self.totals.get(address) or Totals()
