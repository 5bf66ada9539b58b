"""Chains that the tests of one run share. Each test brings its own keys and contracts."""

import time

import pytest

from tdml.chain.connection import Connection
from tests.chain.anvil import running_anvil
from tests.chain.devchain import DevChain


@pytest.fixture(scope="session")
def dev_url(tmp_path_factory):
    with DevChain(tmp_path_factory.mktemp("chain")) as chain:
        yield chain.url


@pytest.fixture
def anvil_url():
    with running_anvil("--accounts", "1") as url:
        yield url


@pytest.fixture
def dev(dev_url):
    return Connection(dev_url)


@pytest.fixture
def anvil(anvil_url):
    return Connection(anvil_url)


@pytest.fixture(params=["dev", "anvil"])
def chain(request):
    return request.getfixturevalue(request.param)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


@pytest.fixture
def short_memory(monkeypatch):
    """A history of some dozen blocks then has snapshots, and reorgs that go beyond them."""
    monkeypatch.setattr("tdml.chain.disk.history.UNDO_BLOCKS", 8)
    monkeypatch.setattr("tdml.chain.disk.history.SNAPSHOT_LOGS", 4)
