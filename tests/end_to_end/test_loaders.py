"""Scripts with a DataLoader on real nodes: their batches are trained on, audited and replayed."""

import pytest
import torch
from torch.utils.data import DataLoader

from tdml.protocol.reasons import Reason
from tdml_client import verify
from tests.client.test_loaders import Pooled, job_for, padded, positional_loss, texts
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.trials import node_called, on_chain, reason_for

pytestmark = pytest.mark.slow


def text_job(**settings):
    train = DataLoader(texts(41), 8, shuffle=True, collate_fn=padded)
    validation = DataLoader(texts(20, seed=1), 8, collate_fn=padded)
    return job_for(Pooled(), train, validation=validation, **settings)


def test_batches_of_many_shapes_give_the_loops_model_and_a_receipt_that_replays(
    network, client, tmp_path
):
    job = text_job(stages=2, audit_rate=1)
    torch.manual_seed(1)
    result = (run := client.submit(job)).wait()
    torch.manual_seed(1)
    for closed in result.rounds:
        losses = []
        for batch in job.train:
            job.optimizer.zero_grad()
            losses.append(loss := positional_loss(job.model, batch))
            loss.backward()
            job.optimizer.step()
        assert closed.train_loss == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
    assert len(result.rounds) == job.epochs
    torch.testing.assert_close(result.state_dict, dict(job.model.state_dict()))
    run.fetch(tmp_path, evidence=True)
    assert verify(tmp_path, network.rpc_url, replay=True).ok


def test_a_loader_works_in_gradient_mode(client):
    result = client.submit(text_job(mode="gradient", pipelines=2, epochs=None, rounds=3)).wait()
    assert (result.status, result.slashed) == ("completed", {})
    assert result.rounds[-1].train_loss < result.rounds[0].train_loss


def test_only_the_cheat_is_convicted_when_lengths_vary():
    with QuickNetwork(servers=3, trainers=4, adversaries=["sign-flip"]) as network:
        result = (run := network.client().submit(text_job(pipelines=3, audit_rate=1))).wait()
        cheat, first = node_called(network, "sign-flip"), on_chain(run).history[0]
    assert reason_for(first, cheat) is Reason.REPLAY_MISMATCH
    assert (result.status, list(result.slashed)) == ("completed", [cheat])
