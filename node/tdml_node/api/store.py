"""The index on disk: every log of one network, and how far the chain has been read.

It holds nothing that the chain does not, so a file that cannot be used is thrown away.
"""

import contextlib
import logging
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from tdml.chain.connection import Log
from tdml.chain.follower import Cursor
from tdml.core import FormatError, Record, StorageError, decode, encode
from tdml.wallet import Address
from tdml_node.api.schemas import Deployment

T = TypeVar("T")

INDEX_VERSION = 1
LOG_INDEX_BITS = 24

# Each mix of filters has an index that is ordered by position, so no page scans or sorts.
_SCHEMA = f"""
BEGIN;
CREATE TABLE marks (name TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE events (
    position INTEGER PRIMARY KEY, kind TEXT NOT NULL, job INTEGER, round INTEGER,
    tx BLOB NOT NULL, log BLOB NOT NULL
);
CREATE INDEX events_by_kind ON events (kind);
CREATE INDEX events_by_job ON events (job);
CREATE INDEX events_by_job_kind ON events (job, kind);
CREATE INDEX events_by_tx ON events (tx);
CREATE TABLE mentions (
    address BLOB NOT NULL, position INTEGER NOT NULL, kind TEXT NOT NULL, job INTEGER,
    PRIMARY KEY (address, position)
) WITHOUT ROWID;
CREATE INDEX mentions_by_kind ON mentions (address, kind, position);
CREATE INDEX mentions_by_job ON mentions (address, job, position);
CREATE INDEX mentions_by_job_kind ON mentions (address, job, kind, position);
PRAGMA user_version = {INDEX_VERSION};
COMMIT;
"""

_LOGS = msgspec.msgpack.Decoder(Log)
_log = logging.getLogger(__name__)


class Origin(Record, frozen=True):
    """Which deployment an index belongs to. A chain that is wiped keeps its id and addresses."""

    chain_id: int
    contract: Address
    first_block_hash: str
    deployments: tuple[Deployment, ...] = ()
    """Those whose logs it holds, so that they can be read while the chain is down."""


class Row(Record, frozen=True):
    log: Log
    kind: str
    job: int | None
    round: int | None


class Filter(Record, frozen=True):
    kind: str | None = None
    job: int | None = None
    address: Address | None = None
    transaction: str | None = None


def position(block: int, index: int = 0) -> int:
    """One number that orders logs as the chain does, and that survives a rebuild."""
    return block << LOG_INDEX_BITS | index


