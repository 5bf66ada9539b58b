"""The node that is being checked, as its options, its folder and the chain show it."""

import shutil
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.disk.known_deployments import known_deployments, with_successor
from tdml.chain.ledger import Ledger
from tdml.chain.reading.daemon_watch import DaemonWatch
from tdml.core import TdmlError
from tdml.core.temporary import TemporaryFolder
from tdml.crypto.keys import keystore_address
from tdml.protocol.metadata import Listing, listing_of
from tdml.protocol.state import NodeState
from tdml.storage.locations import open_store
from tdml.storage.store import Store
from tdml.wallet import Address
from tdml_node.runtime.folder import NodeFolder
from tdml_node.settings import NodeSettings

NOBODY = "0x" + "0" * 40
"""Stands for a node that has no key yet."""

Ledgers = Mapping[Contracts, Ledger]
"""Of each deployment, oldest first."""


@dataclass(frozen=True)
class Subject:
    address: Address | None
    """None if it has no key yet."""
    running: bool
    settings: NodeSettings
    offer: Listing
    """What it would list if it were started with these options."""
    ledgers: Ledgers
    now: float
    """By the chain's clock."""

    @property
    def contracts(self) -> Contracts:
        """The newest."""
        return list(self.ledgers)[-1]

    @property
    def states(self) -> list[NodeState | None]:
        return [ledger.nodes.get(self.address or "") for ledger in self.ledgers.values()]

    @cached_property
    def listed(self) -> Listing | None:
        return listing_in(self.ledgers, self.address)

    @cached_property
    def store(self) -> Store:
        return store_of(self.settings)


def listing_in(ledgers: Ledgers, address: Address | None) -> Listing | None:
    """The newest deployment's that has one."""
    states = (ledger.nodes.get(address or "") for ledger in reversed(list(ledgers.values())))
    return next(filter(None, (listing_of(state) for state in states if state)), None)


def store_of(settings: NodeSettings) -> Store:
    return open_store(settings.store or settings.home / "blobs")


def read_ledgers(connection: Connection, contract: Address, home: NodeFolder) -> Ledgers:
    """As the daemon would at a start, but from a copy of the logs that it has kept."""
    account = NOBODY
    with suppress(TdmlError):  # the check of its key says so
        account = keystore_address(home.keystore)
    with TemporaryFolder("doctor") as folder:

        def read(contracts: Contracts) -> Ledger:
            return DaemonWatch(connection, contracts, 0, folder, account).read()

        for path in (*home.chain.glob("*.json"), *home.chain.glob("*.sqlite3")):
            with suppress(OSError, sqlite3.Error):  # the chain has it all, unless it is pruned
                _copy(path, folder / path.name)
        found = known_deployments(connection, contract, folder)
        oldest = read(found[0])
        later = with_successor(found, oldest, folder)[1:]
        return {found[0]: oldest} | {each: read(each) for each in later}


def _copy(source: Path, target: Path) -> None:
    if not source.with_name(f"{source.name}-wal").exists():
        shutil.copyfile(source, target)  # opening it would make that file
        return
    with (
        closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)) as live,
        closing(sqlite3.connect(target)) as copy,
    ):
        live.backup(copy)
