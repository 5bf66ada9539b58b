"""Nodes and clients of the last release, on one network with today's."""

import json

import pytest
import torch

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.dev import dev_wallet
from tdml.chain.sender import Sender
from tdml.chain.upgrades import read_ledger, upgrade
from tdml.protocol.metadata import notice_of
from tdml_client import Client, verify
from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.previous_release import PreviousRelease
from tests.end_to_end.trials import PATIENCE_SECONDS, honest, on_chain, said

pytestmark = pytest.mark.slow

OLD_CLIENT = """
import json, sys, torch
from tdml.chain.connection import Connection
from tdml.chain.discovery import default_contract
from tdml_client import Client, verify
from tests.end_to_end.jobs import blobs, small_job, small_model
rpc_url, folder = sys.argv[1:]
contract, found = default_contract(Connection(rpc_url)), {}
with Client(rpc_url, contract) as client:
    for mode in ("local-steps", "gradient"):
        run = client.submit(small_job(mode=mode))
        result = run.wait(250)
        checked = verify(run.fetch(f"{folder}/{mode}", evidence=True), rpc_url, replay=True)
        found[mode] = [result.status, result.slashed, checked.problems, checked.rerun > 0]
        found[f"{mode} model"] = result.state_dict["0.weight"].tolist()
    model, rows = small_model(), blobs(40)[0]
    found["predict"] = torch.allclose(client.predict(model, rows), model(rows), atol=1e-6)
for name in ("later contracts", "later job"):
    found[name] = verify(f"{folder}/{name}", rpc_url).problems
print(json.dumps(found))
"""
OLD_NETWORK = """
import json, sys
from tdml_client import LocalNetwork
with LocalNetwork(servers=2, trainers=2) as network:
    print(json.dumps([network.rpc_url, network.contract]), flush=True)
    sys.stdin.read()
"""


class FirstContracts(QuickNetwork):
    _versions = (1,)


def upgrade_as_owner(rpc_url, contract):
    chain = Connection(rpc_url)
    return upgrade(Contracts(chain, contract, Sender(chain, dev_wallet(0))))


def warned(recwarn, *words):
    return said([str(each.message) for each in recwarn], *words)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return PreviousRelease(tmp_path_factory.mktemp("release"))


def test_an_old_trainer_is_never_hired_for_a_later_job_and_is_paid_for_one_that_needs_it(
    release, recwarn, caplog
):
    network = FirstContracts(servers=3, trainers=2)
    with network, release.daemon("trainer", network) as old:
        client, chain = network.client(), Connection(network.rpc_url)
        sent = chain.request("eth_getTransactionCount", [old, "latest"])

        run = client.submit(small_job(pipelines=2, audit_rate=1))
        result, job = run.wait(PATIENCE_SECONDS), on_chain(run)
        assert (result.status, notice_of(job).execution_version) == ("completed", 2)
        assert set(honest(network, "trainer")) < set(result.payouts)
        assert old not in result.payouts and not result.slashed
        assert chain.request("eth_getTransactionCount", [old, "latest"]) == sent  # it never applied
        assert said((network.home / "old-trainer" / "log").read_text().splitlines(), "no seat")
        assert not warned(recwarn, "execution version")
        assert warned(recwarn, "only version 1 of the contracts", "never rolled back")

        # Today's daemons join version 2 as they run. The old one passes over the announcement.
        new = upgrade_as_owner(network.rpc_url, network.contract)
        eventually(lambda: len(read_ledger(new).nodes) == 6, PATIENCE_SECONDS)
        recwarn.clear()
        later = client.submit(small_job(pipelines=2, audit_rate=1))
        assert not warned(recwarn, "of the contracts")

        for number, mode in enumerate(("local-steps", "gradient"), 2):
            run = client.submit(small_job(pipelines=3, audit_rate=1, mode=mode))
            assert (run.id, on_chain(run).contracts_version) == (number, 1)
            result = run.wait(PATIENCE_SECONDS)
            assert (result.status, notice_of(on_chain(run)).execution_version) == ("completed", 1)
            assert {each.verdicts[old] for each in result.rounds} <= {"accepted", "outranked"}
            assert old in result.payouts and not result.slashed
        assert warned(recwarn, "execution version 1", f"trainer {old}")
        assert warned(recwarn, "Version 2 of the contracts lacks the nodes", "never rolled back")

        # The same nodes ran two jobs numbered 2 at once.
        result, job = later.wait(PATIENCE_SECONDS), on_chain(later)
        assert (job.id, job.contracts_version, len(job.history)) == (2, 2, 2)
        assert (result.status, result.slashed) == ("completed", {})
        with Client(network.rpc_url, new.address) as other:
            assert other.attach(2).wait(PATIENCE_SECONDS).digest == result.digest
            assert on_chain(other.attach(3)).contracts_version == 1
        assert on_chain(client.attach(2)).contracts_version == 1
        assert said(caplog.messages, "Two jobs have the number 2", f"the contract {new.address}")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("role", "servers", "trainers"), [("server", 0, 2), ("trainer", 1, 1)])
