"""Save a small network, with a finished job and its receipt, for later releases to open.

    python -m tests.saved.make tests/saved/format-1.tar.xz

Add an archive whenever a stored format changes, and keep the old ones. Its keys hold play money.
"""

import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from tdml_client import LocalNetwork
from tests.end_to_end.jobs import blobs, small_job

SIZE = {"servers": 1, "trainers": 2}
_LEFT_OUT = {"api", "lock", "log"}


def saved_job():
    rows = {"train": blobs(64), "validation": blobs(16, seed=1)}
    return small_job(pipelines=1, stages=2, outer_momentum=0.5, **rows)


def _anonymous(entry):
    if Path(entry.name).name in _LEFT_OUT:
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def save(target):
    with tempfile.TemporaryDirectory() as scratch:
        home, fetched = Path(scratch, "network"), Path(scratch, "fetched")
        with LocalNetwork(**SIZE, home=home) as network:
            run = network.client().submit(saved_job())
            run.wait()
            run.fetch(fetched, evidence=True)
        with closing(sqlite3.connect(home / "chain" / "chain.sqlite")) as database:
            database.execute("VACUUM")  # closing then folds the write-ahead log in
        with tarfile.open(target, "w:xz") as archive:
            for folder in (home, fetched):
                archive.add(folder, folder.name, filter=_anonymous)


if __name__ == "__main__":
    save(Path(sys.argv[1]))
