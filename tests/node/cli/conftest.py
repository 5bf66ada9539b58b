import logging
import os
import signal

import pytest
from click.testing import CliRunner

from tdml_node.cli import main
from tests.chain.proxy import Proxy
from tests.node.commands import URL, Command


@pytest.fixture(scope="session")
def chain_url(tmp_path_factory):
    """A dev chain with the contracts on it."""
    folder = tmp_path_factory.mktemp("operator")
    with Command(folder / "chain", "chain", "--chain-port", 0) as chain:
        url = chain.says(URL)
        assert Command(folder, "deploy", "--json", "--rpc-url", url).answer()["new"]
        yield url
        assert chain.terminate() == 0


@pytest.fixture
def real_url(chain_url):
    """The same chain, passing itself off as one where money is real."""
    with Proxy(chain_url) as proxy:
        proxy.faults["eth_chainId"] = lambda *_: {"result": hex(4242)}
        proxy.faults["web3_clientVersion"] = lambda *_: {"result": "other/1"}
        yield proxy.url


@pytest.fixture
def tdml_node(chain_url, tmp_path, monkeypatch):
    """Runs the command in this process, and puts back what it changes there."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TDML_")}
    base = inherited | {"XDG_DATA_HOME": str(tmp_path), "TDML_RPC_URL": chain_url}
    monkeypatch.chdir(tmp_path)
    for name in ("", "tdml", "tdml_node"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])
    levels = {name: logging.getLogger(name).level for name in ("", "tdml", "tdml_node")}
    handler = signal.getsignal(signal.SIGTERM)

    def run(*arguments, **variables):
        monkeypatch.setattr(os, "environ", base | variables)
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    yield run
    signal.signal(signal.SIGTERM, handler)
    logging.captureWarnings(False)
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


@pytest.fixture
def contract(chain_url):
    from tdml.chain.connection import Connection
    from tdml.chain.discovery import default_contract

    return default_contract(Connection(chain_url))
