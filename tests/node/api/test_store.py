import contextlib
import itertools

from tdml.chain.connection import Log
from tdml.chain.follower import Cursor
from tdml_node.api.store import EventStore, Filter, Row, position

BUSY, IDLE = "0x" + "aa" * 20, "0x" + "bb" * 20


def row(block, kind, job, address):
    log = Log(BUSY, (), b"", block, "0x", 0, f"0x{block:064x}", 0)
    return log, (Row(log, kind, job, None), [address])


def steps(store, only, newest):
    """SQLite's own count of its work, which no busy machine can change."""
    ticks = []
    store._reader.set_progress_handler(lambda: ticks.append(1), 1)
    rows = store.page(only, -1, position(10**6), 5, newest=newest)
    assert rows
    return len(ticks)


def test_no_mix_of_filters_costs_more_as_the_ledger_grows(tmp_path):
    """The one full match lies in the middle of rows that each match all but one filter."""
    wanted = {"kind": "Burnt", "job": 1, "address": IDLE, "transaction": f"0x{5000:064x}"}
    near_misses = [("Voted", 1, IDLE), ("Burnt", 2, IDLE), ("Burnt", 1, BUSY)]
    filters = [
        Filter(**{name: wanted[name] for name in names})
        for size in range(5)
        for names in itertools.combinations(wanted, size)
    ]
    costs = []
    for reach in (30, 3000):
        (folder := tmp_path / str(reach)).mkdir()
        with contextlib.closing(EventStore(folder)) as store:
            blocks = [block for block in range(5000 - reach, 5000 + reach) if block != 5000]
            rows = [row(block, *near_misses[block * 3 // reach % 3]) for block in blocks]
            with store.transaction(writing=True):
                store.append(-1, [*rows, row(5000, "Burnt", 1, IDLE)], [Cursor(9000)])
            costs.append([steps(store, only, newest) for only in filters for newest in (0, 1)])
    assert all(large < 1.5 * small for small, large in zip(*costs, strict=True))