def test_an_old_node_shares_a_pipeline_or_its_gradients_with_new_ones(
    release, role, servers, trainers
):
    network = FirstContracts(servers=servers, trainers=trainers)
    with network, release.daemon(role, network) as old:
        for settings in (
            {"pipelines": 1, "stages": 2, "micro_batches": 2, "clip_norm": 1.0},
            {"pipelines": 2, "servers": 1, "mode": "gradient"},
        ):
            result = network.client().submit(small_job(audit_rate=1, **settings)).wait(120)
            assert (result.status, result.slashed) == ("completed", {})
            for each in result.rounds:
                assert old in each.verdicts
                assert (each.attempt, set(each.verdicts.values())) == (1, {"accepted"})


@pytest.fixture
def network(tmp_path):
    """A new one that is kept in a folder, as `tdml-node up` starts it."""
    with QuickNetwork(home=tmp_path / "network") as running:
        yield running


def test_an_old_client_trains_on_new_nodes_and_gets_what_a_new_one_gets(release, network, tmp_path):
    results = {}
    for mode, settings in (("gradient", {}), ("local-steps", {"optimizer_state": "reset"})):
        run = network.client().submit(small_job(mode=mode, **settings))
        results[mode] = run.wait(PATIENCE_SECONDS)
    assert on_chain(run).contracts_version == 2
    run.fetch(tmp_path / "later contracts")
    with Client(network.rpc_url, network._first_contract) as client:
        client._deployments.for_job = lambda *_: client._session
        (run := client.submit(small_job(pipelines=1, rounds=1))).wait(PATIENCE_SECONDS)
        run.fetch(tmp_path / "later job")

    found = release.answer(OLD_CLIENT, network.rpc_url, tmp_path)
    assert found["predict"]
    assert said(found["later contracts"], "are version 2", "Use a matching release")
    assert said(found["later job"], "notice cannot be read")
    for mode, result in results.items():
        assert found[mode] == ["completed", {}, [], True]
        assert found[f"{mode} model"] == result.state_dict["0.weight"].tolist()
        checked = verify(tmp_path / mode, network.rpc_url, network.contract, replay=True)
        assert (checked.problems, checked.rerun) == ((), checked.segments)


def test_a_new_client_trains_and_predicts_on_a_network_of_old_nodes(release, tmp_path, recwarn):
    with release.running(OLD_NETWORK) as network:
        rpc_url, contract = json.loads(network.stdout.readline())
        with Client(rpc_url, contract) as client:
            run = client.submit(small_job())
            assert run.wait(PATIENCE_SECONDS).status == "completed"
            checked = verify(run.fetch(tmp_path, evidence=True), rpc_url, replay=True)
            assert (checked.problems, checked.rerun) == ((), checked.segments)
            upgrade_as_owner(rpc_url, contract)  # which no node follows
            model, rows = small_model(), blobs(40)[0]
            torch.testing.assert_close(client.predict(model, rows), model(rows).detach())
        network.stdin.close()
        network.wait(PATIENCE_SECONDS)
    assert warned(recwarn, "execution version 1", "need a newer TDML")
    assert warned(recwarn, "Version 2 of the contracts lacks the nodes")
