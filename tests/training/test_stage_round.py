"""A round is the plain PyTorch loop that its job describes."""

import math
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from tdml.training.data import join, read_in_order
from tdml.training.evaluation import evaluate
from tdml.training.parts import Snapshot
from tdml.training.stage_round import StageRound
from tdml_client import JobError
from tests.graph import zoo
from tests.training.harness import Trial, job_for, largest_gap, largest_move

ROUNDING = 1e-6


def assert_matches_plain_loop(job, scheduler=None, tolerance=ROUNDING):
    trial = Trial(job)
    trained = trial.train()
    assert largest_gap(trained, trial.plain_loop(scheduler)) <= tolerance
    assert largest_move(trial, trained) > 10 * tolerance
    return trial, trained


@pytest.mark.parametrize(
    "build",
    [
        partial(SGD, lr=0.1),
        partial(SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
        partial(Adam, lr=0.01, betas=(0.8, 0.9), amsgrad=True),
        partial(AdamW, lr=0.01, weight_decay=0.1),
    ],
    ids=["SGD", "Nesterov", "Adam", "AdamW"],
)
def test_an_optimizer_steps_as_it_does_in_a_plain_loop(build):
    case = zoo.mlp()
    optimizer = build(case.model.parameters())
    assert_matches_plain_loop(job_for(case, rows=20, optimizer=optimizer, rounds=2))


def test_groups_keep_their_settings_and_frozen_layers_keep_their_bits():
    case = zoo.mlp()
    model = case.model
    model[0].requires_grad_(False)
    groups = [
        {"params": model[2].parameters(), "lr": 0.001, "weight_decay": 0.0},
        {"params": model[6].parameters(), "betas": (0.5, 0.9)},
    ]
    trial, trained = assert_matches_plain_loop(job_for(case, optimizer=AdamW(groups, lr=0.05)))
    for key in ("0.weight", "4.weight"):  # one is frozen, and the optimizer lacks the other
        assert torch.equal(trained[key], trial.state_dict()[key])


@pytest.mark.parametrize(
    ("name", "warmup_steps", "factor"),
    [
        ("cosine", 0, lambda step: (1 + math.cos(math.pi * step / 6)) / 2),
        ("linear", 2, lambda step: (step + 1) / 2 if step < 2 else 1 - (step - 2) / 4),
    ],
)
def test_a_named_schedule_spans_the_whole_job(name, warmup_steps, factor):
    job = job_for(zoo.mlp(), rounds=2, lr_schedule=name, warmup_steps=warmup_steps)
    trial = Trial(job)
    plain = trial.plain_loop(lr_scheduler.LambdaLR(job.optimizer, factor))
    assert largest_gap(trial.train(), plain) <= ROUNDING


@pytest.mark.parametrize(
    "build",
    [
        partial(lr_scheduler.StepLR, step_size=2, gamma=0.3),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
        partial(lr_scheduler.OneCycleLR, max_lr=0.3, total_steps=6, cycle_momentum=False),
    ],
    ids=["step", "lambda", "one-cycle"],
)
def test_a_scheduler_travels_as_its_rates(build):
    case = zoo.mlp()
    scheduler = build(optimizer := SGD(case.model.parameters(), lr=0.1, momentum=0.9))
    job = job_for(case, optimizer=optimizer, lr_schedule=scheduler, rounds=2)
    assert_matches_plain_loop(job, scheduler)


@pytest.mark.parametrize("clip_norm", [0.05, 1000])
def test_gradients_are_clipped_only_above_the_norm(clip_norm):
    assert_matches_plain_loop(job_for(zoo.mlp(), clip_norm=clip_norm))


def test_ten_rows_in_batches_of_eight_and_three_micro_batches_match_whole_batches():
    job = job_for(zoo.mlp(), rows=10, micro_batches=3, steps_per_round=4)
    trial, _ = assert_matches_plain_loop(job)
    assert [StageRound(trial.tasks()[0]).rows(step) for step in range(4)] == [8, 2, 8, 2]


def resnet_in_doubles():
    """In float32, a deep ReLU network magnifies the rounding of channels-last convolutions."""
    case = zoo.resnet()

    def batch(rows):
        columns = case.batch(rows)
        return columns | {"pixel_values": columns["pixel_values"].double()}

    return zoo.Case(case.model.double(), case.loss, batch, keywords=True)


WITHOUT_DROPOUT = zoo.ZOO | {
    "cnn": partial(zoo.cnn, 0.0),
    "gpt2": partial(zoo.gpt2, 0.0),
    "resnet": resnet_in_doubles,
}


@pytest.mark.parametrize("name", zoo.marked(WITHOUT_DROPOUT))
def test_each_kind_of_model_trains_and_scores_as_in_plain_pytorch(name):
    job = job_for(WITHOUT_DROPOUT[name](), rows=13)
    trial, trained = assert_matches_plain_loop(job, tolerance=1e-5)
    job.model.load_state_dict(start := trial.state_dict())
    assert {key: value.dtype for key, value in trained.items()} == {
        key: value.dtype for key, value in start.items()
    }
    spec, blobs = trial.spec, trial.blobs
    parts = Snapshot.read(trial.prepared.model_digest, blobs).parts
    score = evaluate(spec, lambda n: spec.parts[n].read(parts[n], blobs), spec.folds, blobs)
    job.model.eval()
    rows = join([batch for fold in spec.folds for batch in read_in_order(fold, blobs, 8)])
    assert score.loss == pytest.approx(trial.plain_loss(rows).item(), rel=1e-5)


@pytest.mark.parametrize("outer_momentum", [0, 0.9])
def test_batch_norm_keeps_a_whole_counter_and_positive_variances(outer_momentum):
    settings = {"pipelines": 2, "rounds": 4, "steps_per_round": 10}
    trial = Trial(job_for(zoo.cnn(), rows=64, outer_momentum=outer_momentum, **settings))
    trained = trial.train()
    for layer in ("features.1", "features.5"):
        counter, variance = (
            trained[f"{layer}.{n}"] for n in ("num_batches_tracked", "running_var")
        )
        assert (counter.dtype, counter.shape, counter.item()) == (torch.int64, (), 40)
        assert (variance > 0).all() and (variance != 1).all()
        assert trained[f"{layer}.running_mean"].any()
    trial.job.model.load_state_dict(trained)


def test_dropout_follows_the_job_and_not_the_process():
    trial = Trial(job_for(zoo.cnn(0.5)))
    first = trial.deliveries()
    torch.manual_seed(123)
    assert trial.deliveries() == first
    assert largest_gap(trial.train(), trial.plain_loop()) > 1e-3


def test_three_rows_for_four_pipelines_are_refused():
    with pytest.raises(JobError, match="3 rows to train on, too few for 4 pipelines"):
        Trial(job_for(zoo.mlp(), rows=3, pipelines=4))
