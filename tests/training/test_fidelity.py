"""A job gives the model that the user's own loop gives."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.convergence.workloads import ratings
from benchmarks.rounds import simulate
from tdml.training.optimizers import STATE_SLOTS
from tdml_client import Job, JobError, JobWarning
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.training.harness import Trial, largest_gap, largest_move

TOKENS, LENGTH, WIDTH = 7, 5, 6
CLASS_WEIGHTS = torch.linspace(0.2, 3, TOKENS).double()


class Turned(nn.Module):
    """Applies a layer that wants its features second."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.transpose(1, 2)).transpose(1, 2)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def frozen_norm():
    norm = nn.BatchNorm1d(WIDTH)
    norm.running_mean.normal_()
    return Turned(norm).requires_grad_(False).eval()


LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "tanh": nn.Tanh,
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "convolution": lambda: Turned(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "residual": lambda: Residual(nn.Linear(WIDTH, WIDTH), nn.GELU()),
    "frozen norm": frozen_norm,
    "norm in eval": lambda: Turned(nn.BatchNorm1d(WIDTH)).eval(),
    "dropout in eval": lambda: nn.Dropout(0.5).eval(),
}


def by_token(out, labels, **options):
    return F.cross_entropy(out.transpose(1, 2), labels, **options)


def by_hand(out, labels):
    mask = labels >= 0
    return (by_token(out, labels, reduction="none") * mask).sum() / mask.sum().clamp(min=1)


def divided_first(out, labels):
    weights = (labels >= 0) * (1.0 + labels.abs() % 3).double()
    return (by_token(out, labels, reduction="none") * (weights / weights.sum())).sum()


def in_place(out, labels):
    loss = by_token(out, labels)
    loss += 0.1 * out.square().mean()
    loss /= 2
    return loss


def by_positives(guard):
    """As in detection, rows with nothing to count still have a loss."""
    return lambda out, labels: out.sigmoid().sum() / 9 / guard((labels == 0).sum())


def guarded_within(out, labels):
    return (out.sigmoid() / (9 * (labels == 0).sum()).clamp(min=2)).sum()


def two_tasks(out, labels):
    rare = labels.masked_fill(labels > 2, -100)
    return torch.stack([by_token(out, labels), by_token(-out, rare).nan_to_num()]).mean()


LOSSES = {
    "mean": by_token,
    "smoothed": lambda out, labels: by_token(out, labels, label_smoothing=0.2),
    "class weights": lambda out, labels: by_token(out, labels, weight=CLASS_WEIGHTS),
    "smoothed, with a class of no weight": lambda out, labels: by_token(
        out, labels, weight=CLASS_WEIGHTS * (torch.arange(TOKENS) > 3), label_smoothing=0.2
    ),
    "shifted": lambda out, labels: by_token(out[:, :-1], labels[:, 1:]),
    "sum": lambda out, labels: by_token(out, labels, reduction="sum") / 20,
    "sum over rows": lambda out, labels: by_token(out, labels, reduction="sum") / len(out),
    "mean of all": lambda out, labels: by_token(out, labels, reduction="none").mean(),
    "by hand": by_hand,
    "divided first": divided_first,
    "two terms": lambda out, labels: 1 + by_token(out, labels) - 0.3 * out.sigmoid().mean(),
    "in place": in_place,
    "clamped": by_positives(lambda count: count.clamp(min=1)),
    "plus one": by_positives(lambda count: count + 1),
    "maximum": by_positives(lambda count: torch.maximum(count, torch.tensor(3)).double() + 0.5),
    "guarded within": guarded_within,
    "reciprocal": lambda out, y: by_token(out, y, reduction="sum") * (1 / (y >= 0).double().sum()),
    "two tasks": two_tasks,
}
OPTIMIZERS = {
    "SGD": lambda held: torch.optim.SGD(held, lr=0.1, momentum=0.9),
    "AdamW": lambda held: torch.optim.AdamW(held, lr=0.01, eps=1e-4),
}


