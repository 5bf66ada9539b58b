"""Keeps the index and the books in step with the chain."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from tdml.chain.connection import ChainError, Connection, Log, UnreachableError
from tdml.chain.contracts import Contracts
from tdml.chain.follower import Cursor, Follower
from tdml.errors import TdmlError
from tdml.wallet import Address
from tdml_node.api.entries import addresses_in, row_of
from tdml_node.api.read_model import IndexState
from tdml_node.api.store import Origin, Store

_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.5
_RETRY_SECONDS = 0.5
_RECOVER_SECONDS = 10.0

_log = logging.getLogger(__name__)


class Indexer:
    """Call `start`, and at the end `stop`. Any thread may read the public attributes."""

    def __init__(
        self, connection: Connection, contract: Address, store: Store, confirmations: int = 0
    ) -> None:
        self.contract = contract
        self.store = store
        self.confirmations = confirmations
        self.caught_up = False
        self.problem: str | None = None
        """Why the index is not advancing."""
        self.reorgs = 0
        self.on_change: Callable[[], None] = lambda: None
        """Called from the indexer's thread when there are new events, or its health changes."""
        self._connection = connection
        self._books = IndexState()
        self.snapshot = self._books.snapshot(-1)
        self._follower: Follower | None = None
        self._clock_offset = time.time() - time.monotonic()
        self._writing = threading.Lock()
        self._stopped = threading.Event()

    def now(self) -> float:
        """The chain's time in Unix seconds, carried forward from its last answer."""
        return time.monotonic() + self._clock_offset

    def start(self) -> None:
        """Load the index, then follow the chain. With no chain, an index on disk still serves."""
        try:
            self._follower = self._connect()
        except UnreachableError as error:
            if self.store.origin is None or self.store.origin.contract != self.contract:
                raise
            self._report(str(error))
        self.reload()
        threading.Thread(target=self._run, name="tdml-indexer", daemon=True).start()

    def stop(self) -> None:
        """Once this returns the store is left alone. The thread ends with its last request."""
        with self._writing:
            self._stopped.set()

    def reload(self) -> None:
        """Fold the books afresh from the logs on disk."""
        books = IndexState()
        for log in self.store.replay():
            books.apply(log)
        self._books = books
        self.snapshot = books.snapshot(self.store.cursor.block if self.store.cursor else -1)

    def record(self, logs: Iterable[Log], cursor: Cursor) -> None:
        """Take in whole blocks. After an error the books are ahead of the store: `reload`."""
        rows = [
            (row_of(log, event, self._books.ledger.jobs), addresses_in(event))
            for log in logs
            if (event := self._books.apply(log))
        ]
        self.store.append(rows, cursor)
        if rows:
            self.snapshot = self._books.snapshot(cursor.block)
            self.on_change()
        else:
            self.snapshot = replace(self.snapshot, block=cursor.block)

    def _connect(self) -> Follower:
        contracts = Contracts(self._connection, self.contract)
        first = self._connection.block(contracts.first_block)
        if first is None:
            raise UnreachableError(f"{self._connection.origin} lacks the deployment's block.")
        origin = Origin(self._connection.chain_id, self.contract, first.hash)
        with self._writing:
            if self.store.origin != origin and not self._stopped.is_set():
                if self.store.origin is not None:
                    _log.warning("The index is of another deployment. Rebuilding it.")
                self.store.start_over(origin)
                self.reload()
        return Follower(
            self._connection,
            contracts.addresses,
            contracts.first_block,
            self.store.cursor,
            confirmations=self.confirmations,
            poll_seconds=_POLL_SECONDS,
        )

    def _run(self) -> None:
        in_doubt = False
        while not self._stopped.is_set():
            try:
                if in_doubt:
                    with self._writing:
                        if not self._stopped.is_set():
                            self.reload()
                    in_doubt = False
                self._advance()
            except ChainError as error:
                self._report(str(error))
                self._stopped.wait(_RETRY_SECONDS)
            except Exception as error:
                # The follower has moved past logs that were not stored, so both start from disk.
                self._follower, in_doubt = None, True
                if not isinstance(error, TdmlError):
                    _log.exception("Cannot index the chain.")
                self._report(f"Cannot index the chain: {error}")
                self._stopped.wait(_RECOVER_SECONDS)

    def _advance(self) -> None:
        follower = self._follower = self._follower or self._connect()
        batch = follower.poll(_WAIT_SECONDS if self.caught_up else 0.0)
        self._clock_offset = batch.chain_time - time.monotonic()
        with self._writing:
            if self._stopped.is_set():
                return
            if batch.rewound:
                _log.warning("The chain reorganised after block %d.", batch.cursor.block)
                self.caught_up = False
                self.reorgs += 1
                if self.store.rewind(batch.cursor):
                    self.reload()
                self.snapshot = replace(self.snapshot, block=batch.cursor.block)
                if batch.cursor.hash is None:  # The deployment itself may be gone, or have moved.
                    self._follower = None
            elif batch.cursor != self.store.cursor:
                self.record(batch.logs, batch.cursor)
        if self.problem is not None:
            _log.info("Following the chain again.")
        if batch.rewound or (self.caught_up, self.problem) != (batch.caught_up, None):
            self.caught_up, self.problem = batch.caught_up, None
            self.on_change()

    def _report(self, problem: str) -> None:
        if problem != self.problem and not self._stopped.is_set():
            _log.warning("%s", problem)
            self.caught_up, self.problem = False, problem
            self.on_change()
