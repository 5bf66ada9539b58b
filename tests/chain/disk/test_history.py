import contextlib
import random
import sqlite3
import subprocess
import sys
from functools import partial

import msgspec
import pytest
from msgspec.structs import replace

from tdml.chain.contracts import DEPLOYMENTS
from tdml.chain.disk.history import History
from tdml.chain.disk.log_store import LogStore, Origin
from tdml.chain.ledger import Ledger
from tdml.chain.reading.trail import Cursor
from tdml.core import FormatError, StorageError
from tests.chain.histories import (
    blocks_of,
    branches,
    check_every_block,
    check_random_walk,
    state_of,
    states_along,
)
from tests.storage.damage import DAMAGES, flip

pytestmark = pytest.mark.usefixtures("short_memory")

BOTH_VERSIONS = pytest.mark.parametrize("version", [1, 2])
new_ledger = partial(Ledger, DEPLOYMENTS[2])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "logs.sqlite3"


@pytest.fixture(scope="module")
def logs():
    return branches(2)[0]


@pytest.fixture(scope="module")
def states(logs):
    return states_along(logs, new_ledger)


@pytest.fixture
def folded(monkeypatch):
    """The logs that any ledger is given."""
    given, apply = [], Ledger.apply
    monkeypatch.setattr(Ledger, "apply", lambda self, log: given.append(log) or apply(self, log))
    return given


def opened(path):
    return History(LogStore(path), new_ledger)


def fed(history, logs):
    for block, cursor in blocks_of(logs):
        if cursor.block > history.cursor.block:
            history.extend(block, cursor)
    history.save()
    return history


def half_of(logs):
    return [log for log in logs if log.block <= logs[len(logs) // 2].block]


def run_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        assert database.execute(statement).rowcount


@pytest.mark.parametrize(
    ("version", "branch"), [(1, 0), (2, 0), pytest.param(2, 1, marks=pytest.mark.exhaustive)]
)
def test_a_restored_or_rewound_ledger_equals_a_fresh_fold_at_every_block(version, branch, path):
    new_fold = partial(Ledger, DEPLOYMENTS[version])
    check_every_block(branches(version)[branch], new_fold, partial(LogStore, path))


@BOTH_VERSIONS
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 20))]
)
def test_no_order_of_reorgs_restarts_and_rival_writers_changes_a_ledger(version, seed, path):
    new_fold, steps = partial(Ledger, DEPLOYMENTS[version]), 150 if seed else 40
    check_random_walk(branches(version), new_fold, partial(LogStore, path), seed, steps)


def test_neither_a_restart_nor_a_reorg_after_it_folds_old_logs(path, logs, states, folded):
    fed(opened(path), logs).store.close()
    folded.clear()
    history = opened(path)
    before = history.fold
    history.rewind(logs[-1].block - 3)
    assert history.fold is not before and state_of(before) == states[logs[-1].block]
    assert state_of(history.fold) == states[history.cursor.block]
    assert min(log.block for log in folded) > logs[-1].block - 15


def test_a_reorg_of_blocks_without_logs_keeps_the_ledger(logs):
    history = fed(opened(None), logs)
    before = history.fold
    history.extend([], Cursor(logs[-1].block + 5, "0x05"))
    history.rewind(logs[-1].block + 4)
    assert history.fold is before and history.cursor.block == logs[-1].block


def test_a_snapshot_is_saved_again_without_the_records_that_did_not_change(path, logs):
    history, written = fed(opened(path), half_of(logs)), []
    history.store._database.set_trace_callback(written.append)
    fed(history, logs)
    changed = " ".join(written)
    assert "'0/jobs/1'" in changed
    assert 0 < changed.count("'0/nodes/0x") < len(history.fold.nodes)


def test_other_code_folds_the_logs_again(path, logs, states, folded, monkeypatch):
    fed(opened(path), logs).store.close()
    folded.clear()
    monkeypatch.setattr("tdml.chain.disk.history.code_digest", lambda *_: "another release")
    assert state_of(opened(path).fold) == states[logs[-1].block]
    assert folded == logs


def test_a_batch_that_cannot_be_applied_leaves_no_trace(path, logs, states):
    history = fed(opened(path), early := half_of(logs))
    with pytest.raises(FormatError):
        history.extend([*logs[len(early) :], logs[-1]], blocks_of(logs)[-1][1])
    history.save()
    assert state_of(history.fold) == state_of(opened(path).fold) == states[early[-1].block]


def test_logs_can_be_added_to_old_blocks(logs, states):
    history, (_, cursor) = opened(None), blocks_of(logs)[-1]
    registry = [log for log in logs if log.address == logs[0].address]
    history.extend(registry, cursor)
    history.insert(log for log in logs if log not in registry)
    assert state_of(history.fold) == states[cursor.block]


def test_a_process_that_is_behind_leaves_the_file_to_one_that_is_ahead(path, logs, states):
    slow, fast = opened(path), opened(path)
    fed(fast, half_of(logs))
    fed(slow, blocks_of(logs)[0][0])
    assert opened(path).cursor == fast.cursor
    fed(slow, logs)
    assert state_of(opened(path).fold) == states[logs[-1].block]


