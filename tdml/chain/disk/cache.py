"""Where the logs of a deployment are kept: in a daemon's folder, or in the user's cache."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

from tdml.chain.connection import Connection, UnreachableError
from tdml.chain.contracts import Contracts
from tdml.chain.disk.history import History
from tdml.chain.disk.log_store import LogStore, Origin
from tdml.chain.ledger import Ledger
from tdml.core import FormatError, StorageError

_SAVE_SECONDS = 2.0

_log = logging.getLogger(__name__)


def user_cache(connection: Connection) -> Path | None:
    """`TDML_CACHE_DIR` names another folder, or if it is empty turns the cache off.

    By default nothing is kept of the dev chain, whose calls are free and whose networks are brief.
    """
    if (chosen := os.environ.get("TDML_CACHE_DIR")) is not None:
        return Path(chosen.strip()).expanduser() if chosen.strip() else None
    return None if connection.is_dev_chain else user_cache_path("tdml", appauthor=False)


class CachedHistory(History[Ledger]):
    """One deployment's history, which goes on in memory whenever the disk fails it."""

    def __init__(
        self, contracts: Contracts, folder: Path | None, new_ledger: Callable[[], Ledger]
    ) -> None:
        self._save_after = 0.0
        self._closed = self._failing = False
        super().__init__(_open(folder, contracts), new_ledger, contracts.first_block)

    def save_if_due(self) -> None:
        """A process that is killed loses the last seconds, and reads them again."""
        if (now := time.monotonic()) >= self._save_after:
            self._save_after = now + _SAVE_SECONDS
            self.save(snapshot=self.snapshot_due)

    def save(self, *, snapshot: bool = True) -> None:
        with self._lock:
            try:
                if not self._closed:
                    super().save(snapshot=snapshot)
            except (StorageError, FormatError) as error:
                if not self._failing:
                    path = self.store.path
                    _log.warning("New blocks stay in memory until %s takes them: %s", path, error)
                self._failing = True
            else:
                self._failing = False

    def close(self, *, saving: bool) -> None:
        with self._lock:
            if saving:
                self.save()
            self._closed = True
            self.store.close()

    def _load(self, last_block: float) -> None:
        try:
            super()._load(last_block)
        except StorageError as error:
            self.store = _memory_instead(error)
            super()._load(last_block)


def first_block_hash(contracts: Contracts) -> str:
    if contracts.first_block_hash is None:
        if (first := contracts.connection.block(contracts.first_block)) is None:
            raise UnreachableError(f"{contracts.connection.origin} lacks the deployment's block.")
        contracts.first_block_hash = first.hash
    return contracts.first_block_hash


def _open(folder: Path | None, contracts: Contracts) -> LogStore:
    """A chain that is wiped takes over the file of the one before it, and leaves none behind."""
    if folder is None:
        return LogStore()
    origin = Origin(contracts.connection.chain_id, contracts.address, first_block_hash(contracts))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        store = LogStore(folder / f"{origin.chain_id}-{origin.contract}.sqlite3")
        store.belong_to(origin)
    except (OSError, StorageError, FormatError) as error:
        return _memory_instead(error)
    return store


def _memory_instead(cause: Exception) -> LogStore:
    _log.warning("The chain's logs are not kept on disk, so each start reads them all. %s", cause)
    return LogStore()
