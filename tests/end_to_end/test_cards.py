"""Jobs whose trainers and validator compute on a card."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.protocol.reasons import Reason
from tdml_client import JobError
from tdml_client.verification import verify
from tests import cards
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.outsiders import outsider
from tests.end_to_end.trials import first_attempt, honest, reason_for, submit_with
from tests.training.harness import job_for

pytestmark = cards.needs_card


@pytest.fixture(scope="module")
def network():
    with QuickNetwork(servers=2, trainers=2, device="cuda") as running:
        yield running


@pytest.fixture(scope="module")
def client(network):
    return network.client()


def assert_replays(network, run, folder):
    drawn = torch.cuda.get_rng_state()
    found = verify(run.fetch(folder, evidence=True), network.rpc_url, replay=True, device="cuda")
    assert torch.equal(torch.cuda.get_rng_state(), drawn)
    assert found.problems == ()
    assert found.rerun == found.segments > 0


@pytest.mark.parametrize(("name", "stages"), [("cnn", 1), ("mixed_precision", 2)])
def test_a_cheat_is_convicted_and_nobody_else_loses(name, stages, tmp_path):
    case, seats = cards.MODELS[name](), 2 * stages
    optimizer = torch.optim.AdamW(case.model.parameters(), lr=1e-3)
    settings = {"pipelines": 2, "stages": stages, "rounds": 3, "steps_per_round": 4}
    job = job_for(case, 256, optimizer=optimizer, batch_size=32, audit_rate=1, **settings)
    with QuickNetwork(2, seats + 1, adversaries=["sign-flip"], device="cuda") as network:
        run = network.client().submit(job)
        result, (cheat,) = run.wait(), network.hostile()
        assert (result.status, list(result.slashed)) == ("completed", [cheat])
        assert reason_for(first_attempt(run), cheat) is Reason.REPLAY_MISMATCH
        assert set(result.rounds[-1].verdicts.values()) == {"accepted"}
        assert set(honest(network, "trainer")) <= result.payouts.keys() - {cheat}
        assert_books_balance(result)
        assert_replays(network, run, tmp_path)
        without_a_card = verify(tmp_path, network.rpc_url, replay=True)
        assert (without_a_card.problems, without_a_card.rerun) == ((), 0)


def test_gradient_mode_replays_trainers_on_the_card_and_servers_on_the_cpu(
    network, client, tmp_path
):
    layers = nn.Linear(12, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 3)
    settings = {"mode": "gradient", "servers": 2, "audit_rate": 1, "hire_timeout": 30}
    run = client.submit(small_job(nn.Sequential(*layers), **settings))
    result = run.wait()
    assert list(result.rounds[-1].verdicts.values()) == ["accepted"] * 4
    assert result.rounds[-1].loss < 0.8
    assert_replays(network, run, tmp_path)


@pytest.mark.parametrize("settings", [{"pipelines": 2}, {"pipelines": 1, "stages": 2}])
def test_map_jobs_give_the_local_results(client, settings):
    model, (rows, labels) = small_model(), blobs(101)
    settings = settings | {"batch_size": 8, "audit_rate": 1}
    torch.testing.assert_close(client.predict(model, rows, **settings), model(rows).detach())
    found = client.evaluate(model, (rows, labels), loss=F.cross_entropy, **settings)
    assert found.loss == pytest.approx(F.cross_entropy(model(rows), labels).item())


def test_a_job_that_trips_an_assert_on_the_card_leaves_every_node_able(network, client):
    def job(target):
        rows, labels = blobs(2048)
        targets = F.one_hot(labels).float()
        targets[1500, 0] = target
        data = {"train": (rows, targets), "validation": (rows[:64], targets[:64])}
        model = nn.Sequential(small_model(), nn.Sigmoid())
        return small_job(model, loss=F.binary_cross_entropy, batch_size=256, **data)

    broken = client.submit(job(2.0))
    with pytest.raises(JobError, match="device-side assert"):
        broken.wait()
    result = client.submit(job(1.0)).wait()
    assert (result.status, result.slashed) == ("completed", {})
    assert [list(each.verdicts.values()) for each in result.rounds] == [["accepted"] * 4] * 2


def test_a_validator_on_a_card_proves_the_work_of_a_trainer_without_one(network, client, tmp_path):
    with outsider(network, "on-cpu") as address:
        trainers = [address(), honest(network, "trainer")[0]]
        run = submit_with(client, network, trainers, audit_rate=1, hire_timeout=30)
        result = run.wait()
    assert [result.rounds[0].verdicts[each] for each in trainers] == ["accepted"] * 2
    assert_replays(network, run, tmp_path)