def masked_rows(count, empty=()):
    """Each row keeps a number of labels of its own, and those in `empty` keep none."""
    labels = torch.randint(TOKENS, (count, LENGTH))
    labels[torch.arange(LENGTH) >= torch.randint(2, LENGTH + 1, (count, 1))] = -100
    labels[list(empty)] = -100
    return torch.randint(TOKENS, (count, LENGTH)), labels


def token_model(layers=()):
    middle = (LAYERS[name]() for name in layers)
    return nn.Sequential(nn.Embedding(TOKENS, WIDTH), *middle, nn.Linear(WIDTH, TOKENS)).double()


def assert_matches_the_loop(job, stages=1, scheduler=None, tolerance=1e-6):
    trial = Trial(job)
    trained = trial.train(stages)
    assert largest_move(trial, trained) > 1000 * tolerance
    assert largest_gap(trained, trial.plain_loop(scheduler)) < tolerance


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(sorted(LAYERS)), max_size=4),
    st.sampled_from(sorted(LOSSES)),
    st.sampled_from(sorted(OPTIMIZERS)),
    st.sets(st.integers(0, 15), max_size=3),
    st.integers(1, 8),
    st.integers(1, 2),
    st.sampled_from([None, 0.3]),
    st.integers(0, 1000),
)
def test_any_mix_of_layers_losses_masks_modes_and_micro_batches(
    layers, loss, optimizer, empty, micro_batches, stages, clip_norm, seed
):
    torch.manual_seed(seed)
    model = token_model(layers)
    job = Job(
        model,
        train=masked_rows(16, empty),
        validation=masked_rows(4),
        loss=LOSSES[loss],
        optimizer=OPTIMIZERS[optimizer](model.parameters()),
        epochs=3,
        global_batch_size=8,
        steps_per_round=4,
        micro_batches=micro_batches,
        stages=stages,
        clip_norm=clip_norm,
        seed=seed,
    )
    with warnings.catch_warnings(action="error", category=JobWarning):
        warnings.filterwarnings("ignore", ".* is in eval mode")
        assert_matches_the_loop(job, stages)


@pytest.mark.parametrize("name", LOSSES)
def test_pipelines_micro_batches_and_scores_are_weighted_by_the_losss_denominator(name):
    """After one step of SGD, the weighted mean of the pipelines is the loop's own step."""
    model, loss, rows = token_model(), LOSSES[name], masked_rows(12, empty=[5])
    twin = copy.deepcopy(model)
    loss(twin(rows[0]), rows[1]).backward()
    torch.optim.SGD(twin.parameters(), lr=0.5).step()
    # A pipeline has one weight, whatever the terms, and applies a guard to its own count.
    mixed = name in (
        "two terms",
        "in place",
        "two tasks",
        "clamped",
        "plus one",
        "maximum",
        "guarded within",
    )
    job = Job(
        model,
        train=rows,
        validation=rows,
        loss=loss,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        epochs=1,
        global_batch_size=12,
        micro_batches=4,
        pipelines=1 if mixed else 3,
        aggregator="mean",
    )
    trial = Trial(job)
    assert largest_gap(trial.train(), twin.state_dict()) < 1e-7
    assert trial.score().loss == pytest.approx(loss(model(rows[0]), rows[1]).item(), rel=1e-7)


def test_a_batch_that_is_wholly_masked_moves_the_optimizer_as_in_the_loop():
    model, rows = token_model(), masked_rows(4, empty=[0, 1, 2])
    optimizer = OPTIMIZERS["AdamW"](model.parameters())
    settings = {"optimizer": optimizer, "epochs": 3, "global_batch_size": 2, "micro_batches": 2}
    assert_matches_the_loop(Job(model, train=rows, validation=rows, loss=by_token, **settings))


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_a_batch_with_nothing_to_count_still_trains_if_its_denominator_is_clamped(micro_batches):
    model, (tokens, labels) = token_model(), masked_rows(8)
    rows, optimizer = (tokens, labels.abs() + 1), OPTIMIZERS["SGD"](model.parameters())
    settings = {"epochs": 3, "global_batch_size": 8, "micro_batches": micro_batches}
    loss = LOSSES["clamped"]
    assert_matches_the_loop(Job(model, train=rows, loss=loss, optimizer=optimizer, **settings))


