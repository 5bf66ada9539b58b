"""The ledger's entries, by the page or as a stream of server-sent events."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable

import msgspec

from tdml.core import TdmlError
from tdml.protocol.summary.modes import words_of
from tdml_node.api import schemas
from tdml_node.api.conversions import view
from tdml_node.api.entries import entry, entry_id
from tdml_node.api.indexer import Indexer
from tdml_node.api.store import Filter, Row, position

MAX_STREAMS = 256

_HEARTBEAT_SECONDS = 4.0
"""By its absence a reader tells a paused server, whose connections stay open."""
_STREAM_PAGE = 100


class StaleCursorError(TdmlError):
    """A cursor names an entry that the chain does not hold."""


class Feed:
    """For the event loop's thread alone."""

    def __init__(self, indexer: Indexer) -> None:
        self.streams = 0
        self._indexer = indexer
        self._changed = asyncio.Event()
        self._closed = False

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def close(self) -> None:
        """End every stream, which the server would otherwise wait for as it stops."""
        self._closed = True
        self.wake()

    def status(self) -> schemas.Status:
        indexer = self._indexer
        problem = indexer.problem or (indexer.freshness.problem if indexer.caught_up else None)
        origin = indexer.store.origin
        return schemas.Status(
            health="stalled" if problem else "live" if indexer.caught_up else "syncing",
            problem=problem,
            chain_id=origin.chain_id if origin else None,
            contract=indexer.contract,
            block=indexer.read_model.block,
            confirmations=indexer.confirmations,
            lag_seconds=indexer.freshness.lag_seconds,
            time=int(indexer.now()),
            deployments=list(origin.deployments) if origin else [],
        )

    def page(
        self, any_of: Iterable[Filter], cursor: str | None, limit: int, *, newest: bool
    ) -> schemas.Page[schemas.Entry]:
        above, below = -1, self._end()
        if cursor is not None:
            at = self._locate(cursor)
            above, below = (above, min(at, below)) if newest else (at, below)
        found = {
            position(row.log.block, row.log.index): row
            for only in any_of
            for row in self._indexer.store.page(only, above, below, limit + 1, newest=newest)
        }
        rows = [found[at] for at in sorted(found, reverse=newest)]
        items = [entry(row, self._words(row)) for row in rows[:limit]]
        return schemas.Page(items, items[-1].id if len(rows) > limit else None)

    async def stream(self, only: Filter, cursor: str | None) -> AsyncIterator[bytes]:
        self.streams += 1
        try:
            cursor, told, heartbeat = cursor or self._latest(), None, 0.0
            yield b"retry: 1000\n\n"
            while not self._closed:
                self._indexer.attend()
                changed, status = self._changed, self.status()
                if told != (status.health, status.problem) or time.monotonic() > heartbeat:
                    told = status.health, status.problem
                    heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
                    yield _message("status", status)
                try:
                    page = self.page([only], cursor, _STREAM_PAGE, newest=False)
                except StaleCursorError:
                    cursor = self._latest()
                    yield _message("reset", self.status(), cursor or "")
                    continue
                if page.items:
                    cursor = page.items[-1].id
                    yield b"".join(_message("entry", item, item.id) for item in page.items)
                if page.next_cursor:
                    await asyncio.sleep(0)  # A long backlog must not starve other requests.
                    continue
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), heartbeat - time.monotonic())
        finally:
            self.streams -= 1

    def _words(self, row: Row) -> schemas.Words | None:
        read_model = self._indexer.read_model
        job = read_model.parts.get(row.log.address, read_model).jobs.get(row.job or 0)
        return view(schemas.Words, words_of(job)) if job else None

    def _end(self) -> int:
        # The store runs ahead of the read model for a moment, and no entry may precede its effect.
        return position(self._indexer.read_model.block + 1)

    def _latest(self) -> str | None:
        rows = self._indexer.store.page(Filter(), -1, self._end(), 1, newest=True)
        return entry_id(rows[0].log) if rows else None

    def _locate(self, cursor: str) -> int:
        block, index, _ = cursor.split("-")
        at = position(int(block), int(index))
        log = self._indexer.store.log_at(at)
        if log is None or entry_id(log) != cursor:
            raise StaleCursorError(
                f"The ledger has no entry {cursor}. If it once did, the chain has reorganised: "
                "read again from an earlier entry, or with no cursor."
            )
        return at


def _message(name: str, record: object, cursor: str | None = None) -> bytes:
    mark = "" if cursor is None else f"id: {cursor}\n"
    return f"{mark}event: {name}\ndata: ".encode() + msgspec.json.encode(record) + b"\n\n"