class EventStore:
    """One thread writes and replays. One other may call `page` and `log_at`, and never waits."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "index.sqlite3"
        with self._explained():
            try:
                self._open()
            except sqlite3.OperationalError:
                raise  # The disk is at fault, and a new file would fare no better.
            except (sqlite3.DatabaseError, FormatError) as error:
                _log.warning("Rebuilding %s from the chain: %s", self._path, error)
                self._writer.close()
                for suffix in ("", "-wal", "-shm"):
                    self._path.with_name(self._path.name + suffix).unlink(missing_ok=True)
                self._open()
            self._reader = sqlite3.connect(self._path, check_same_thread=False)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def start_over(self, origin: Origin) -> None:
        with self._explained(), self._writer:
            for table in ("marks", "events", "mentions"):
                self._writer.execute(f"DELETE FROM {table}")
            self._mark("origin", origin)
        self.origin: Origin | None = origin
        self.cursor: Cursor | None = None

    def append(self, rows: Iterable[tuple[Row, Iterable[Address]]], cursor: Cursor) -> None:
        """Add rows, each with the addresses that it names, and move the cursor: all or nothing."""
        with self._explained(), self._writer:
            for row, addresses in rows:
                at, log = position(row.log.block, row.log.index), msgspec.msgpack.encode(row.log)
                self._writer.execute(
                    "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)",
                    (at, row.kind, row.job, row.round, _raw(row.log.transaction), log),
                )
                self._writer.executemany(
                    "INSERT INTO mentions VALUES (?, ?, ?, ?)",
                    [(_raw(address), at, row.kind, row.job) for address in addresses],
                )
            self._mark("cursor", cursor)
        self.cursor = cursor

    def rewind(self, cursor: Cursor) -> int:
        """Forget all that came after `cursor`. Returns how many events that was."""
        first = [position(cursor.block + 1)]
        with self._explained(), self._writer:
            lost = self._writer.execute("DELETE FROM events WHERE position >= ?", first).rowcount
            if lost:
                self._writer.execute("DELETE FROM mentions WHERE position >= ?", first)
            self._mark("cursor", cursor)
        self.cursor = cursor
        return lost

    def replay(self) -> Iterator[Log]:
        with self._explained():
            for (log,) in self._writer.execute("SELECT log FROM events ORDER BY position"):
                yield _LOGS.decode(log)

    def log_at(self, at: int) -> Log | None:
        found = self._reader.execute("SELECT log FROM events WHERE position = ?", [at]).fetchone()
        return _LOGS.decode(found[0]) if found else None

    def page(self, only: Filter, above: int, below: int, limit: int, *, newest: bool) -> list[Row]:
        """The newest or oldest rows that lie strictly between two positions."""
        equal: dict[str, object] = {"kind": only.kind, "job": only.job}
        by = "_".join(name for name in ("job", "kind") if equal[name] is not None)
        equal["address"] = _raw(only.address) if only.address else None
        # Indexes are named because the planner, which has no statistics, picks ones that scan.
        if only.transaction:
            equal["tx"] = _raw(only.transaction)
            tables = "events INDEXED BY events_by_tx"
            tables += " CROSS JOIN mentions USING (position, kind)" if only.address else ""
            equal["events.job"] = equal.pop("job")
        elif only.address:
            tables = f"mentions INDEXED BY mentions_by_{by}" if by else "mentions"
            tables += " CROSS JOIN events USING (position, kind)"
            equal["mentions.job"] = equal.pop("job")
        else:
            tables = f"events INDEXED BY events_by_{by}" if by else "events"
        equal = {column: value for column, value in equal.items() if value is not None}
        found = self._reader.execute(
            f"SELECT log, kind, events.job, round FROM {tables} WHERE "
            + "".join(f"{column} = ? AND " for column in equal)
            + "position > ? AND position < ? "
            + f"ORDER BY position {'DESC' if newest else 'ASC'} LIMIT ?",
            [*equal.values(), above, below, limit],
        )
        return [Row(_LOGS.decode(log), *rest) for log, *rest in found]

    def _open(self) -> None:
        self._writer = sqlite3.connect(self._path, check_same_thread=False)
        self._writer.execute("PRAGMA journal_mode = WAL")
        # A power cut may lose the last commits, whole. The chain gives them back.
        self._writer.execute("PRAGMA synchronous = NORMAL")
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version == 0:
            self._writer.executescript(_SCHEMA)
        elif version != INDEX_VERSION:
            raise FormatError(f"it has version {version}, and this release uses {INDEX_VERSION}.")
        if self._writer.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise FormatError("it is damaged.")
        self.origin, self.cursor = self._marked("origin", Origin), self._marked("cursor", Cursor)

    def _mark(self, name: str, record: Record) -> None:
        self._writer.execute("REPLACE INTO marks VALUES (?, ?)", (name, encode(record)))

    def _marked(self, name: str, kind: type[T]) -> T | None:
        found = self._writer.execute("SELECT record FROM marks WHERE name = ?", [name]).fetchone()
        return decode(found[0], kind) if found else None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, msgspec.DecodeError, OSError) as error:
            raise StorageError(
                f"Cannot use the index {self._path}: {error}. Free some space, or delete the "
                "file: it is rebuilt from the chain."
            ) from error


def _raw(text: str) -> bytes:
    return bytes.fromhex(text[2:])
