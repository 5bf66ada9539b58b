import contextlib
import sqlite3

import pytest

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts, deploy
from tdml.chain.dev import fund
from tdml.chain.sender import Sender
from tdml.core import StorageError
from tdml.protocol.terms import Role
from tdml_node.api.indexer import Indexer
from tdml_node.api.store import EventStore
from tests.chain.anvil import running_anvil
from tests.chain.fixtures import eventually
from tests.contracts.world import WALLETS
from tests.end_to_end.previous_release import PreviousRelease


@contextlib.contextmanager
def indexing(contracts, folder, confirmations=0):
    with contextlib.closing(EventStore(folder)) as store:
        connection = Connection(contracts.connection.origin)
        indexer = Indexer(connection, contracts.address, store, confirmations)
        indexer.start()
        try:
            eventually(lambda: indexer.caught_up)
            yield indexer
        finally:
            indexer.stop()


def deployed(url):
    connection, wallet = Connection(url), WALLETS["t0"]
    fund(connection, wallet.address, 10**20)
    sender = Sender(connection, wallet)
    return Contracts(connection, deploy(sender), sender)


def overwrite(path):
    path.write_bytes(b"not a database" * 100)


def tear(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\xff" * 16384)


def from_another_release(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize("spoil", [overwrite, tear, from_another_release, lambda p: p.unlink()])
def test_an_unusable_index_is_rebuilt_to_the_same_read_model(history, tmp_path, spoil):
    with indexing(history.reader, tmp_path) as indexer:
        read_model = indexer.read_model
    spoil(tmp_path / "index.sqlite3")
    with indexing(history.reader, tmp_path) as indexer:
        assert indexer.read_model == read_model and len(read_model.jobs) == 3


def test_another_deployment_replaces_the_index_and_waits_for_its_confirmations(history, tmp_path):
    with indexing(history.reader, tmp_path):
        pass
    with running_anvil("--accounts", "1") as url:
        contracts = deployed(url)
        contracts.register(Role.TRAINER, b"", 5)
        with indexing(contracts, tmp_path, confirmations=1) as indexer:
            assert (indexer.read_model.jobs, indexer.read_model.nodes) == ({}, {})
            contracts.stake(2)
            (node,) = eventually(lambda: indexer.read_model.nodes).values()
            assert node.stake == 5


def test_a_failed_write_is_reported_and_no_event_is_lost_or_doubled(history, tmp_path, monkeypatch):
    monkeypatch.setattr("tdml_node.api.indexer._RECOVER_SECONDS", 0.01)

    def full(*_):
        raise StorageError("The disk is full.")

    with indexing(history.reader, tmp_path) as indexer:
        before = indexer.read_model.events["Admitted"]
        indexer.store.append = full
        history.owner.admit(WALLETS["owner"].address)
        assert "disk is full" in eventually(lambda: indexer.problem)
        assert indexer.read_model.events["Admitted"] == before
        del indexer.store.append
        eventually(lambda: indexer.caught_up)
        assert indexer.read_model.events["Admitted"] == before + 1


OLD_INDEXER = """
import pathlib, sys, time
from tdml.chain.connection import Connection
from tdml_node.api.indexer import Indexer
from tdml_node.api.store import Store
url, contract, folder = sys.argv[1:]
indexer = Indexer(Connection(url), contract, Store(pathlib.Path(folder)))
indexer.start()
while not indexer.caught_up:
    time.sleep(0.01)
print(indexer.snapshot.block)
"""


@pytest.mark.exhaustive
def test_the_index_of_the_last_release_keeps_its_logs(history, tmp_path, monkeypatch):
    for name in ("release", "old", "new"):
        (tmp_path / name).mkdir()
    where = history.rpc_url, history.reader.address, tmp_path / "old"
    PreviousRelease(tmp_path / "release").answer(OLD_INDEXER, *where)
    with indexing(history.reader, tmp_path / "new") as indexer:
        read_model = indexer.read_model
    monkeypatch.setattr(Indexer, "record", None)  # Nothing is read again.
    with indexing(history.reader, tmp_path / "old") as indexer:
        assert indexer.read_model == read_model and len(read_model.jobs) == 3