def test_a_loss_that_has_no_value_on_some_validation_rows_is_refused():
    job = Job(
        token_model(),
        train=masked_rows(8),
        validation=masked_rows(2, empty=[1]),
        loss=lambda out, labels: by_token(out, labels).sqrt(),
    )
    with pytest.raises(JobError, match="not finite on a batch of 1 validation rows"):
        Trial(job)


def used_optimizer(name, model):
    options = {"momentum": 0.9} if name == "SGD" else {}
    optimizer = getattr(torch.optim, name)(
        model.parameters(), lr=1 if name == "Adadelta" else 0.02, **options
    )
    for seed in range(3):
        inputs, labels = blobs(16, seed)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs.double()), labels).backward()
        optimizer.step()
    return optimizer


def resumed_job(name="Adam", **settings):
    model, (inputs, labels) = small_model().double(), blobs(64)
    rows = {"train": (inputs.double(), labels), "validation": (inputs.double(), labels)}
    defaults = {"optimizer": used_optimizer(name, model), "pipelines": 1, "rounds": 3}
    return small_job(model, **rows | defaults | settings)


@pytest.mark.parametrize("name", STATE_SLOTS)
def test_an_optimizers_state_is_taken_over_and_carried_through_every_round(name):
    assert_matches_the_loop(resumed_job(name), tolerance=1e-7)


@pytest.mark.parametrize("stages", [2, 4])
def test_state_is_carried_in_every_stage_plan(stages):
    assert_matches_the_loop(resumed_job(stages=stages), stages, tolerance=1e-9)


def test_reset_ignores_the_optimizers_state_and_starts_each_round_afresh():
    assert_matches_the_loop(resumed_job(optimizer_state="reset"), tolerance=1e-9)


def test_submitting_leaves_the_optimizers_state_alone():
    job = resumed_job(pipelines=4, global_batch_size=16, batch_size=Job.batch_size)
    before = copy.deepcopy(job.optimizer.state_dict())
    Trial(job)
    torch.testing.assert_close(job.optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
    assert job.optimizer.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("rows", [40, 41, 47])
def test_a_scheduler_written_for_the_loop_fits_the_job(rows):
    model, (inputs, labels) = small_model().double(), blobs(rows)
    loader = torch.utils.data.DataLoader(range(rows), batch_size=8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    steps = {"epochs": 3, "steps_per_epoch": len(loader)}
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, cycle_momentum=False, **steps)
    given = {"optimizer": optimizer, "lr_schedule": schedule, "epochs": 3, "global_batch_size": 8}
    job = Job(model, train=(inputs.double(), labels), loss=F.cross_entropy, rounds=4, **given)
    with warnings.catch_warnings(action="error", category=JobWarning):
        assert_matches_the_loop(job, scheduler=schedule)
    assert schedule.last_epoch == 3 * len(loader)


def test_four_pipelines_with_default_settings_learn_a_factorisation_as_well_as_the_loop():
    workload = ratings()
    model, settings = workload.model(), {"epochs": 4, "global_batch_size": 128}
    losses = []
    for pipelines in (1, 4):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        data = {"train": workload.train, "validation": workload.validation, "loss": F.mse_loss}
        *_, last = simulate(
            Job(model, optimizer=optimizer, pipelines=pipelines, **data, **settings)
        )
        output = torch.func.functional_call(model, last.state_dict, workload.test[0])
        losses.append(F.mse_loss(output, workload.test[1]).item())
    assert losses[1] < 1.1 * losses[0] < 0.2
