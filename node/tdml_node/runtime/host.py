"""A daemon's process: one key, folder and port, and a `Node` for each deployment of the network."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.dev import has_play_money, refuse_dev_key
from tdml.chain.disk.known_deployments import known_deployments, with_successor
from tdml.chain.errors import MissingLogsError
from tdml.chain.sender import Sender
from tdml.chain.upgrades import VERSION_1_RISKS, possible_announcements
from tdml.chain.watch import StoppedError
from tdml.core import TdmlError
from tdml.crypto.keys import Identity
from tdml.proof.executor import Executor
from tdml.storage.locations import open_store
from tdml.wallet import Address
from tdml_node.privacy.budget import PrivacyBudget
from tdml_node.runtime.downtime import downtime_risks
from tdml_node.runtime.folder import NodeFolder
from tdml_node.runtime.known_chain import KnownChain
from tdml_node.runtime.portability import ClusterPortability, Portability
from tdml_node.runtime.registration import register
from tdml_node.settings import DEV_PASSWORD, NodeSettings
from tdml_node.workers.distributed import DistributedExecutor
from tdml_node.workers.forkserver import ForkServer
from tdml_node.workers.ray.executor import RayExecutor

if TYPE_CHECKING:
    from tdml_node.runtime.node import Node

NodeFactory = Callable[[NodeSettings, "Host"], "Node"]

_LOOK_SECONDS = 0.5
_RETRY_SECONDS = 30.0

_log = logging.getLogger(__name__)


class Host:
    def __init__(
        self, settings: NodeSettings, forks: ForkServer, known: KnownChain | None = None
    ) -> None:
        self.settings, self.forks = settings, forks
        self.folder = NodeFolder(settings.home)
        self.folder.claim(settings.role)
        known = known or KnownChain(Connection(settings.rpc_url, max_fee_wei=settings.max_fee_wei))
        self.connection, self._recalled = known
        self.wallet = self.folder.wallet(settings.password, light=settings.password == DEV_PASSWORD)
        refuse_dev_key(self.wallet, self.connection)
        self._play_money = has_play_money(self.connection)
        self.identity = Identity(self.wallet)
        self.store = open_store(settings.store or settings.home / "blobs")
        address = settings.executor
        self._ray = RayExecutor(address, settings, self.store) if address else None
        self.privacy = PrivacyBudget(settings)
        self.disk_lock = threading.Lock()
        self.portability = (
            ClusterPortability(forks, settings, self._ray.cluster)
            if self._ray
            else Portability(forks, settings)
        )
        self.contracts: dict[Address, Contracts] = {}
        self.nodes: tuple[Node, ...] = ()
        """One for each deployment, oldest first."""
        self._sender = Sender(self.connection, self.wallet, self.folder.journal)
        self._port: int | None = None
        self._ended: queue.SimpleQueue[BaseException] = queue.SimpleQueue()

    @cached_property
    def executor(self) -> Executor:
        """A validator's workers."""
        return self._ray or DistributedExecutor(self.forks, self.settings)

    def used_bytes(self) -> int:
        return sum(node.store.used_bytes() for node in self.nodes)

    def run(self, factory: NodeFactory, ready: Callable[[], object] = lambda: None) -> None:
        """Work until a node is stopped or this thread is interrupted."""
        try:
            self._sender.recover()
            address, folder = self.settings.contract, self.folder.chain
            found = self._recalled or known_deployments(self.connection, address, folder)
            for contracts in found:
                contracts.sender = self._sender
            for contracts in found[:-1]:
                self._add_unless_pruned(factory, contracts)
            self._add(factory, found[-1])
            self._add_successor(factory)
            if listener := self.nodes[0].listener:
                self._port = listener.start()
            self.register()
            if (oldest := self.nodes[0].contracts).version == 1:
                _log.warning("It serves %s. %s", oldest.address, VERSION_1_RISKS)
            ready()
            for node in self.nodes:
                self._start(node)
            raise self._wait(factory)
        except StoppedError as error:
            if error.__cause__:
                raise
        finally:
            for node in self.nodes:
                node.stop()
            self._warn_of_downtime()
            if self.nodes and (listener := self.nodes[0].listener):
                listener.stop()
            for node in self.nodes:
                node.directory.close()
            if self._ray:
                self._ray.close()

    def _add(self, factory: NodeFactory, contracts: Contracts) -> None:
        self.contracts[contracts.address] = contracts
        node = factory(replace(self.settings, contract=contracts.address), self)
        try:
            node.watch.start()
        except BaseException:
            node.watch.stop()
            node.directory.close()
            raise
        if (first := (*self.nodes, node)[0].listener) and node.listener:
            first.mount(contracts.call_scope, node.listener)
        self.nodes += (node,)

    def _add_unless_pruned(self, factory: NodeFactory, old: Contracts) -> None:
        """Version 1 cannot be read without its logs. A node with no stake there can do without."""
        try:
            self._add(factory, old)
        except MissingLogsError as error:
            if old.funds(self.wallet.address).stake:
                raise
            del self.contracts[old.address]
            _log.warning("It does not serve the older contracts at %s. %s", old.address, error)

    def _add_successor(self, factory: NodeFactory) -> None:
        found = tuple(node.contracts for node in self.nodes)
        oldest = self.nodes[0].watch.ledger
        for contracts in with_successor(found, oldest, self.folder.chain)[len(found) :]:
            self._add(factory, contracts)

    def register(self) -> None:
        """The newest first, since that is where a new node's stake goes, and may be lacking."""
        held = self._stakes()
        if sum(filter(None, held)) < self.settings.stake or None in held:
            held = self._stakes_once_confirmed()
        due = stakes_due(self.settings.stake, held, play_money=self._play_money)
        portable, machines = not self.portability.failure, self._ray.profiles if self._ray else ()
        offer = self.privacy.offer()
        for node, stake in reversed(list(zip(self.nodes, due, strict=True))):
            settings = replace(node.settings, stake=stake)
            place = self.identity, node.contracts, node.watch, self._port
            register(
                settings, *place, self.forks, portable=portable, machines=machines, privacy=offer
            )
        if any(held[:-1]) and not held[-1] and not due[-1]:
            _log.warning(
                "This node has no stake in version %d of the contracts, and gets no job there. "
                "`tdml-node upgrade` moves its free stake.",
                self.nodes[-1].contracts.version,
            )

    def _stakes(self) -> list[int | None]:
        """In each deployment's ledger. None where it is not registered."""
        states = (node.watch.ledger.nodes.get(self.wallet.address) for node in self.nodes)
        return [state.stake if state else None for state in states]

    def _stakes_once_confirmed(self) -> list[int | None]:
        """A deposit that awaits its confirmations is in no ledger, and must not be repeated."""
        for node, stake in zip(self.nodes, self._stakes(), strict=True):
            if node.contracts.funds(self.wallet.address).stake != (stake or 0):
                node.watch.catch_up()
        return self._stakes()

    def _warn_of_downtime(self) -> None:
        for node in () if self._play_money else self.nodes:
            for risk in downtime_risks(node.watch.ledger, node.address):
                _log.warning("%s", risk)

    def _start(self, node: "Node") -> None:
        def work() -> None:
            try:
                node.run()
            except BaseException as error:
                self._ended.put(error)

        threading.Thread(target=work, name="tdml-node", daemon=True).start()

    def _wait(self, factory: NodeFactory) -> BaseException:
        """Return what ended a node. Meanwhile, join a deployment that the owner announces."""
        first, joined = self.nodes[0], self.nodes[-1].contracts.version > 1
        seen: frozenset[Address] = frozenset()
        retry_at = 0.0
        while True:
            try:
                return self._ended.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                announced = possible_announcements(first.watch.ledger)
            if joined or announced <= seen or time.monotonic() < retry_at:
                continue
            try:
                joined, seen = self._join_successor(factory), announced
            except TdmlError as error:
                _log.warning("Cannot look for or join a newer deployment yet: %s", error)
                retry_at = time.monotonic() + _RETRY_SECONDS

    def _join_successor(self, factory: NodeFactory) -> bool:
        self._add_successor(factory)
        if len(self.nodes) == 1:
            return False
        self.register()
        self._start(node := self.nodes[-1])
        _log.info("The network was upgraded. It serves %s too.", node.contracts.address)
        return True


def stakes_due(wanted: int, held: Sequence[int | None], *, play_money: bool) -> list[int]:
    """What to top each deployment's stake up to, oldest first. None is held where unregistered.

    `wanted` is for all deployments together. Only the newest is topped up, so that a restart never
    undoes a move. With play money nobody has to move any: each deployment gets a share.
    """
    share = wanted // len(held) if play_money else 0
    elsewhere = sum(share if stake is None else stake for stake in held[:-1])
    first_stakes = [share if stake is None else 0 for stake in held[:-1]]
    return [*first_stakes, max(share, wanted - elsewhere)]
