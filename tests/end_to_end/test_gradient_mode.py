import os
import signal

import pytest
import torch
from torch import nn

from tdml_client.verification import verify
from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.test_secrecy import RecordedNetwork

pytestmark = pytest.mark.slow


def gradient_job(model=None, **settings):
    return small_job(model, **{"mode": "gradient", "pipelines": 4, "servers": 3} | settings)


def wait_for_weights(node, job):
    """Return once the trainer has had an answer from a server, and so is in mid-round."""
    first_pushes = 3  # one to each server, at most
    blobs = f"blobs/*/jobs/{job}/work/*/[0-9a-f]*.*"
    eventually(lambda: len(list(node.home.glob(blobs))) > first_pushes, 200)


@pytest.mark.main_case
def test_a_job_trains_pays_alike_and_leaves_a_receipt_that_replays(network, client, tmp_path):
    model = nn.Sequential(nn.Linear(12, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3))
    run = client.submit(gradient_job(model, consistency=3))
    result = run.wait()
    assert result.rounds[-1].loss < 0.8
    assert set(result.rounds[-1].verdicts.values()) == {"accepted"}
    assert len({result.payouts[node.address] for node in network.of_role("trainer")}) == 1
    assert not torch.equal(result.state_dict["1.running_mean"], torch.zeros(16))
    assert_books_balance(result)
    checked = verify(run.fetch(tmp_path, evidence=True), network.rpc_url, replay=True)
    assert checked.ok, checked.problems
    assert checked.rerun == checked.segments > 0


@pytest.mark.exhaustive
def test_killing_the_leading_server_in_mid_round_gives_the_same_digest(client):
    settings = {"rounds": 1, "steps_per_round": 20}
    undisturbed = client.submit(gradient_job(**settings)).wait()
    with QuickNetwork(servers=3, trainers=4) as network:
        own = network.client()
        run = own.submit(gradient_job(round_timeout=45, **settings))
        wait_for_weights(network.of_role("trainer")[0], run.id)
        leader = next(
            n
            for n in network.nodes
            if n.role == "server" and n.address == run._job.pipelines[0].server
        )
        os.kill(leader.pid, signal.SIGKILL)
        result = run.wait()
        assert result.rounds[0].verdicts[leader.address] == "absent"
    assert (result.digest, result.rounds[0].attempt) == (undisturbed.digest, 1)
    assert not result.slashed


@pytest.mark.parametrize(
    "consistency", ["sync", pytest.param("async", marks=pytest.mark.exhaustive)]
)
def test_a_cheating_trainer_and_a_cheating_server_are_convicted_and_rolled_back(
    client, consistency
):
    settings = {"pipelines": 2, "servers": 2, "rounds": 1, "consistency": consistency}
    with QuickNetwork(servers=3, trainers=3, adversaries=["sign-flip", "bad-weights"]) as network:
        result = network.client().submit(gradient_job(**settings | {"audit_rate": 1})).wait()
        assert sorted(result.slashed) == sorted(network.hostile())
    assert (result.status, result.rounds[0].attempt) == ("completed", 2)
    assert_books_balance(result)
    if consistency == "sync":
        assert result.digest == client.submit(gradient_job(**settings)).wait().digest


@pytest.mark.timeout(600)
@pytest.mark.exhaustive
def test_a_coded_job_trains_through_a_killed_and_a_slow_trainer_on_half_the_upload():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    settings = {
        "pipelines": 6,
        "servers": 1,
        "rounds": 1,
        "steps_per_round": 10,
        "optimizer": optimizer,
    }
    with RecordedNetwork(servers=1, trainers=6) as network:
        client, (server,) = network.client(), network.of_role("server")

        def uploaded(**more):
            proxy = network.proxies[server.home]
            before = proxy.up.size_bytes
            client.submit(gradient_job(model, **settings | more)).wait()
            return proxy.up.size_bytes - before

        plain, coded = uploaded(), uploaded(coding="coset", backup_workers=0)
        assert coded / plain == pytest.approx(1 / 2, abs=0.05)

        killed, slow = network.of_role("trainer")[:2]
        harsh = {"coding": "coset", "backup_workers": 2, "rounds": 2, "round_timeout": 40}
        run = client.submit(gradient_job(model, **settings | harsh))
        wait_for_weights(killed, run.id)
        os.kill(killed.pid, signal.SIGKILL)
        os.kill(slow.pid, signal.SIGSTOP)
        eventually(lambda: server.address in run._job.attempts[0].commitments, 200)
        os.kill(slow.pid, signal.SIGCONT)
        result = run.wait()
    assert (result.status, result.slashed) == ("completed", {})
    assert result.rounds[-1].loss < result.rounds[0].loss < 1.0
    assert result.rounds[-1].verdicts[slow.address] == "accepted"
    assert killed.address not in result.payouts
