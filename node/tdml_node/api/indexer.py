"""Keeps the index and the read model in step with the chain."""

import logging
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from tdml.chain.connection import Connection, Log, UnreachableError
from tdml.chain.contracts import Contracts
from tdml.chain.deployment import Deployment
from tdml.chain.follower import Batch, Cursor, Follower
from tdml.chain.sync import ChainSync
from tdml.core import TdmlError
from tdml.wallet import Address
from tdml_node.api.entries import addresses_in, row_of
from tdml_node.api.read_model import ReadModelBuilder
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
        self._deployment: Deployment | None = None
        self._builder = ReadModelBuilder()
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
        self._thread.start()

    def notify(self) -> None:
        self.on_change()

    def reload(self) -> None:
        """Build the read model afresh from the logs on disk."""
        builder = ReadModelBuilder(self._deployment)
        for log in self.store.replay():
            builder.apply(log)
        self._builder = builder
        self.read_model = builder.build(self.store.cursor.block if self.store.cursor else -1)

    def record(self, logs: Iterable[Log], cursor: Cursor) -> None:
        """Take in whole blocks. After an error the builder is ahead of the store: `reload`."""
        rows = [
            (row_of(log, event, self._builder.ledger.jobs), addresses_in(event))
            for log in logs
            if (event := self._builder.apply(log))
        ]
        self.store.append(rows, cursor)
        if rows:
            self.read_model = self._builder.build(cursor.block)
        else:
            self.read_model = replace(self.read_model, block=cursor.block)

    def _follow(self) -> Follower:
        contracts = Contracts(self._connection, self.contract)
        first = self._connection.block(contracts.first_block)
        if first is None:
            raise UnreachableError(f"{self._connection.origin} lacks the deployment's block.")
        origin = Origin(self._connection.chain_id, self.contract, first.hash)
        self._deployment = contracts.deployment
        with self._changed:
            if not self._stopped.is_set():
                if self.store.origin != origin:
                    if self.store.origin is not None:
                        _log.warning("The index is of another deployment. Rebuilding it.")
                    self.store.start_over(origin)
                self.reload()
        source = (self._connection, contracts.addresses, contracts.first_block)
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

    def _fail(self, error: Exception) -> None:
        self._follower = None  # Both it and the read model start again from the disk.
        if not isinstance(error, TdmlError):
            _log.exception("Cannot index the chain.")
        self._report(f"Cannot index the chain: {error}")
        self._stopped.wait(_RECOVER_SECONDS)
