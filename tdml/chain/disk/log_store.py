"""One SQLite file: a deployment's logs, how far they have been read, and a snapshot of its ledger.

Every write is one transaction, so whenever a process dies the file holds one branch of the chain,
whole, up to its cursor. Checksums show what SQLite cannot see: a changed byte, or a missing row.
"""

import contextlib
import logging
import sqlite3
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec

from tdml.chain.connection import Log
from tdml.chain.reading.trail import Cursor
from tdml.core import FormatError, Record, StorageError, decode, encode
from tdml.wallet import Address

T = TypeVar("T")

FORMAT_VERSION = 1
LOG_INDEX_BITS = 24
LOGS = msgspec.msgpack.Decoder(Log)

_MARKS = "CREATE TABLE marks (name TEXT PRIMARY KEY, record BLOB NOT NULL)"
_SNAPSHOT = "CREATE TABLE IF NOT EXISTS snapshot (name TEXT PRIMARY KEY, piece BLOB, checksum INT)"

_log = logging.getLogger(__name__)


class Origin(Record, frozen=True):
    """Which deployment a file belongs to. A chain that is wiped keeps its id and addresses."""

    chain_id: int
    contract: Address
    first_block_hash: str


class Snapshot(Record, frozen=True):
    """Says that the saved pieces are the state after `block`, as the code `code` folds it."""

    block: int
    code: str


def position(block: int, index: int = 0) -> int:
    """One number that orders logs as the chain does, and that survives a rebuild."""
    return block << LOG_INDEX_BITS | index


