"""A long job on real nodes: it says how far it is, stops by itself, and can be taken further."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tdml.core.tensors import unpack
from tdml.services.job_vaults import MODELS
from tdml_client import Client, JobError, JobWarning, verify
from tests.end_to_end.jobs import blobs, small_job, small_model, wide_model
from tests.end_to_end.trials import PATIENCE_SECONDS, first_attempt, on_chain, skip_ahead
from tests.rpc.calls import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::tdml_client.JobWarning")]


def adam_job(**settings):
    model = nn.Sequential(nn.Dropout(0.2), small_model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return small_job(model, **{"optimizer": optimizer, "pipelines": 1} | settings)


def by_epoch(epochs, **settings):
    loader = DataLoader(TensorDataset(*blobs(40)), 16)
    lengths = {"epochs": epochs, "rounds": epochs, "steps_per_round": None}
    return adam_job(train=loader, **lengths | settings)


def overfitting(**settings):
    """Its validation labels are wrong, so the better it learns, the worse it scores."""
    rows, labels = blobs(64, seed=1)
    return adam_job(validation=(rows, (labels + 1) % 3), **settings)


JOBS = {
    "a loader": by_epoch,
    "stages": lambda rounds: by_epoch(rounds, stages=2),
    "shuffled rows": lambda rounds: adam_job(rounds=rounds),
    "pipelines": lambda rounds: adam_job(rounds=rounds, pipelines=2, outer_momentum=0.5),
    "gradient mode": lambda rounds: adam_job(rounds=rounds, pipelines=2, mode="gradient"),
}


IN_CI = ("pipelines",)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in IN_CI else pytest.mark.exhaustive) for name in JOBS],
)
def test_an_extended_job_equals_an_unbroken_one(client, name):
    first, unbroken = (client.submit(JOBS[name](rounds)) for rounds in (1, 3))
    halfway = first.wait()
    extended = client.extend(first.id, rounds=2).wait()
    assert len(extended.rounds) == 2
    assert extended.rounds[-1].loss != halfway.rounds[-1].loss
    torch.testing.assert_close(extended.state_dict, unbroken.wait().state_dict, rtol=0, atol=0)


def test_patience_ends_a_job_whose_client_has_gone_and_it_can_still_be_extended(
    network, client, tmp_path
):
    with Client(network.rpc_url, network.contract) as brief:
        number = brief.submit(overfitting(rounds=50, patience=2)).id
    result = client.attach(number).wait()
    losses = [each.loss for each in result.rounds]
    assert result.status == "completed"
    assert len(losses) == losses.index(min(losses)) + 3 < 50
    assert result.refund > result.budget // 2

    unbroken = client.submit(overfitting(rounds=len(losses) + 1))
    extended = client.extend(number, rounds=1)
    assert extended.wait().digest == unbroken.wait().digest
    extended.fetch(tmp_path, evidence=True)
    assert verify(tmp_path, network.rpc_url, replay=True).ok


@pytest.mark.exhaustive
def test_a_sparse_job_hands_its_residuals_on_though_its_optimizer_is_reset(
    client, network, tmp_path
):
    settings = {"compression": "sparse", "optimizer_state": "reset", "pipelines": 1, "stages": 2}
    with pytest.warns(JobWarning, match="still unsent at the end"):
        (first := client.submit(small_job(wide_model(), **settings))).wait()
    (extended := client.extend(first.id, rounds=2)).wait()
    remote, start = extended._downloads._remote, first_attempt(extended).start_model
    extended.fetch(tmp_path, evidence=True)
    snapshot = remote.fetch_model(start)
    states = (remote.vaults[MODELS].get(digest) for digest in snapshot.state_for(0).values())
    keys = {key for state in states for key in unpack(state)}
    assert "residual.levels/2.weight" in keys and all(key.startswith("residual") for key in keys)
    assert verify(tmp_path, network.rpc_url, replay=True).ok


@pytest.mark.exhaustive
def test_an_extension_holds_the_last_rate_and_says_if_that_is_spent(client):
    (run := client.submit(adam_job(lr_schedule="cosine", steps_per_round=20))).wait()
    with pytest.warns(JobWarning, match="holds that rate"):
        extended = client.extend(run.id, rounds=1)
    before, after = (each._downloads.spec.recipe for each in (run, extended))
    due = before.learning_rate(before.groups[0], 39)
    assert {after.learning_rate(after.groups[0], step) for step in range(20)} == {due}
    extended.wait()


@pytest.mark.exhaustive
def test_a_round_tells_its_steps_and_only_an_ended_job_is_extended(client, network):
    steps = 100_000
    with pytest.warns(JobWarning, match="round_timeout is 60 s"):
        run = client.submit(adam_job(rounds=1, steps_per_round=steps, audit_rate=0.01))
    attempt = on_chain(run, lambda job: job.current).current
    wait_until(lambda: run._downloads.steps_if_at_hand(attempt), PATIENCE_SECONDS)
    assert 0 < run._downloads.steps_if_at_hand(attempt) < steps
    with pytest.raises(JobError, match="still running"):
        client.extend(run.id, rounds=1)
    run.cancel()
    skip_ahead(network, 62)  # a cancel waits for the open round
    on_chain(run, lambda job: not job.running)
    with pytest.raises(JobError, match="completed no round"):
        client.extend(run.id, rounds=1)
    with pytest.raises(JobError, match="rounds is 0"):
        client.extend(run.id, rounds=0)
