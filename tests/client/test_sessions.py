"""A client that reads few logs must choose and price as one that read them all."""

from types import SimpleNamespace

import pytest

from tdml.chain.connection import Connection
from tdml.chain.errors import MissingLogsError
from tdml.chain.upgrades import read_ledger
from tdml.core import digest_of
from tdml.protocol.terms import BPS, Role
from tdml.scheduling.timing import RECALLED_SECONDS
from tdml_client.cli.status import read_job
from tdml_client.deployments import Deployments
from tdml_client.judges import _use_of_validators
from tdml_client.session import Session
from tests.chain.anvil import running_anvil
from tests.chain.counter import new_wallet
from tests.chain.missing_logs import LossyNode, Network


@pytest.fixture(scope="module")
def anvil_url():
    with running_anvil("--accounts", "1") as url:
        yield url


@pytest.fixture
def node(anvil_url, monkeypatch):
    monkeypatch.setattr("tdml.chain.reading.holes.FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("tdml.chain.reading.holes.TRIES", 3)
    with LossyNode(anvil_url) as node:
        yield node


def open_a_round(network, server, trainer):
    number = network.post()
    for seat in (server, trainer):
        seat.apply(number)
    network.contracts.hire_servers(number, [(0, server.sender.address)])
    server.staff(number, 0, [trainer.sender.address], [BPS])
    network.contracts.open_round(number, digest_of(b"secret"), [0])
    return number


def test_a_quote_reads_only_the_jobs_that_can_show_a_pace(anvil_url, node):
    network = Network(Connection(anvil_url), 2)
    seats = network.join(Role.SERVER), network.join()
    network.contracts.abandon(open_a_round(network, *seats), "")
    network.connection.request("evm_increaseTime", [RECALLED_SECONDS + 60])
    network.post()
    recent, truth = open_a_round(network, *seats), read_ledger(network.contracts)

    session = Session(node.url, network.contracts.address, new_wallet(), None)
    try:
        use = _use_of_validators(session)
        assert not node.queries
        assert use == _use_of_validators(SimpleNamespace(watch=SimpleNamespace(ledger=truth)))
        assert [counts[network.owner] for counts in use] == [2, 3]
        assert session.recent_jobs() == [truth.jobs[recent]]
        assert {int(log["topics"][1], 16) for log in node.given} == {recent}
    finally:
        session.close()


def test_version_2_is_usable_where_the_logs_of_version_1_are_pruned(anvil_url, node):
    old = Network(Connection(anvil_url), 1)
    pruned = old.post()
    new = Network(old.connection, 2, old.contracts.address)
    node.prune(new.height)
    number, address = new.post(), new.contracts.address

    deployments = Deployments(Session(node.url, address, new_wallet(), None))
    try:
        session, job = deployments.holding(number)
        assert job == read_job(node.url, address, number) == read_ledger(new.contracts).jobs[number]
        assert list(session.watch.ledger.nodes) == [new.owner]
        with pytest.raises(MissingLogsError, match="pruned"):
            deployments.holding(pruned)
    finally:
        deployments.close()