class LogStore:
    """For one thread at a time, in any number of processes. Without a path it is in memory.

    Read and write within `transaction`. It raises `StorageError` if the disk is at fault, and
    `FormatError` if the file is, after which `rebuild` gives an empty one.
    """

    ORIGIN: ClassVar[type[Origin]] = Origin
    SCHEMA: ClassVar[Sequence[str]] = (
        "CREATE TABLE events (position INTEGER PRIMARY KEY, log BLOB NOT NULL)",
    )
    POSITIONED: ClassVar[Sequence[str]] = ("events",)
    """The tables whose rows go when their log does."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.origin: Any = None
        try:
            self._open()
        except FormatError as error:
            self.rebuild(error)

    def close(self) -> None:
        self._database.close()

    def rebuild(self, cause: Exception) -> None:
        _log.warning("Rebuilding %s from the chain: %s", self.path, cause)
        origin = self.origin
        with self._explained():
            self.close()
            for suffix in ("-wal", "-shm", "") if self.path else ():
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)
        self._open()
        if origin:
            self.belong_to(origin)

    def belong_to(self, origin: Origin) -> None:
        """Empty the file, unless it holds this deployment's logs."""
        if self.origin != origin:
            if self.origin:
                _log.info("%s is of another chain or deployment. It starts anew.", self.path)
            with self.transaction(writing=True):
                for table in ("marks", "snapshot", *self.POSITIONED):
                    self._database.execute(f"DELETE FROM {table}")
                self._mark("origin", origin)
            self.origin = origin

    @contextlib.contextmanager
    def transaction(self, *, writing: bool = False) -> Iterator[None]:
        with self._explained(), self._database:
            self._database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield

    def trail(self) -> list[Cursor] | None:
        """None if another process has given the file to another deployment."""
        if self._marked("origin", self.ORIGIN) != self.origin:
            return None
        # The first release kept the cursor alone.
        cursor = self._marked("cursor", Cursor)
        return self._marked("trail", list[Cursor]) or ([cursor] if cursor else [])

    def check(self) -> None:
        """Raise unless the logs and the trail are those that were written."""
        if self._checksum(-1) != (self._marked("checksum", int) or 0):
            raise FormatError("it is damaged: its logs do not match their checksum.")

    def logs(self, after_block: int, last_block: int) -> Iterator[Log]:
        query = "SELECT log FROM events WHERE position >= ? AND position < ? ORDER BY position"
        ends = position(after_block + 1), position(last_block + 1)
        return (LOGS.decode(log) for (log,) in self._database.execute(query, ends))

    def append(
        self, after_block: int, entries: Iterable[tuple[Log, Any]], trail: Sequence[Cursor]
    ) -> None:
        """Replace all beyond a block. Each log comes with what the fold made of it."""
        kept = (self._marked("checksum", int) or 0) - self._checksum(after_block)
        first = [position(after_block + 1)]
        if self._database.execute("DELETE FROM events WHERE position >= ?", first).rowcount:
            for table in self.POSITIONED:
                self._database.execute(f"DELETE FROM {table} WHERE position >= ?", first)
        if (snapshot := self.snapshot()) and snapshot.block > after_block:
            self._mark("snapshot", None)
        for log, applied in entries:
            self._insert(position(log.block, log.index), msgspec.msgpack.encode(log), applied)
        self._mark("cursor", trail[-1] if trail else None)
        self._mark("trail", trail)
        self._mark("checksum", kept + self._checksum(after_block))

    def snapshot(self) -> Snapshot | None:
        return self._marked("snapshot", Snapshot)

    def pieces(self, snapshot: Snapshot) -> dict[str, bytes]:
        """Those of the snapshot that are whole."""
        rows = self._database.execute("SELECT name, CAST(piece AS BLOB), checksum FROM snapshot")
        whole = {name: piece for name, piece, crc in rows if crc == _crc(name, piece)}
        return whole if whole.get("") == encode(snapshot) else {}

    def save_snapshot(self, snapshot: Snapshot, pieces: Mapping[str, bytes], *, anew: bool) -> None:
        """Unless `anew`, the pieces that are not given stay as they are."""
        if anew:
            self._database.execute("DELETE FROM snapshot")
        named = {**pieces, "": encode(snapshot)}.items()
        rows = ((name, piece, _crc(name, piece)) for name, piece in named)
        self._database.executemany("REPLACE INTO snapshot VALUES (?, ?, ?)", rows)
        self._mark("snapshot", snapshot)

    def _insert(self, at: int, log: bytes, applied: Any) -> None:
        self._database.execute("INSERT INTO events VALUES (?, ?)", (at, log))

    def _open(self) -> None:
        with self._explained():
            self._database = database = sqlite3.connect(
                self.path or ":memory:", check_same_thread=False, isolation_level=None
            )
            weakref.finalize(self, database.close).atexit = False
            database.text_factory = lambda text: text.decode(errors="replace")
            database.execute("PRAGMA journal_mode = WAL")
            # A power cut may lose the last commits, whole. The chain gives them back.
            database.execute("PRAGMA synchronous = NORMAL")
            if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise FormatError("it is damaged.")
        with self.transaction(writing=True):
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                for statement in (_MARKS, *self.SCHEMA, f"PRAGMA user_version = {FORMAT_VERSION}"):
                    database.execute(statement)
            elif version != FORMAT_VERSION:
                raise FormatError(f"it has version {version}, and this release {FORMAT_VERSION}.")
            database.execute(_SNAPSHOT)
            if self._marked("checksum", int) is None:  # The first release kept none.
                self._mark("checksum", self._checksum(-1))
            self.origin = self._marked("origin", self.ORIGIN)

    def _checksum(self, after_block: int) -> int:
        """Of the trail, and of the logs beyond a block. It is a sum, so parts can be replaced."""
        query = (
            "SELECT position, CAST(log AS BLOB) FROM events WHERE position >= ? UNION ALL "
            "SELECT name, CAST(record AS BLOB) FROM marks WHERE name IN ('cursor', 'trail')"
        )
        return sum(_crc(*row) for row in self._database.execute(query, [position(after_block + 1)]))

    def _mark(self, name: str, record: object) -> None:
        if record is None:
            self._database.execute("DELETE FROM marks WHERE name = ?", [name])
        else:
            self._database.execute("REPLACE INTO marks VALUES (?, ?)", (name, encode(record)))

    def _marked(self, name: str, kind: type[T]) -> T | None:
        query = "SELECT CAST(record AS BLOB) FROM marks WHERE name = ?"
        found = self._database.execute(query, [name]).fetchone()
        return decode(found[0] or b"", kind) if found else None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            if not _lies_outside(error):
                raise FormatError(f"it is damaged: {error}.") from error
            raise StorageError(
                f"Cannot use {self.path}: {error}. Free some space, or check who may write there."
            ) from error


def _lies_outside(error: Exception) -> bool:
    """Whether a new file would fare no better. A missing table gives SQLite's plain error."""
    if isinstance(error, sqlite3.OperationalError):
        return error.sqlite_errorcode != sqlite3.SQLITE_ERROR
    return isinstance(error, OSError)


def _crc(key: object, content: bytes | None) -> int:
    return zlib.crc32(content or b"", zlib.crc32(str(key).encode()))
