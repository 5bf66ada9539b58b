"""Faults that users of other training tools have reported, each tried on a real network."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from tdml_client import Job, JobError, verify
from tests.training.test_fidelity import LOSSES, masked_rows, token_model


def loop(model, rows, steps, lr, loss=F.cross_entropy):
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(twin(rows[0]), rows[1]).backward()
        optimizer.step()
    return twin


def job_like_the_loop(model, rows, steps, lr, loss=F.cross_entropy, **settings):
    defaults = {
        "validation": rows,
        "optimizer": torch.optim.SGD(model.parameters(), lr=lr),
        "epochs": steps,
        "global_batch_size": len(rows[1]),
        "rounds": min(steps, 2),
    }
    return Job(model, train=rows, loss=loss, **defaults | settings)


def assert_trains_like_the_loop(client, *arguments, **settings):
    result = client.submit(job_like_the_loop(*arguments, **settings)).wait()
    twin = loop(*arguments)
    assert (result.status, result.unread_rows) == ("completed", 0)
    torch.testing.assert_close(result.state_dict, dict(twin.state_dict()), rtol=1e-4, atol=1e-6)
    return result, twin


def two_classes(count=16):
    return torch.randn(count, 4) + 3, torch.randint(2, (count,))


@pytest.mark.exhaustive
def test_a_frozen_backbone_in_eval_mode_keeps_its_statistics(client):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)), nn.Linear(6, 2))
    model[0].requires_grad_(False).eval()
    result, _ = assert_trains_like_the_loop(client, model, two_classes(), 10, 0.1)
    assert not result.state_dict["0.1.running_mean"].any()


@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batches": 4, "stages": 2},
        pytest.param({"pipelines": 3, "micro_batches": 2}, marks=pytest.mark.exhaustive),
        {"pipelines": 3, "mode": "gradient"},
    ],
)
def test_rows_with_unequal_token_counts_are_weighted_by_their_tokens(client, settings):
    arguments = token_model(), masked_rows(12, empty=[3]), 2, 0.5, LOSSES["mean"]
    result, twin = assert_trains_like_the_loop(client, *arguments, **settings)
    inputs, labels = arguments[1]
    assert result.rounds[-1].loss == pytest.approx(LOSSES["mean"](twin(inputs), labels).item())


def test_a_masked_row_that_is_scored_alone_is_no_error_in_training_or_in_evaluate(client):
    model, rows, loss = token_model(), masked_rows(8, empty=[3]), LOSSES["class weights"]
    result, twin = assert_trains_like_the_loop(client, model, rows, 4, 0.5, loss, micro_batches=8)
    due = pytest.approx(loss(twin(rows[0]), rows[1]).item())
    assert result.rounds[-1].loss == due
    assert client.evaluate(twin, rows, loss=loss, batch_size=1, pipelines=2).loss == due


@pytest.mark.slow
def test_gradient_mode_takes_over_the_optimizers_state(client):
    model, rows = nn.Linear(4, 2), two_classes()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            F.cross_entropy(model(rows[0]), rows[1]).backward()
            optimizer.step()

    steps(3)
    settings = {"optimizer": optimizer, "mode": "gradient", "pipelines": 2}
    result = client.submit(job_like_the_loop(model, rows, 5, 0, **settings)).wait()
    steps(5)
    torch.testing.assert_close(result.state_dict, dict(model.state_dict()))


@pytest.mark.exhaustive
def test_narrow_labels_train_and_are_scored(client):
    model, (inputs, labels) = nn.Linear(4, 2), two_classes()
    twin = loop(model, (inputs, labels), 3, 0.5)
    jobs = [
        job_like_the_loop(model, (inputs, labels.numpy().astype(kind)), 3, 0.5, rounds=1)
        for kind in (np.uint8, np.int32, np.uint16)
    ]
    for result in [run.wait() for run in map(client.submit, jobs)]:
        torch.testing.assert_close(result.state_dict, dict(twin.state_dict()))
        assert result.rounds[-1].accuracy == (twin(inputs).argmax(1) == labels).double().mean()


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(6, 2), nn.Embedding(9, 2)

    def forward(self, user, item, liked=None):
        logits = self.users(user) + self.items(item)
        return (
            logits if liked is None else {"loss": F.cross_entropy(logits, liked), "logits": logits}
        )


@pytest.mark.parametrize(("column", "loss"), [("label", F.cross_entropy), ("liked", None)])
@pytest.mark.exhaustive
def test_accuracy_is_scored_against_the_target_wherever_it_stands(client, column, loss):
    user, item, model = torch.randint(6, (64,)), torch.randint(9, (64,)), Recommender()
    rows = {column: (user % 2).index_fill(0, torch.arange(4), -100), "user": user, "item": item}
    result = client.submit(Job(model, train=rows, validation=rows, loss=loss, rounds=1)).wait()
    model.load_state_dict(result.state_dict)
    right = (model(user, item).argmax(1) == user % 2)[4:]
    assert result.rounds[-1].accuracy == pytest.approx(right.double().mean().item())


class Interleaved(torch.utils.data.IterableDataset):
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __iter__(self):
        return zip(self.inputs, self.labels, strict=True)


@pytest.mark.exhaustive
def test_a_stream_whose_classes_take_turns_teaches_every_class(client):
    labels, model = torch.arange(600) % 10, nn.Linear(10, 10)
    inputs = F.one_hot(labels) + 0.1 * torch.randn(600, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    settings = {"batch_size": 30, "pipelines": 2, "rounds": 2, "steps_per_round": 30}
    job = Job(
        model,
        train=Interleaved(inputs, labels),
        loss=F.cross_entropy,
        optimizer=optimizer,
        **settings,
    )
    result = client.submit(job).wait()
    model.load_state_dict(result.state_dict)
    assert (model(inputs).argmax(1) == labels).all() and result.rounds[-1].accuracy == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_spectral_norm_survives_aggregation_and_its_receipt_verifies(network, client, tmp_path):
    layers, inputs = [spectral_norm(nn.Linear(16, 16)) for _ in range(4)], torch.randn(256, 16)
    model = nn.Sequential(*(m for each in layers for m in (each, nn.ReLU())), nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    settings = {"batch_size": 16, "pipelines": 2, "rounds": 1, "steps_per_round": 60}
    rows = inputs, (inputs[:, 0] * inputs[:, 1] > 0).long()
    run = client.submit(
        Job(model, train=rows, loss=F.cross_entropy, optimizer=optimizer, **settings)
    )
    model.load_state_dict(run.wait().state_dict)
    norms = [torch.linalg.matrix_norm(each.eval().weight, 2).item() for each in layers]
    assert norms == pytest.approx([1] * 4, abs=0.05)
    folder = run.fetch(tmp_path, evidence=True)
    assert verify(folder, network.rpc_url, network.contract, replay=True).problems == ()


class Skipping(nn.Linear):
    def forward(self, x):
        return super().forward(x if not self.training or random.random() >= 0.2 else -x)


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("centre", torch.zeros(4), persistent=False)

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.centre)


def hooked():
    model = nn.Linear(4, 2)
    model.weight.register_post_accumulate_grad_hook(lambda p: p.grad.zero_() and None)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Skipping(4, 2), "random numbers from Python"),
        (Centred, "persistent=True"),
        (hooked, "The hook on 'weight' changes gradients"),
    ],
)
def test_what_cannot_be_carried_is_refused_before_anything_is_paid(client, build, message):
    balance = client._session.connection.balance
    before = balance(client.address)
    with pytest.raises(JobError, match=message):
        client.submit(job_like_the_loop(build(), two_classes(), 3, 0.1))
    assert balance(client.address) == before
