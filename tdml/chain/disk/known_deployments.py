"""Remembers what never changes about a network's contracts, so that a start asks only once.

The answers hold for as long as the block at which they were given is on the chain, which takes one
call to check. So a wiped chain, or a reorg of a deployment, never meets stale ones.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from tdml.chain.connection import Connection
from tdml.chain.contracts import DEPLOYMENTS, Contracts
from tdml.chain.disk.cache import first_block_hash, user_cache
from tdml.chain.disk.snapshots import code_digest
from tdml.chain.ledger import Ledger
from tdml.chain.reading.trail import Cursor
from tdml.chain.sender import Sender
from tdml.chain.upgrades import find_deployments, find_successor, possible_announcements
from tdml.chain.watch import Watch
from tdml.core import Digest, Record, TdmlError, decode, digest_record, encode
from tdml.core.files import write_atomically
from tdml.core.units import ETHER, Currency
from tdml.protocol.commitment import Domain
from tdml.wallet import Address, parse_address

Deployments = tuple[Contracts, ...]


class _Constants(Record, frozen=True):
    """The attributes that `Contracts` reads from the chain."""

    version: int
    address: Address
    registry: Address
    addresses: tuple[Address, ...]
    domain: Domain
    first_block: int
    first_block_hash: str
    token: Address | None
    currency: Currency
    previous: Address | None
    min_timeout: int
    panel_bond: int


class _Known(Record, frozen=True):
    code: str
    as_of: Cursor
    deployments: tuple[_Constants, ...]


class _File(Record, frozen=True):
    known: _Known
    checksum: Digest


def known_deployments(
    connection: Connection, address: Address, folder: Path | None, sender: Sender | None = None
) -> Deployments:
    """As `find_deployments`, but an upgrade since the last call shows only in `with_successor`."""
    if not (found := recall_deployments(connection, address, folder, sender)):
        found = find_deployments(connection, address, sender)
        _remember(found, address, folder)
    return found


def recall_deployments(
    connection: Connection, address: Address, folder: Path | None, sender: Sender | None = None
) -> Deployments:
    """Empty unless the folder has them. It writes nothing."""
    known = _read(connection, _path(folder, connection, address)) if folder else None
    return tuple(_restored(each, connection, sender) for each in known.deployments) if known else ()


def with_successor(found: Deployments, oldest: Ledger, folder: Path | None) -> Deployments:
    """Adds a deployment that the oldest's ledger announces. Without one, no log is asked for."""
    old = found[0]
    if found[-1].version > 1 or not any(map(old.connection.code, possible_announcements(oldest))):
        return found
    if later := find_successor(old):
        found += (later,)
        _remember(found, old.address, folder)
    return found


def read_ledgers(
    connection: Connection,
    address: Address,
    sender: Sender | None = None,
    *,
    confirmations: int | None = 0,
) -> dict[Contracts, Ledger]:
    """Of each deployment, oldest first, by default as of the head. It uses the user's cache."""
    folder = user_cache(connection)
    found = known_deployments(connection, address, folder, sender)
    oldest = Watch(connection, found[0], confirmations, folder).read()
    later = with_successor(found, oldest, folder)[1:] if folder else found[1:]
    return {found[0]: oldest} | {
        each: Watch(connection, each, confirmations, folder).read() for each in later
    }


def _path(folder: Path, connection: Connection, address: Address) -> Path:
    return folder / f"{connection.chain_id}-{parse_address(address)}.json"


def _read(connection: Connection, path: Path) -> _Known | None:
    try:
        file = decode(path.read_bytes(), _File)
    except (OSError, TdmlError):
        return None
    if file.checksum != digest_record(known := file.known) or known.code != code_digest():
        return None
    block = connection.block(known.as_of.block)
    return known if block and block.hash == known.as_of.hash else None


def _remember(found: Sequence[Contracts], address: Address, folder: Path | None) -> None:
    if folder is None:
        return
    for each in found:
        first_block_hash(each)
    connection, names = found[0].connection, _Constants.__struct_fields__
    constants = tuple(_Constants(*(getattr(each, name) for name in names)) for each in found)
    head = connection.head()
    known = _Known(code_digest(), Cursor(head.number, head.hash), constants)
    # Whoever keeps the logs in this folder says so if it cannot be written.
    with contextlib.suppress(TdmlError):
        file = encode(_File(known, digest_record(known)))
        write_atomically(_path(folder, connection, address), file)


def _restored(constants: _Constants, connection: Connection, sender: Sender | None) -> Contracts:
    deployment = DEPLOYMENTS[constants.version]
    contracts: Contracts = object.__new__(deployment.calls)
    contracts.deployment, contracts.connection, contracts.sender = deployment, connection, sender
    vars(contracts).update(asdict(constants))
    if contracts.token is None:
        contracts.currency = ETHER  # Its identity tells it from a token of the same name.
    return contracts
