"""Times a page of /v1/ledger at 10,000 events and at 100,000.

    python -m benchmarks.ledger_paging

One job is played through the real contracts, and its logs are repeated under new job numbers.
Requests pass through the whole application, without a socket. The two sizes take turns, and times
are CPU times, so that a busy machine affects both alike. Exits with status 1 if any kind of page
costs over 1.5 times as much in the larger ledger.
"""

import asyncio
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from msgspec.structs import replace

from tdml.chain.connection import Connection, Log
from tdml.chain.contracts import decode_event
from tdml.chain.follower import Cursor
from tdml.chain.v1.events import JobEvent
from tdml_node.api.app import build_app
from tdml_node.api.entries import entry_id
from tdml_node.api.feed import Feed
from tdml_node.api.indexer import Indexer
from tdml_node.api.store import EventStore
from tests.contracts.world import ADDRESS, STAFFED, shared_world

SIZES = (10_000, 100_000)
ROUNDS = 10
REPEATS = 30
PAGE = 50
WORST_RATIO = 1.5


def endless_logs() -> Iterator[Log]:
    world = shared_world()
    enlisting = world.go_to().chain.logs
    world.go_to(*STAFFED, rounds=ROUNDS)
    for _ in range(ROUNDS):
        world.play_round()
    one_job = world.chain.logs[len(enlisting) :]
    numbered = [isinstance(decode_event(log), JobEvent) for log in one_job]
    yield from enlisting
    for job in itertools.count(1):
        for log, has_number in zip(one_job, numbered, strict=True):
            topics = (log.topics[0], job.to_bytes(32), *log.topics[2:])
            block = log.block + job * one_job[-1].block
            moved = replace(log, block=block, transaction=f"0x{block:064x}")
            yield replace(moved, topics=topics) if has_number else moved


def indexed(logs: list[Log], store: EventStore) -> httpx.AsyncClient:
    # The indexer is never started, so it is fed by hand and its connection is never used.
    indexer = Indexer(Connection("http://unused.invalid"), ADDRESS["owner"], store)
    indexer.reload()
    began = time.process_time()
    for first in range(0, len(logs), 1000):
        batch = logs[first : first + 1000]
        indexer.record(batch, Cursor(batch[-1].block, batch[-1].block_hash))
    indexer._history.save()
    built = time.process_time()
    indexer.reload()
    print(
        f"{len(logs):,} events: {(built - began) / len(logs) * 1e6:.0f} µs each to index, "
        f"{time.process_time() - built:.1f} s to load at a restart"
    )
    app = build_app(indexer, Feed(indexer))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://api")


def queries(logs: list[Log]) -> dict[str, dict[str, str | int]]:
    middle, trainer = logs[len(logs) // 2], ADDRESS["t0"]
    first_opening = next(log for log in logs if type(decode_event(log)).__name__ == "RoundOpened")
    return {
        "newest, one kind": {"kind": "Committed"},
        "oldest, no filter": {"order": "asc"},
        "from the middle": {"cursor": entry_id(middle)},
        "the oldest job": {"job": 1},
        "one address": {"address": trainer},
        "address, job and kind": {"address": trainer, "job": 1, "kind": "Committed"},
        "a rare kind": {"kind": "Admitted"},
        "one transaction": {"transaction": first_opening.transaction},
    }


async def page_ms(client: httpx.AsyncClient, query: dict[str, str | int]) -> float:
    began = time.process_time()
    response = await client.get("/v1/ledger", params={"limit": PAGE, **query})
    spent = time.process_time() - began
    if not response.raise_for_status().json()["items"]:
        sys.exit(f"{query} matched nothing, so its time would mean nothing.")
    return spent * 1000


async def main() -> None:
    logs = list(itertools.islice(endless_logs(), max(SIZES)))
    with contextlib.ExitStack() as cleanup:
        clients = []
        for size in SIZES:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            clients.append(
                indexed(logs[:size], cleanup.enter_context(contextlib.closing(EventStore(folder))))
            )
            print(
                f"  {sum(file.stat().st_size for file in folder.iterdir()) / 2**20:.0f} MiB on disk"
            )
        asked = [queries(logs[:size]) for size in SIZES]
        print(f"\n{'median ms':24}{SIZES[0]:>9,}{SIZES[1]:>9,}{'ratio':>7}")
        worst = 0.0
        for name in asked[0]:
            times = [
                [
                    await page_ms(client, each[name])
                    for client, each in zip(clients, asked, strict=True)
                ]
                for _ in range(REPEATS)
            ]
            small, large = map(statistics.median, zip(*times, strict=True))
            worst = max(worst, large / small)
            print(f"{name:24}{small:9.2f}{large:9.2f}{large / small:7.2f}")
    sys.exit(worst > WORST_RATIO)


if __name__ == "__main__":
    asyncio.run(main())
