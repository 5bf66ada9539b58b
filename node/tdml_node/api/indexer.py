"""Keeps the index and the read model in step with the chain."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from tdml.chain.connection import Connection, Log, UnreachableError
from tdml.chain.contracts import Contracts, decode_event
from tdml.chain.dev import has_play_money
from tdml.chain.disk.cache import first_block_hash
from tdml.chain.disk.history import History
from tdml.chain.disk.known_deployments import known_deployments, with_successor
from tdml.chain.follower import Batch, Cursor, Follower
from tdml.chain.jsonrpc.provider import waiting_out_rate_limits
from tdml.chain.reading.checked_follower import CheckedFollower
from tdml.chain.reading.sync import ChainSync
from tdml.chain.reading.trail import Trail
from tdml.chain.timing.pacing import chosen_confirmations
from tdml.chain.upgrades import VERSION_1_RISKS
from tdml.chain.v1.events import Admitted
from tdml.core import TdmlError
from tdml.wallet import Address
from tdml_node.api.freshness import Freshness
from tdml_node.api.read_model import ReadModelBuilder
from tdml_node.api.schemas import Deployment
from tdml_node.api.store import EventStore, Origin

_RECOVER_SECONDS = 10.0

_log = logging.getLogger(__name__)


class Indexer(ChainSync):
    """Call `start`, and at the end `stop`. Any thread may read the public attributes."""

    def __init__(
        self,
        connection: Connection,
        contract: Address,
        store: EventStore,
        confirmations: int | None = None,
    ) -> None:
        super().__init__()
        self.contract = contract
        self.store = store
        self._confirmations, self.confirmations = confirmations, confirmations or 0
        self.reorgs = 0
        self.freshness = Freshness()
        self.on_change: Callable[[], None] = lambda: None
        """Called from the indexer's thread after each look at the chain."""
        self._connection = connection
        self._history: History[ReadModelBuilder]
        self.read_model = ReadModelBuilder(contract).build(-1)

    def start(self) -> None:
        """Load the index, then follow the chain. With no chain, an index on disk still serves."""
        indexed = self.store.origin is not None and self.store.origin.contract == self.contract
        try:
            with waiting_out_rate_limits(0 if indexed else math.inf):
                self._follower = self._follow()
        except UnreachableError as error:
            if not indexed:
                raise
            self._report(error)
            self.reload()
        if all(each.version == 1 for each in self._deployments):
            _log.warning("%s The owner can run `tdml-node upgrade`.", VERSION_1_RISKS)
        self._thread.start()

    def notify(self) -> None:
        self.on_change()

    def reload(self) -> None:
        """Take the read model from the disk."""
        new_builder = partial(ReadModelBuilder, self.contract, self._deployments)
        self._history = History(self.store, new_builder)
        self._publish(changed=True)

    def record(self, logs: Sequence[Log], cursor: Cursor) -> None:
        """Take in whole blocks. After an error the history may be ahead of the store: `reload`."""
        self._history.extend(logs, cursor)
        self._history.save(snapshot=self._history.snapshot_due)
        self._publish(changed=bool(logs))

    def _publish(self, *, changed: bool) -> None:
        block, old = self._history.cursor.block, self.read_model
        self.read_model = self._history.fold.build(block) if changed else replace(old, block=block)

    @property
    def _deployments(self) -> tuple[Deployment, ...]:
        return self.store.origin.deployments if self.store.origin else ()

    def _follow(self) -> Follower:
        connection, folder = self._connection, self.store.folder
        found = known_deployments(connection, self.contract, folder)
        self._turn_to(found)
        if (more := with_successor(found, self._history.fold.ledgers[0], folder)) != found:
            self._turn_to(found := more)
        return CheckedFollower(
            connection,
            found,
            lambda: self._history.fold.ledgers,
            Trail(Cursor(found[0].first_block - 1), self._history.trail),
            confirmations=self._confirmations,
        )

    def _turn_to(self, found: Sequence[Contracts]) -> None:
        chain_id, first = self._connection.chain_id, first_block_hash(found[0])
        with self._changed:
            if self._stopped.is_set():
                raise UnreachableError("The indexer has stopped.")
            self.store.belong_to(Origin(chain_id, self.contract, first, _described(found)))
            self.reload()

    def _take(self, batch: Batch) -> None:
        history, head = self._history, self._follower.schedule.head if self._follower else None
        self.confirmations = chosen_confirmations(self._connection, self._confirmations)
        regular = not has_play_money(self._connection)
        if batch.rewound:
            self.caught_up = False
            self.reorgs += 1
            before = history.fold
            history.rewind(batch.cursor.block)
            history.save(snapshot=False)
            self._publish(changed=history.fold is not before)
            # With nothing left, the deployment itself may be gone, or have moved.
            if history.cursor != batch.cursor or batch.cursor.hash is None:
                self._drop_follower()
        elif batch.cursor.hash and batch.cursor != history.cursor:
            self.record(batch.logs, batch.cursor)
            if batch.caught_up and not self.caught_up:
                history.save()
            if self._may_announce_upgrade(batch.logs):
                self._drop_follower()
        self.freshness.note_poll(history.cursor.block, head, regular=regular)

    def _may_announce_upgrade(self, logs: Iterable[Log]) -> bool:
        if any(each.version > 1 for each in self._deployments):
            return False
        return any(isinstance(decode_event(log), Admitted) for log in logs)

    def _fail(self, error: Exception) -> None:
        self._drop_follower()  # Both it and the read model start again from the disk.
        if not isinstance(error, TdmlError):
            _log.exception("Cannot index the chain.")
        self._report(f"Cannot index the chain: {error}")
        self._stopped.wait(_RECOVER_SECONDS)


def _described(found: Iterable[Contracts]) -> tuple[Deployment, ...]:
    return tuple(
        Deployment(c.address, c.registry, c.version, c.currency.symbol, c.currency.decimals)
        for c in found
    )
