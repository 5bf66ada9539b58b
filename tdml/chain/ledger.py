"""The contracts' whole state, folded from their events."""

from msgspec.structs import replace

from tdml.chain import events
from tdml.chain.connection import Log
from tdml.chain.transitions import after, posted
from tdml.errors import FormatError
from tdml.protocol.state import JobState, NodeState, Stamp
from tdml.wallet import Address


class Ledger:
    """Give `apply` each log of one deployment once, in order, from its first block.

    One thread applies; any number may read. Records are replaced and never changed, and a dict
    is replaced whenever it gains a key, so a reader can iterate over it without a lock. Take
    `jobs`, `nodes` and `balances` afresh each time. After a reorganisation, start a new ledger.
    """

    def __init__(self) -> None:
        self.jobs: dict[int, JobState] = {}
        self.nodes: dict[Address, NodeState] = {}
        """In order of registration."""
        self.balances: dict[Address, int] = {}
        """What each address can withdraw. Clients, who never register, are here too."""
        self.burnt = 0
        """Slashed bonds and lost appeal bonds, in wei."""
        self._admitted: set[Address] = set()

    def apply(self, log: Log) -> events.Event | None:
        """Returns the event, or None for one that the contracts do not define."""
        event = events.decode_event(log)
        at = Stamp(log.block, log.timestamp, log.transaction)
        match event:
            case events.JobPosted():
                self.jobs = {**self.jobs, event.job: posted(event, at)}
            case events.JobEvent():
                if event.job not in self.jobs:
                    raise FormatError(
                        f"Block {log.block} has an event of job {event.job}, which was never "
                        "posted. Read the logs from the deployment's first block."
                    )
                self.jobs[event.job] = after(self.jobs[event.job], event, at)
            case events.Registered():
                self._register(event, at)
            case events.Admitted():
                self._admitted.add(event.node)
                if node := self.nodes.get(event.node):
                    self.nodes[event.node] = replace(node, admitted=True)
            case events.FundsChanged():
                self._set_funds(event)
            case events.Burnt():
                self.burnt += event.amount
        return event

    def _register(self, event: events.Registered, at: Stamp) -> None:
        address = event.node
        if node := self.nodes.get(address):
            self.nodes[address] = replace(node, role=event.role, listing=event.listing)
        else:
            admitted = address in self._admitted
            node = NodeState(address, event.role, event.listing, at, admitted=admitted)
            self.nodes = {**self.nodes, address: node}

    def _set_funds(self, event: events.FundsChanged) -> None:
        if event.node in self.balances:
            self.balances[event.node] = event.balance
        else:
            self.balances = {**self.balances, event.node: event.balance}
        if node := self.nodes.get(event.node):
            self.nodes[event.node] = replace(
                node, stake=event.stake, locked=event.locked, balance=event.balance
            )
