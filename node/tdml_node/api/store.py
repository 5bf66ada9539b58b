"""The index on disk: a network's log store, with what it takes to page through its events."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from tdml.chain.connection import Log
from tdml.chain.disk import log_store
from tdml.chain.disk.log_store import LOGS, LogStore
from tdml.chain.disk.log_store import position as position
from tdml.core import Record
from tdml.wallet import Address
from tdml_node.api.schemas import Deployment

_NO_EVENT = ""
"""The kind of a log that the contracts do not define. It is kept, and never shown."""


class Origin(log_store.Origin, frozen=True):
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


Indexed = tuple[Row, Iterable[Address]]
"""A row, with the addresses that it names."""


class EventStore(LogStore):
    """One thread writes. One other may read events by the methods here, and never waits."""

    ORIGIN = Origin
    # Each mix of filters has an index that is ordered by position, so no page scans or sorts.
    SCHEMA = (
        """CREATE TABLE events (
            position INTEGER PRIMARY KEY, kind TEXT NOT NULL, job INTEGER, round INTEGER,
            tx BLOB NOT NULL, log BLOB NOT NULL
        )""",
        "CREATE INDEX events_by_kind ON events (kind)",
        "CREATE INDEX events_by_job ON events (job)",
        "CREATE INDEX events_by_job_kind ON events (job, kind)",
        "CREATE INDEX events_by_tx ON events (tx)",
        """CREATE TABLE mentions (
            address BLOB NOT NULL, position INTEGER NOT NULL, kind TEXT NOT NULL, job INTEGER,
            PRIMARY KEY (address, position)
        ) WITHOUT ROWID""",
        "CREATE INDEX mentions_by_kind ON mentions (address, kind, position)",
        "CREATE INDEX mentions_by_job ON mentions (address, job, position)",
        "CREATE INDEX mentions_by_job_kind ON mentions (address, job, kind, position)",
    )
    POSITIONED = ("events", "mentions")

    origin: Origin | None

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "index.sqlite3"
        super().__init__(self._file)

    def close(self) -> None:
        self._reader.close()
        super().close()

    def belong_to(self, origin: log_store.Origin) -> None:
        """The first release knew one deployment, and did not list it. Its logs are kept."""
        listed = origin.deployments if isinstance(origin, Origin) else ()
        if len(listed) == 1 and self.origin == replace(origin, deployments=()):
            with self.transaction(writing=True):
                self._mark("origin", origin)
            self.origin = replace(self.origin, deployments=listed)
        super().belong_to(origin)

    def log_at(self, at: int) -> Log | None:
        found = self._reader.execute("SELECT log FROM events WHERE position = ?", [at]).fetchone()
        return LOGS.decode(found[0]) if found else None

    def in_transactions(self, first_digits: str, limit: int = 2000) -> list[Row]:
        """The events of the transactions whose hashes begin with those hex digits."""
        bounds = [bytes.fromhex(first_digits.ljust(64, digit)) for digit in "0f"]
        found = self._reader.execute(
            "SELECT log, kind, job, round FROM events INDEXED BY events_by_tx "
            "WHERE tx BETWEEN ? AND ? LIMIT ?",
            [*bounds, limit],
        )
        return [Row(LOGS.decode(log), *rest) for log, *rest in found]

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
            + "position > ? AND position < ? AND kind != ? "
            + f"ORDER BY position {'DESC' if newest else 'ASC'} LIMIT ?",
            [*equal.values(), above, below, _NO_EVENT, limit],
        )
        return [Row(LOGS.decode(log), *rest) for log, *rest in found]

    def _insert(self, at: int, log: bytes, applied: Indexed | None) -> None:
        insert = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)"
        if applied is None:
            self._database.execute(insert, (at, _NO_EVENT, None, None, b"", log))
            return
        row, addresses = applied
        transaction = _raw(row.log.transaction)
        self._database.execute(insert, (at, row.kind, row.job, row.round, transaction, log))
        self._database.executemany(
            "INSERT INTO mentions VALUES (?, ?, ?, ?)",
            [(_raw(address), at, row.kind, row.job) for address in addresses],
        )

    def _open(self) -> None:
        with self._explained():
            self._reader = sqlite3.connect(self._file, check_same_thread=False)
        super()._open()


def _raw(text: str) -> bytes:
    return bytes.fromhex(text[2:])
