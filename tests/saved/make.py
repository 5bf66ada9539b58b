"""Save a small network, with finished jobs and a receipt, for later releases to open.

    python -m tests.saved.make tests/saved/format-2.tar.xz

It writes today's formats. Add an archive whenever one of them changes, and keep the old ones.
Its keys hold play money.
"""

import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from safetensors.torch import save_file

from tdml.chain.connection import Connection
from tdml.chain.disk.log_store import LOG_INDEX_BITS
from tdml.chain.upgrades import find_deployments
from tdml_client import LocalNetwork
from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import blobs, small_job

SIZE = {"servers": 1, "trainers": 2}
ROWS = "visits.safetensors"
"""From format 2 on, in the network's folder. The first trainer offers them to private jobs."""
_LEFT_OUT = {"index.lock", "lock", "log"}


def saved_job():
    rows = {"train": blobs(64), "validation": blobs(16, seed=1)}
    return small_job(pipelines=1, stages=2, outer_momentum=0.5, **rows)


def private_job(epsilon=3):
    private = {"train": "visits", "epsilon": epsilon, "delta": 1e-5}
    return small_job(pipelines=1, rounds=1, validation=blobs(16, seed=1), **private)


def membership(home):
    """Settings of the network."""
    return {"datasets": {"visits": [home / ROWS]}, "max_epsilon": 4}


def log_files(home):
    """Each daemon's for each deployment, and the API's index."""
    return sorted(home.rglob("*.sqlite3"))


def _last_block_in(path):
    with closing(sqlite3.connect(path)) as database:
        (last,) = database.execute("SELECT max(position) FROM events").fetchone()
    return (last or 0) >> LOG_INDEX_BITS


def _run_jobs(home, fetched):
    home.mkdir()
    save_file(dict(zip("01", blobs(300, seed=5), strict=True)), home / ROWS)
    with LocalNetwork(**SIZE, **membership(home), home=home) as network:
        run = network.client().submit(saved_job())
        run.wait()
        run.fetch(fetched, evidence=True)
        network.client().submit(private_job()).wait()
        # The processes are killed, and each saves what it has read only every few seconds.
        eventually(partial(_all_have_saved, home, network), 60)


def _all_have_saved(home, network):
    connection = Connection(network.rpc_url)
    head = connection.head().number
    last = {
        each.address: connection.logs(each.addresses, 0, head)[-1].block
        for each in find_deployments(connection, network.contract)
    }
    return all(
        _last_block_in(path) == last.get(path.stem.partition("-")[2], max(last.values()))
        for path in log_files(home)
    )


def _anonymous(entry):
    if Path(entry.name).name in _LEFT_OUT:
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def save(target):
    if target.exists():
        sys.exit(f"{target} exists, and a saved format never changes. Save a new one beside it.")
    with tempfile.TemporaryDirectory() as scratch:
        home, fetched = Path(scratch, "network"), Path(scratch, "fetched")
        _run_jobs(home, fetched)
        for path in (home / "chain" / "chain.sqlite", *log_files(home)):
            with closing(sqlite3.connect(path)) as database:
                database.execute("VACUUM")  # closing then folds the write-ahead log in
        with tarfile.open(target, "w:xz") as archive:
            for folder in (home, fetched):
                archive.add(folder, folder.name, filter=_anonymous)


if __name__ == "__main__":
    save(Path(sys.argv[1]))
