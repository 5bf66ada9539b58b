"""A small network on a real chain, and a node in front of it that leaves out logs."""

import copy

from tdml.chain.contracts import Contracts, deploy
from tdml.chain.sender import Sender
from tdml.protocol.terms import Role
from tests.chain.counter import rich_wallet
from tests.chain.proxy import Proxy, error
from tests.contracts.world import STAKE, make_terms


class LossyNode(Proxy):
    """It leaves out the logs of the blocks for which `lacks` holds, or with `refuses` says so."""

    def __init__(self, upstream):
        super().__init__(upstream, websocket="closed")
        self.lacks, self.refuses = lambda block: False, False
        self.queries, self.given = [], []
        self.faults["eth_getLogs"] = self._logs

    def prune(self, through_block, *, refuses=False):
        self.lacks, self.refuses = lambda block: block <= through_block, refuses

    def _logs(self, params, forward):
        self.queries.append(query := params[0])
        if self.refuses and "fromBlock" in query and self.lacks(int(query["fromBlock"], 16)):
            return error("pruned history unavailable", 4444)
        answer = forward()
        kept = [log for log in answer["result"] if not self.lacks(int(log["blockNumber"], 16))]
        self.given += kept
        return answer | {"result": kept}


class Network:
    """Its owner is its validator and its client too."""

    def __init__(self, connection, version, previous=None):
        self.connection, self._wallet = connection, rich_wallet(connection)
        sender = Sender(connection, self._wallet)
        address = deploy(sender, version=version, previous=previous, panel_bond=STAKE)
        self.contracts, self.owner = Contracts(connection, address, sender), sender.address
        self.contracts.admit(self.owner)
        self.contracts.register(Role.VALIDATOR, b"validator", 10 * STAKE)

    @property
    def height(self):
        return self.connection.head().number

    def anew(self):
        """With a sender that remembers no nonce, for a chain that was reverted."""
        twin = copy.copy(self)
        twin.contracts = copy.copy(self.contracts)
        twin.contracts.sender = Sender(self.connection, self._wallet)
        return twin

    def through(self, connection):
        return Contracts(connection, self.contracts.address)

    def join(self, role=Role.TRAINER, listing=b"listing"):
        node = copy.copy(self.contracts)
        node.sender = Sender(self.connection, rich_wallet(self.connection))
        node.register(role, listing, STAKE)
        return node

    def post(self):
        """A job that has been accepted."""
        terms = make_terms(validator=self.owner)
        number, _ = self.contracts.post(terms, terms.min_budget)
        self.contracts.accept(number)
        return number

    def mine(self, blocks):
        self.connection.request("anvil_mine", [hex(blocks)])
