import subprocess
import sys
from types import SimpleNamespace

import pytest

from tdml.chain import v1
from tdml.chain.connection import ChainError, Connection
from tdml.chain.contracts import DEPLOYMENTS, Contracts, deploy
from tdml.chain.deployment import Deployment
from tdml.chain.follower import Follower
from tdml.chain.ledger import Ledger
from tdml.chain.sender import Sender
from tdml.chain.watch import Watch
from tdml.protocol.state import JobStatus
from tdml.protocol.terms import Role
from tests.chain.counter import rich_wallet
from tests.chain.proxy import Proxy
from tests.contracts.world import make_terms


@pytest.fixture
def owner(dev):
    sender = Sender(dev, rich_wallet(dev))
    contracts = Contracts(dev, deploy(sender), sender)
    contracts.admit(sender.address)
    contracts.register(Role.VALIDATOR, b"", 10**6)
    return contracts


def as_version(proxy, version, address):
    proxy.fail("eth_call", {"result": f"0x{version:064x}"})
    return Contracts(Connection(proxy.url), address)


def test_an_unknown_version_is_named(owner, dev_url):
    with (
        Proxy(dev_url) as proxy,
        pytest.raises(ChainError, match=r"version 9, .* 1 and 2\. Upgrade"),
    ):
        as_version(proxy, 9, owner.address)


def test_a_version_is_one_entry_that_brings_its_calls_and_events(owner, dev_url, monkeypatch):
    class Calls(Contracts):
        def funds(self, address):
            return "the second version's"

    class Admitted(v1.events.Admitted, frozen=True):
        pass

    applied, events = [], SimpleNamespace(Admitted=Admitted)
    second = Deployment(
        v1.DEPLOYMENT.artifacts, (), Calls, events, {}, lambda _, event, at: applied.append(event)
    )
    sender = owner.sender
    owner = Contracts(sender.connection, deploy(sender, version=1), sender)
    owner.admit(sender.address)
    owner.register(Role.VALIDATOR, b"", 10**6)
    monkeypatch.setitem(DEPLOYMENTS, 3, second)
    with Proxy(dev_url) as proxy:
        contracts = as_version(proxy, 3, owner.address)
        assert isinstance(contracts, Contracts)
        assert contracts.funds(owner.sender.address) == "the second version's"
        with Watch(contracts.connection, contracts):
            assert applied == [Admitted(owner.sender.address)]
    assert Contracts(owner.connection, owner.address).funds(owner.sender.address).stake == 10**6


def test_the_manuals_two_programs_run(owner, dev_url, tmp_path):
    wallet, address = rich_wallet(owner.connection), owner.address
    terms, budget = make_terms(validator=owner.sender.address), 10**6

    connection = Connection(dev_url)
    sender = Sender(connection, wallet, journal=tmp_path / "outstanding.json")
    sender.recover()
    contracts = Contracts(connection, address, sender)
    with Watch(connection, contracts) as watch:
        job, receipt = contracts.post(terms, budget)
        watch.catch_up(receipt.block)
        assert watch.ledger.jobs[job].terms == terms

    contracts, ledger = Contracts(connection, address), Ledger()
    logs = connection.logs(contracts.addresses, contracts.first_block, connection.head().number)
    for log in logs:
        ledger.apply(log)
    assert (ledger.jobs[1].status, ledger.jobs[1].payouts) == (JobStatus.POSTED, {})
    assert list(Follower(connection, contracts.addresses).poll().logs) == logs


@pytest.mark.parametrize("package", ["tdml_client", "tdml_node"])
def test_help_does_not_import_web3(package):
    script = f"import sys; from {package}.cli import main; sys.argv[1:] = ['--help']; main()"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script], capture_output=True, text=True
    )
    assert "Usage" in done.stdout and "click" in done.stderr and "web3" not in done.stderr


def test_the_dev_chain_does_not_import_web3():
    script = "import sys, tdml_node.devchain; print({'web3', 'eth_account'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
