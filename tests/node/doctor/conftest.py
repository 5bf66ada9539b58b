import json
import os
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tdml.chain.connection import Connection
from tdml_node.cli import main
from tdml_node.workers.forkserver import ForkServer
from tests.chain.anvil import running_anvil
from tests.chain.proxy import Proxy
from tests.end_to_end.networks import shared_fork_server
from tests.node.doctor.market import Findings, Market


@pytest.fixture(scope="session")
def deployed():
    with running_anvil("--accounts", "1") as url, Market(url) as market:
        yield market


@pytest.fixture
def market(deployed, tmp_path):
    """A validator and a server that listen, and no job. Each test starts from that."""
    connection = Connection(deployed.url)
    snapshot, deployed.folder = connection.request("evm_snapshot"), tmp_path
    connection.request("evm_setTime", [int(time.time())])  # a revert has put it back
    yield deployed
    connection.request("evm_revert", [snapshot])
    deployed.senders.clear()


@pytest.fixture
def proxy(market):
    with Proxy(market.url) as proxy:
        yield proxy


@pytest.fixture
def real(proxy):
    """The same chain, passing itself off as one where money is real."""
    proxy.faults["eth_chainId"] = lambda *_: {"result": hex(4242)}
    return proxy


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `tdml-node doctor` in this process, with the tests' fork server."""
    forks = SimpleNamespace(start=shared_fork_server().start, close=lambda: None)
    monkeypatch.setattr(ForkServer, "spawn", lambda *_, **__: forks)
    monkeypatch.chdir(tmp_path)
    for name in [each for each in os.environ if each.startswith("TDML_") and "CACHE" not in each]:
        monkeypatch.delenv(name)

    def run(*arguments, **variables):
        variables = {"XDG_DATA_HOME": str(tmp_path / "data")} | variables
        words = ["doctor", *map(str, arguments)]
        return CliRunner().invoke(main, words, env=variables, catch_exceptions=False)

    return run


@pytest.fixture
def doctor(market, command):
    def run(*arguments, url=market.url, home=market.folder / "own", **variables):
        variables = {"TDML_RPC_URL": url, "TDML_CONTRACT": market.contract} | variables
        result = command("--json", "--home", home, *arguments, **variables)
        return Findings(json.loads(result.stdout), result.exit_code)

    return run