def test_nothing_is_added_to_a_file_that_another_chain_has_taken_over(path, logs):
    origin = Origin(1, logs[0].address, "0x01")
    (store := LogStore(path)).belong_to(origin)
    history = History(store, new_ledger)
    LogStore(path).belong_to(replace(origin, first_block_hash="0x02"))
    fed(history, logs)
    assert opened(path).cursor.block == -1


def test_a_full_disk_spoils_nothing_and_is_made_up_for(path, logs, states):
    history = fed(opened(path), early := half_of(logs))
    history.store._database.execute("PRAGMA max_page_count = 1")  # no more than it has
    with pytest.raises(StorageError, match=r"logs\.sqlite3.*full.*Free some space"):
        fed(history, logs)
    assert state_of(history.fold) == states[logs[-1].block]
    assert state_of(opened(path).fold) == states[early[-1].block]
    history.store._database.execute("PRAGMA max_page_count = 1000000")
    history.save()
    assert state_of(opened(path).fold) == states[logs[-1].block]


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM events WHERE position = (SELECT max(position) FROM events)",
        "UPDATE events SET log = substr(log, 1, 90) || 'x' || substr(log, 92)",
        "UPDATE events SET position = 1 WHERE position = (SELECT min(position) FROM events)",
        "UPDATE marks SET record = '{' WHERE name = 'trail'",
        "DROP TABLE events",
        "PRAGMA user_version = 99",
    ],
)
def test_a_file_with_damaged_logs_is_named_and_rebuilt(path, logs, states, statement, caplog):
    fed(opened(path), logs).store.close()
    run_sql(path, statement)
    history = opened(path)
    assert history.cursor.block == -1 and f"Rebuilding {path}" in caplog.text
    fed(history, logs)
    assert state_of(opened(path).fold) == states[logs[-1].block]


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM snapshot WHERE name = '0/jobs/1'",
        "UPDATE snapshot SET piece = '1' WHERE name = '0/burnt'",
        "UPDATE marks SET record = replace(record, '\"block\":', '\"block\":-') "
        "WHERE name = 'snapshot'",
    ],
)
def test_a_damaged_snapshot_costs_no_logs(path, logs, states, statement, caplog):
    fed(opened(path), logs).store.close()
    run_sql(path, statement)
    assert state_of(opened(path).fold) == states[logs[-1].block]
    assert f"snapshot in {path} is damaged" in caplog.text


@pytest.mark.parametrize("flips", [10, pytest.param(1500, marks=pytest.mark.exhaustive)])
def test_no_damage_to_the_file_gives_a_wrong_ledger(path, logs, states, flips):
    fed(opened(path), logs).store.close()
    whole, chance = path.read_bytes(), random.Random(0)
    damages = [damage for name, damage in DAMAGES.items() if name != "unreadable"]
    damages += [partial(flip, bit=chance.randrange(8 * len(whole))) for _ in range(flips)]
    for damage in damages:
        path.write_bytes(whole)
        damage(path)
        history = opened(path)
        assert state_of(history.fold) == states[history.cursor.block]
        assert set(history.trail) <= {cursor for _, cursor in blocks_of(logs)}
        history.store.close()


WRITER = """
import itertools, pathlib, sys, msgspec
from tdml.chain.disk import history, log_store
from tdml.chain.connection import Log
from tdml.chain.contracts import DEPLOYMENTS
from tdml.chain.ledger import Ledger
from tdml.chain.reading.trail import Cursor
history.UNDO_BLOCKS, history.SNAPSHOT_LOGS = 8, 4
path, logs, fatal = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), int(sys.argv[3])
logs = msgspec.msgpack.decode(logs.read_bytes(), type=list[Log])
kept = history.History(log_store.LogStore(path), lambda: Ledger(DEPLOYMENTS[2]))
database, statements = kept.store._database, itertools.count()
database.execute("PRAGMA cache_size = 1")  # so that half a transaction reaches the file
def stall(statement):
    if statement.startswith("REPLACE INTO marks") and next(statements) == fatal:
        print("writing", flush=True)
        sys.stdin.read()
database.set_trace_callback(stall)
while True:
    for block, group in itertools.groupby(logs, lambda log: log.block):
        if block > kept.cursor.block:
            group = list(group)
            kept.extend(group, Cursor(block, group[0].block_hash))
            if block % 5 == 0:
                kept.save()
    kept.rewind(logs[-1].block // 3)
"""


@pytest.mark.exhaustive
def test_processes_that_are_killed_in_mid_write_leave_a_whole_file(path, logs, states, caplog):
    (given := path.with_name("logs")).write_bytes(msgspec.msgpack.encode(logs))
    pipes, reached = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, set()
    for fatal in (9, 22, 35, 48, 63):
        command = [sys.executable, "-c", WRITER, str(path), str(given), str(fatal)]
        with subprocess.Popen(command, **pipes) as writer:
            assert writer.stdout.readline().startswith(b"writing")
            writer.kill()
        history = opened(path)
        assert state_of(history.fold) == states[history.cursor.block]
        reached.add(history.cursor)
        history.store.close()
    assert len(reached) > 2 and not caplog.text
