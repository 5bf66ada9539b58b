"""Prices and hiring among nodes with their default settings, which a local network's lack."""

import dataclasses
import json
import os
import re
import signal

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.sender import Sender
from tdml.protocol.metadata import Workload
from tdml_client import JobError, JobWarning, submission
from tdml_client.cli import main as tdml
from tdml_node.cli import main as tdml_node
from tdml_node.runtime.folder import NodeFolder
from tdml_node.settings import DEV_PASSWORD
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.trials import PATIENCE_SECONDS, on_chain, said, skip_ahead

pytestmark = pytest.mark.slow

ETHER = 10**18


class StockNetwork(QuickNetwork):
    """Its last trainer is very dear."""

    def _settings(self, role, number):
        price = 10**7 * ETHER if (role, number) == ("trainer", 2) else None
        stock = {"any_budget": False, "any_panel": False, "price": price}
        return dataclasses.replace(super()._settings(role, number), **stock)

    def log(self, address):
        (node,) = (each for each in self.nodes if each.address == address)
        return (node.home / "log").read_text().splitlines()


@pytest.fixture(scope="module")
def network():
    with StockNetwork(servers=2, trainers=3, validators=4) as running:
        yield running


@pytest.fixture(scope="module")
def client(network):
    return network.client()


@pytest.fixture
def submit_altered(client, monkeypatch):
    """As a client would that writes its own terms or notice."""

    def submit(job, terms=lambda terms: terms, notice=lambda notice: notice):
        def post(session, posting, post=submission._post):
            changes = {"terms": terms(posting.terms), "notice": notice(posting.notice)}
            return post(session, dataclasses.replace(posting, **changes))

        with monkeypatch.context() as patch:
            patch.setattr(submission, "_post", post)
            return client.submit(job)

    return submit


def job(**settings):
    return small_job(**{"pipelines": 1, "rounds": 1, "appeal_window": 10} | settings)


def settled(network, run):
    on_chain(run, lambda job: not job.running)
    skip_ahead(network, 11)
    return run.wait(PATIENCE_SECONDS)


def test_a_job_costs_its_quote_and_only_those_that_are_hired_pay_gas(network, client):
    connection, nodes = Connection(network.rpc_url), [n.address for n in network.nodes if n.address]
    before = {address: connection.balance(address) for address in nodes}
    quote, longer = (client.quote(job(rounds=2, steps_per_round=n)) for n in (1, 500))
    assert quote.cost < longer.cost and quote.seconds < longer.seconds and not quote.warnings
    assert 256 * 12 * 4 < quote.upload_bytes < quote.disk_bytes < 10**5

    run = client.submit(job(rounds=2, steps_per_round=1))
    result, state = settled(network, run), on_chain(run)
    assert state.terms.panel_pool and not state.terms.panel
    assert result.cost == quote.cost and result.refund == ETHER - quote.cost
    gas = {address: before[address] - connection.balance(address) for address in nodes}
    assert all(gas[address] < paid < 3 * gas[address] for address, paid in result.payouts.items())
    dear = network.of_role("trainer")[2].address
    assert gas[dear] == 0 and said(network.log(dear), f"Job {run.id}", "--price")
    # Those next in line apply only if the first let a turn pass, as under a heavy load.
    slow = state.history[0].opened.timestamp - state.accepted.timestamp >= 5
    assert slow or {address for address in nodes if gas[address]} == set(result.payouts)


def test_what_no_node_would_take_is_refused_before_payment(network, client):
    held = Connection(network.rpc_url).balance(client.address)
    with pytest.raises(JobError, match=r"budget is 1 wei, and the nodes ask 0\.00\d+ ether"):
        client.submit(job(budget=1))
    with pytest.raises(JobError, match=r"has no panel.*Leave panel out"):
        client.submit(job(panel=[]))
    with pytest.raises(JobError, match=r"names its own panel.*a standby that leave three"):
        client.submit(job(standby=True))
    assert Connection(network.rpc_url).balance(client.address) == held
    quote = client.quote(job(budget=1))
    assert quote.cost == client.quote(job()).cost and said(quote.warnings, "the nodes ask")


