"""Scripts with a DataLoader on real nodes: their batches are trained on, audited and replayed."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from tdml.protocol.reasons import Reason
from tdml_client import JobWarning, verify
from tests.client.data.test_loaders import Pooled, job_for, padded, positional_loss, texts
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.trials import node_called, on_chain, reason_for

pytestmark = pytest.mark.slow


def text_job(**settings):
    train = DataLoader(texts(41), 8, shuffle=True, collate_fn=padded)
    validation = DataLoader(texts(20, seed=1), 8, collate_fn=padded)
    return job_for(Pooled(), train, validation=validation, **settings)


def loop(job, epochs):
    """Each epoch's mean loss."""
    torch.manual_seed(1)
    losses = []
    for batch in (batch for _ in range(epochs) for batch in job.train):
        job.optimizer.zero_grad()
        losses.append(loss := positional_loss(job.model, batch))
        loss.backward()
        job.optimizer.step()
    return torch.stack(losses).view(epochs, -1).mean(1).tolist()


def test_batches_of_many_shapes_give_the_loops_model_and_a_receipt_that_replays(
    network, client, tmp_path
):
    job = text_job(stages=2, audit_rate=1)
    torch.manual_seed(1)
    result = (run := client.submit(job)).wait()
    due = loop(job, job.epochs)
    assert [each.train_loss for each in result.rounds] == pytest.approx(due, rel=1e-5)
    torch.testing.assert_close(result.state_dict, dict(job.model.state_dict()))
    run.fetch(tmp_path, evidence=True)
    assert verify(tmp_path, network.rpc_url, replay=True).ok


def test_gradient_mode_gives_the_loops_model_though_a_last_batch_has_one_row(client):
    job = text_job(mode="gradient", pipelines=2, epochs=None, rounds=2)
    torch.manual_seed(1)
    result = client.submit(job).wait()
    assert [each.train_loss for each in result.rounds] == pytest.approx(loop(job, 2), rel=0.2)
    torch.testing.assert_close(result.state_dict, dict(job.model.state_dict()))


def test_only_the_cheat_is_convicted_when_lengths_vary():
    with QuickNetwork(servers=3, trainers=4, adversaries=["sign-flip"]) as network:
        result = (run := network.client().submit(text_job(pipelines=3, audit_rate=1))).wait()
        cheat, first = node_called(network, "sign-flip"), on_chain(run).history[0]
    assert reason_for(first, cheat) is Reason.REPLAY_MISMATCH
    assert (result.status, list(result.slashed)) == ("completed", [cheat])


def test_more_pipelines_than_the_network_has_are_warned_of_before_payment(client):
    jobs = len(client._session.watch.ledger.jobs)
    with (
        warnings.catch_warnings(action="error", category=JobWarning),
        pytest.raises(JobWarning, match="can hire 4 and"),
    ):
        client.submit(text_job(pipelines=5))
    assert len(client._session.watch.ledger.jobs) == jobs
