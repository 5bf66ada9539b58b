"""The chain on disk. A block, its logs and its state changes are one synced SQLite commit."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from pathlib import Path

from msgspec.structs import astuple

from tdml.core import DamagedFileError, FormatError, Record, StorageError

DATABASE_VERSION = 1

_CACHED_VALUES = 50_000
_CACHED_BLOCKS = 64
_SCHEMA = f"""
BEGIN;
CREATE TABLE blocks (
    number INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, timestamp INTEGER NOT NULL,
    header BLOB NOT NULL, transaction_hash BLOB UNIQUE, transaction_json BLOB, receipt BLOB
);
CREATE TABLE logs (
    block INTEGER, position INTEGER, address BLOB NOT NULL, entry BLOB NOT NULL,
    PRIMARY KEY (block, position)
);
CREATE TABLE state (
    key BLOB, block INTEGER, value BLOB NOT NULL, PRIMARY KEY (key, block)
) WITHOUT ROWID;
PRAGMA user_version = {DATABASE_VERSION};
COMMIT;
"""


class StoredBlock(Record, frozen=True):
    """A row of `blocks`: one transaction at most, and each part as the JSON that is served."""

    number: int
    hash: bytes
    timestamp: int
    header: bytes
    transaction_hash: bytes | None = None
    transaction: bytes | None = None
    receipt: bytes | None = None


class StoredLog(Record, frozen=True):
    block: int
    address: bytes
    entry: bytes


class Database:
    """State is a flat map with a row for each change, not a trie."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "chain.sqlite"
        self.read = lru_cache(_CACHED_VALUES)(self._read)
        self.logs_of = lru_cache(_CACHED_BLOCKS)(lambda block: tuple(self.logs(block, block)))
        """For a block that is there. Every subscriber reads each new one."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if self._path.is_file() and not self._path.stat().st_size:
                raise self._damaged("it is empty")  # SQLite would begin a new chain in it
            self._sql = sqlite3.connect(self._path)
            (version,) = self._sql.execute("PRAGMA user_version").fetchone()
            if version not in (0, DATABASE_VERSION):
                self._sql.close()
                raise FormatError(
                    f"{self._path} has format version {version}, and this release of TDML reads "
                    f"version {DATABASE_VERSION}. Upgrade TDML to open it."
                )
            if self._sql.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                self._sql.close()
                raise self._damaged("it fails SQLite's check")
            self._sql.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if version == 0:
                self._sql.executescript(_SCHEMA)
            self.head = self._find("1 ORDER BY number DESC LIMIT 1")
        except (sqlite3.OperationalError, OSError) as error:
            raise StorageError(
                f"Cannot open the chain in {self._path}: {error}. Check that this user may write "
                "there and that the disk has room, or choose another folder."
            ) from error
        except sqlite3.Error as error:
            raise self._damaged(str(error)) from error

    def _damaged(self, cause: str) -> DamagedFileError:
        return DamagedFileError(
            f"Cannot open the chain in {self._path}: {cause}. Put a backup in its place. Or start "
            "a new chain in another folder, with new folders for its nodes."
        )

    def close(self) -> None:
        self._sql.close()

    def append(
        self, block: StoredBlock, logs: Sequence[StoredLog], changes: Mapping[bytes, bytes]
    ) -> None:
        """Return once the block is on the disk. If this raises, nothing has changed."""
        log_rows = [(log.block, index, log.address, log.entry) for index, log in enumerate(logs)]
        state_rows = [(key, block.number, value) for key, value in changes.items()]
        try:
            with self._sql as sql:
                sql.execute("INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(block))
                sql.executemany("INSERT INTO logs VALUES (?, ?, ?, ?)", log_rows)
                sql.executemany("INSERT INTO state VALUES (?, ?, ?)", state_rows)
        except sqlite3.Error as error:
            raise StorageError(f"Cannot write {self._path}: {error}. Free some space") from error
        self.head = block
        self.read.cache_clear()

    def _read(self, key: bytes, block: int) -> bytes:
        """The value of `key` after `block`: empty if it was never set."""
        query = "SELECT value FROM state WHERE key = ? AND block <= ? ORDER BY block DESC LIMIT 1"
        row = self._sql.execute(query, (key, block)).fetchone()
        return bytes(row[0]) if row else b""

    def block(self, number: int) -> StoredBlock | None:
        if self.head is None or number > self.head.number:
            return None
        return self.head if number == self.head.number else self._find("number = ?", number)

    def block_with_hash(self, block_hash: bytes) -> StoredBlock | None:
        return self._find("hash = ?", block_hash)

    def block_with_transaction(self, transaction_hash: bytes) -> StoredBlock | None:
        return self._find("transaction_hash = ?", transaction_hash)

    def logs(self, first_block: int, last_block: int) -> Iterator[StoredLog]:
        query = "SELECT block, address, entry FROM logs WHERE block BETWEEN ? AND ?"
        rows = self._sql.execute(f"{query} ORDER BY block, position", (first_block, last_block))
        return starmap(StoredLog, rows)

    def _find(self, condition: str, *values: object) -> StoredBlock | None:
        row = self._sql.execute(f"SELECT * FROM blocks WHERE {condition}", values).fetchone()
        return StoredBlock(*row) if row else None