def test_default_nodes_do_not_work_for_nothing(network, submit_altered):
    run = submit_altered(job(), lambda terms: replace(terms, pipeline_wage=0, validator_fee=0))
    with pytest.raises(JobError, match=r"declined.*pays 0 ether a round, and it asks"):
        run.wait(PATIENCE_SECONDS)

    run = submit_altered(job(hire_timeout=600), lambda terms: replace(terms, pipeline_wage=0))
    state = on_chain(run, lambda job: job.announcements)
    run.cancel()
    assert "cannot be hired" in state.announcements[0].text
    assert "wage of 0 ether" in state.announcements[0].text
    assert not state.applicants and not state.seats
    for server in network.of_role("server"):
        assert on_chain(run, lambda _, a=server.address: said(network.log(a), "wage of 0 ether"))


def test_a_job_that_understates_its_work_is_declined(submit_altered):
    def modest(notice):
        return replace(notice, work=replace(notice.work, trainers=Workload(flops=1)))

    with pytest.raises(JobError, match=r"declined.*work is not as its notice states"):
        submit_altered(job(), notice=modest).wait(PATIENCE_SECONDS)


def test_a_seat_prices_a_job_that_states_no_work_and_resigns(network, submit_altered):
    dear = network.of_role("trainer")[2].address
    allow = (dear, *(node.address for node in network.of_role("server")))
    run = submit_altered(
        job(hire_timeout=600),
        lambda terms: replace(terms, allow=allow),
        lambda notice: replace(notice, work=None),
    )
    state = on_chain(run, lambda job: dear in job.resigned)
    run.cancel()
    assert not state.attempts and not state.seat(dear)
    assert said(network.log(dear), f"Job {run.id}: resigning", "--price")


def test_an_operator_resigns_keeps_its_wages_and_has_its_bond_back(network, client):
    run = client.submit(job(rounds=5000, steps_per_round=1, budget="100 ether", round_timeout=600))
    (first,) = on_chain(run, lambda job: job.rounds_done).pipelines[0].trainers
    (node,) = (each for each in network.nodes if each.address == first)
    command = ["resign", str(run.id), "--home", str(node.home), "--rpc-url", network.rpc_url]
    command += ["--contract", network.contract]
    assert CliRunner().invoke(tdml_node, command).exit_code == 0
    left = on_chain(run, lambda job: first in job.left)
    on_chain(run, lambda job: job.rounds_done > left.rounds_done)
    assert "has no seat" in CliRunner().invoke(tdml_node, command).output
    skip_ahead(network, 11)
    assert on_chain(run, lambda job: first in job.released).running
    run.cancel()
    result = settled(network, run)
    assert result.payouts[first] == left.earned[first] > 0 and not result.slashed


def test_a_round_that_is_too_long_says_so_and_dismisses_nobody(network, client):
    with pytest.warns(JobWarning, match="round_timeout is 2 s, and a round will take about"):
        run = client.submit(job(steps_per_round=30_000, round_timeout=2))
    with pytest.raises(JobError, match=r"within the round_timeout of 2 s.*Raise round_timeout"):
        settled(network, run)
    assert len(on_chain(run).history) == 2 and not on_chain(run).dismissals


def test_the_quote_command(network, client, tmp_path):
    file = tmp_path / "job.py"
    file.write_text("from tests.end_to_end.jobs import small_job\njob = small_job()\n")
    where = ["--rpc-url", network.rpc_url, "--contract", network.contract]
    result = CliRunner().invoke(tdml, ["quote", str(file), "--json", *where])
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert (
        int(found["cost"])
        == client.quote(small_job()).cost
        == sum(map(int, found["costs"].values()))
    )
    assert "upload" in result.stderr
    places = [len(each) for each in re.findall(r"\.(\d+) ether", result.stderr)]
    assert len(places) == 2 + len(found["costs"]) and len(set(places)) == 1


def test_a_validator_that_is_taken_off_the_list_volunteers_again(network, client):
    node, connection = network.of_role("validator")[3], Connection(network.rpc_url)
    sender = Sender(connection, NodeFolder(node.home).wallet(DEV_PASSWORD))
    watch = client._session.watch
    watch.catch_up(Contracts(connection, network.contract, sender).leave_panels().block)
    assert watch.wait(lambda: watch.ledger.nodes[node.address].pools, PATIENCE_SECONDS)


def test_a_validator_that_is_down_is_not_picked(network, client):
    *lost, alive = network.of_role("validator")
    for node in lost:
        os.kill(node.pid, signal.SIGKILL)
    run = client.submit(job())
    assert on_chain(run, lambda job: job.accepted).validator == alive.address
    run.cancel()
