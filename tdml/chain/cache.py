"""Where the logs of a deployment are kept: in a daemon's folder, or in the user's cache."""

import logging
import os
from pathlib import Path

from platformdirs import user_cache_path

from tdml.chain.connection import Connection, UnreachableError
from tdml.chain.contracts import Contracts
from tdml.chain.log_store import LogStore, Origin
from tdml.core import TdmlError

_log = logging.getLogger(__name__)


def user_cache(connection: Connection) -> Path | None:
    """`TDML_CACHE_DIR` names another folder, or if it is empty turns the cache off.

    By default nothing is kept of the dev chain, whose calls are free and whose networks are brief.
    """
    if (chosen := os.environ.get("TDML_CACHE_DIR")) is not None:
        return Path(os.path.expanduser(chosen.strip())) if chosen.strip() else None
    return None if connection.is_dev_chain else user_cache_path("tdml", appauthor=False)


def open_store(folder: Path | None, contracts: Contracts) -> LogStore:
    """In memory if there is no folder, or it cannot be used.

    A chain that is wiped takes over the file of the one before it, and so leaves none behind.
    """
    if folder is None:
        return LogStore()
    origin = Origin(contracts.connection.chain_id, contracts.address, first_block_hash(contracts))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        store = LogStore(folder / f"{origin.chain_id}-{origin.contract}.sqlite3")
        store.belong_to(origin)
    except (OSError, TdmlError) as error:
        return memory_instead(error)
    return store


def memory_instead(cause: Exception) -> LogStore:
    _log.warning("The chain's logs are not kept on disk, so each start reads them all. %s", cause)
    return LogStore()


def first_block_hash(contracts: Contracts) -> str:
    if contracts.first_block_hash is None:
        if (first := contracts.connection.block(contracts.first_block)) is None:
            raise UnreachableError(f"{contracts.connection.origin} lacks the deployment's block.")
        contracts.first_block_hash = first.hash
    return contracts.first_block_hash
