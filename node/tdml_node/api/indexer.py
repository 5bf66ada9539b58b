"""Keeps the index and the read model in step with the chain."""

import logging
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from tdml.chain.connection import Connection, Log, UnreachableError
from tdml.chain.contracts import Contracts, decode_event
from tdml.chain.follower import Batch, Cursor, Follower
from tdml.chain.sync import ChainSync
from tdml.chain.upgrades import VERSION_1_RISKS, find_deployments
from tdml.chain.v1.events import Admitted
from tdml.core import TdmlError
from tdml.wallet import Address
from tdml_node.api.entries import addresses_in, row_of
from tdml_node.api.read_model import ReadModelBuilder
from tdml_node.api.schemas import Deployment
from tdml_node.api.store import EventStore, Origin

_RECOVER_SECONDS = 10.0

_log = logging.getLogger(__name__)


class Indexer(ChainSync):
    """Call `start`, and at the end `stop`. Any thread may read the public attributes."""

    def __init__(
        self, connection: Connection, contract: Address, store: EventStore, confirmations: int = 0
    ) -> None:
        super().__init__()
        self.contract = contract
        self.store = store
        self.confirmations = confirmations
        self.reorgs = 0
        self.on_change: Callable[[], None] = lambda: None
        """Called from the indexer's thread after each look at the chain."""
        self._connection = connection
        self._builder = ReadModelBuilder(contract)
        self.read_model = self._builder.build(-1)

    def start(self) -> None:
        """Load the index, then follow the chain. With no chain, an index on disk still serves."""
        try:
            self._follower = self._follow()
        except UnreachableError as error:
            if self.store.origin is None or self.store.origin.contract != self.contract:
                raise
            self._report(error)
            self.reload()
        if all(each.version == 1 for each in self._deployments):
            _log.warning("%s The owner can run `tdml-node upgrade`.", VERSION_1_RISKS)
        self._thread.start()

    def notify(self) -> None:
        self.on_change()

    def reload(self) -> None:
        """Build the read model afresh from the logs on disk."""
        builder = ReadModelBuilder(self.contract, self._deployments)
        for log in self.store.replay():
            builder.apply(log)
        self._builder = builder
        self.read_model = builder.build(self.store.cursor.block if self.store.cursor else -1)

    def record(self, logs: Iterable[Log], cursor: Cursor) -> None:
        """Take in whole blocks. After an error the builder is ahead of the store: `reload`."""
        rows = [
            (row_of(log, event, self._builder.jobs_beside(log)), addresses_in(event))
            for log in logs
            if (event := self._builder.apply(log))
        ]
        self.store.append(rows, cursor)
        if rows:
            self.read_model = self._builder.build(cursor.block)
        else:
            self.read_model = replace(self.read_model, block=cursor.block)

    @property
    def _deployments(self) -> tuple[Deployment, ...]:
        return self.store.origin.deployments if self.store.origin else ()

    def _follow(self) -> Follower:
        found = find_deployments(self._connection, self.contract)
        first = self._connection.block(found[0].first_block)
        if first is None:
            raise UnreachableError(f"{self._connection.origin} lacks the deployment's block.")
        origin = Origin(self._connection.chain_id, self.contract, first.hash, _described(found))
        with self._changed:
            if not self._stopped.is_set():
                if self.store.origin != origin:
                    if self.store.origin is not None:
                        _log.warning("The index is of other deployments. Rebuilding it.")
                    self.store.start_over(origin)
                self.reload()
        addresses = [address for each in found for address in each.addresses]
        source = (self._connection, addresses, found[0].first_block)
        return Follower(*source, self.store.cursor, confirmations=self.confirmations)

    def _take(self, batch: Batch) -> None:
        if batch.rewound:
            self.caught_up = False
            self.reorgs += 1
            if self.store.rewind(batch.cursor):
                self.reload()
            self.read_model = replace(self.read_model, block=batch.cursor.block)
            if batch.cursor.hash is None:  # The deployment itself may be gone, or have moved.
                self._follower = None
        elif batch.cursor != self.store.cursor:
            self.record(batch.logs, batch.cursor)
            if self._may_announce_upgrade(batch.logs):
                self._follower = None

    def _may_announce_upgrade(self, logs: Iterable[Log]) -> bool:
        if any(each.version > 1 for each in self._deployments):
            return False
        return any(isinstance(decode_event(log), Admitted) for log in logs)

    def _fail(self, error: Exception) -> None:
        self._follower = None  # Both it and the read model start again from the disk.
        if not isinstance(error, TdmlError):
            _log.exception("Cannot index the chain.")
        self._report(f"Cannot index the chain: {error}")
        self._stopped.wait(_RECOVER_SECONDS)


def _described(found: Iterable[Contracts]) -> tuple[Deployment, ...]:
    return tuple(
        Deployment(c.address, c.registry, c.version, c.currency.symbol, c.currency.decimals)
        for c in found
    )
