"""From the settings of a user's loop to a job's steps, rounds and rates, and warnings."""

import math
import warnings
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec import structs
from torch import nn
from torch.optim import lr_scheduler as schedulers
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

from tdml.modes import mode_named, mode_of
from tdml.modes.local_sgd.config import LocalSgdConfig
from tdml.training.partition import Partition
from tdml_client import Job, JobError, JobWarning
from tdml_client.recipe import recipe_for
from tdml_client.schedules import warn_of_schedule
from tdml_client.terms import pipelines_for
from tests.end_to_end.jobs import blobs, small_model
from tests.training.harness import Trial

MODEL, ROWS = nn.Linear(12, 3), blobs(256)


def job_with(model=MODEL, **settings):
    return Job(model, **{"train": ROWS, "validation": ROWS, "loss": F.cross_entropy} | settings)


def recipe_of(rows=1000, pipelines=1, **settings):
    return recipe_for(job_with(**settings), mode_named("local-steps"), rows, pipelines, pipelines)


def silently():
    return warnings.catch_warnings(action="error", category=JobWarning)


@given(
    st.integers(50, 5000),
    st.integers(8, 100),
    st.integers(1, 8),
    st.integers(1, 9),
    st.sampled_from([{}, {"rounds": 1}, {"rounds": 7}, {"steps_per_round": 30}]),
)
def test_a_job_takes_the_loops_steps_and_reads_each_row_once_an_epoch(
    rows, batch, pipelines, epochs, settings
):
    per_epoch = math.ceil(rows / batch)
    assume(rows // pipelines >= per_epoch and epochs * per_epoch >= 7)
    recipe = recipe_of(rows, pipelines, epochs=epochs, global_batch_size=batch, **settings)
    rounds = [recipe.steps_in(number + 1) for number in range(recipe.rounds)]
    assert [step for steps in rounds for step in steps] == list(range(epochs * per_epoch))
    assert all(0 < len(steps) <= settings.get("steps_per_round", math.inf) for steps in rounds)
    assert recipe.rounds == settings.get("rounds", recipe.rounds)
    if pipelines > 1 and not settings:
        assert min(map(len, rounds)) >= min(30, epochs * per_epoch)
    for shard_rows in Partition.even(rows, pipelines).sizes:
        epoch = recipe.epoch(shard_rows)
        assert [row for step in range(per_epoch) for row in epoch[step]] == list(range(shard_rows))
        assert {len(epoch[step]) for step in range(per_epoch)} == epoch.sizes
        assert 0 < min(epoch.sizes) <= max(epoch.sizes) <= math.ceil(batch / pipelines)


def test_without_epochs_the_settings_mean_what_they_always_have():
    recipe, job = recipe_of(1280, 2), job_with()
    assert (recipe.rounds, recipe.steps_per_round, recipe.batch_size) == (10, 10, 64)
    assert (job.rounds, job.batch_size, job.outer_momentum, job.aggregator) == (10, 64, 0, "top-k")
    assert recipe_of(1280, 2, epochs=3, batch_size=32).total_steps == 60
    assert replace(job, epochs=3, global_batch_size=8).epochs == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 64, "global_batch_size": 64}, "and not both"),
        ({"epochs": 1, "rounds": 17}, "make 16 steps, which do not fit 17 rounds"),
        ({"epochs": 1, "rounds": 2, "steps_per_round": 4}, "do not fit 2 rounds of 4 steps"),
        ({"global_batch_size": 2, "pipelines": 4}, "leave some of 4 pipelines no row"),
        ({"epochs": 0}, "epochs is 0"),
        ({"epochs": 2**30}, "the limit is"),
        ({"rounds": None}, "rounds is None"),
        ({"optimizer_state": "carry"}, "Choose from: keep, reset"),
        ({"outer_lr": 0}, "outer_lr is 0"),
        ({"mode": "gradient", "optimizer_state": "reset"}, "no meaning in gradient mode"),
        ({"train": "clinics", "epochs": 2}, "epochs has no meaning in a federated job"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, message):
    with pytest.raises(JobError, match=message):
        recipe_of(**settings)


def test_a_last_batch_of_one_row_is_spread_out_only_for_a_model_that_cannot_take_it():
    def sizes(model, **settings):
        spec = Trial(job_with(model, train=blobs(33), epochs=1, **settings)).spec
        return spec.recipe.total_steps, spec.recipe.epoch(33).sizes

    normed = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 3))
    assert sizes(MODEL, global_batch_size=16) == (3, {16, 1})
    assert sizes(normed, global_batch_size=16) == (3, {11})
    with pytest.raises(JobError, match="batches of one row"):
        sizes(normed, global_batch_size=3, pipelines=3)


def test_epochs_pass_over_every_row_even_without_a_validation_set():
    spec = Trial(job_with(validation=None, epochs=1, global_batch_size=32)).spec
    assert (spec.shards[0].rows, spec.recipe.total_steps) == (256, 8)
    assert sum(fold.rows for fold in spec.folds) == 25


def test_the_rate_is_scaled_only_where_the_batch_is_divided():
    def rate_and_decay(kind, **settings):
        optimizer = getattr(torch.optim, kind)(MODEL.parameters(), lr=0.01, weight_decay=0.1)
        (group,) = Trial(job_with(optimizer=optimizer, pipelines=4, **settings)).spec.recipe.groups
        return group.lr, group.settings["weight_decay"]

    assert (
        rate_and_decay("AdamW", batch_size=8) == rate_and_decay("SGD", batch_size=8) == (0.01, 0.1)
    )
    assert rate_and_decay("AdamW", global_batch_size=32) == (0.02, 0.05)
    assert rate_and_decay("Adam", global_batch_size=32) == (0.02, 0.1)
    assert rate_and_decay("SGD", global_batch_size=32, outer_momentum=0.5) == (0.01, 0.1)


def test_on_a_steady_slope_pipelines_of_sgd_go_as_far_as_the_loop():
    model, rows = nn.Linear(12, 1), (torch.ones(32, 12), torch.zeros(32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    settings = {"train": rows, "validation": rows, "loss": lambda output, _: output.mean()}
    job = job_with(model, optimizer=optimizer, pipelines=2, global_batch_size=16, **settings)
    assert (model.bias - Trial(job).train()["bias"]).item() == pytest.approx(0.01 * 20, rel=1e-4)


def test_the_outer_optimizer_and_the_selection_are_chosen_only_when_left_out():
    def chosen(**settings):
        prepared = Trial(job_with(**{"pipelines": 4} | settings)).prepared
        config = prepared.spec.read_config(LocalSgdConfig)
        momenta = [config.momentum(prepared.notice, number) for number in (1, 5, 10)]
        return momenta, config.outer_lr, config.drop_worse, prepared.notice.top_k

    assert chosen() == ([0, 0.6, 0], None, True, 4)
    assert chosen(pipelines=1) == ([0, 0, 0], None, True, 1)
    assert chosen(outer_momentum=0, top_k=2) == ([0, 0, 0], None, False, 2)
    assert chosen(outer_lr=0.7, outer_momentum=0.9) == ([0.9] * 3, 0.7, True, 4)
    assert chosen(outer_lr=1, aggregator="multi-krum") == ([0, 0, 0], None, False, 3)


def test_an_update_is_left_out_only_when_it_is_measurably_worse():
    def kept(*losses):
        return list(LocalSgdConfig(drop_worse=True).candidates(dict(enumerate(losses))))

    assert kept(2.0, 2.01, 2.02, 2.1) == kept(0.1, 0.2, 0.3, 0.5) == [0, 1, 2, 3]
    assert kept(2.0, 2.6, 2.01, 2.02) == [0, 2, 3]
    assert kept(1.0, 9.0) == [0, 1]


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 2}, {"aggregator": "median"}, {"mode": "gradient"}],
)
def test_a_job_has_one_pipeline_unless_a_setting_needs_several(settings):
    assert pipelines_for(job_with(), servers=8, trainers=8) == 1
    assert [pipelines_for(job_with(**settings), count, count) for count in (3, 8)] == [3, 4]
    with pytest.warns(JobWarning, match="as many as can be staffed now: 3"):
        Trial(job_with(**settings), pipelines=3)


def warmed_up(optimizer, steps):
    parts = [
        schedulers.LinearLR(optimizer, total_iters=5),
        schedulers.CosineAnnealingLR(optimizer, steps - 5),
    ]
    return schedulers.SequentialLR(optimizer, parts, [5])


WITH_AN_END = {
    "cosine": schedulers.CosineAnnealingLR,
    "polynomial": schedulers.PolynomialLR,
    "one cycle": lambda o, n: schedulers.OneCycleLR(o, 1, n, cycle_momentum=False),
    "milestones": lambda o, n: schedulers.MultiStepLR(o, [n // 2, 3 * n // 4]),
    "sequence": warmed_up,
    "linear, by transformers": lambda o, n: get_linear_schedule_with_warmup(o, 5, n),
    "cosine, by transformers": lambda o, n: get_cosine_schedule_with_warmup(o, 5, n),
    "down to a floor": lambda o, n: schedulers.LambdaLR(o, lambda t: max(0.1, 1 - 0.9 * t / n)),
    "warm-up alone": lambda o, n: schedulers.LambdaLR(o, lambda t: min(1, (t + 1) / n)),
}
ENDLESS = {
    "exponential": lambda o: schedulers.ExponentialLR(o, 0.99),
    "steps": lambda o: schedulers.StepLR(o, 25),
    "fading": lambda o: schedulers.LambdaLR(o, lambda t: 0.98**t),
    "inverse root": lambda o: schedulers.LambdaLR(o, lambda t: min(t / 10, (10 / (t + 1)) ** 0.5)),
    "constant": lambda o: schedulers.LambdaLR(o, lambda t: 1),
}


def check_schedule(build, *arguments):
    """For a job of six rounds of ten steps."""
    optimizer = torch.optim.SGD(MODEL.parameters(), lr=0.1)
    schedule = build(optimizer, *arguments)
    recipe = recipe_of(optimizer=optimizer, lr_schedule=schedule, rounds=6, steps_per_round=10)
    warn_of_schedule(recipe, schedule)


@pytest.mark.parametrize("name", WITH_AN_END)
def test_a_schedule_that_is_cut_short_is_warned_of_and_one_that_fits_is_not(name):
    with silently():
        check_schedule(WITH_AN_END[name], 60)
    with pytest.warns(JobWarning, match="the job has 60, so it will be cut short"):
        check_schedule(WITH_AN_END[name], 240)


@pytest.mark.parametrize("name", ENDLESS)
def test_a_schedule_with_no_end_is_never_cut_short(name):
    with silently():
        check_schedule(ENDLESS[name])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda o: get_linear_schedule_with_warmup(o, 0, 20),
            "4 of the job's 6 rounds, from round 3",
        ),
        (lambda o: schedulers.StepLR(o, 1, 0.5), "4 of the job's 6 rounds, from round 3"),
        (lambda o: schedulers.CosineAnnealingLR(o, 6), "the rate will rise again"),
    ],
)
def test_a_schedule_that_ends_too_soon_is_warned_of(build, message):
    with pytest.warns(JobWarning, match=message):
        check_schedule(build)


def test_autocast_around_a_job_is_warned_of_at_the_users_own_line():
    job = job_with()
    with torch.autocast("cpu"), pytest.warns(JobWarning, match="Autocast is on here") as caught:
        job_with()
        within = Trial(job).spec.program
    assert [each.filename.rpartition("/")[2] for each in caught][1:] == ["harness.py"]
    assert within == Trial(job).spec.program


def test_whatever_looks_across_rows_is_warned_of_only_if_the_batch_is_cut():
    def contrastive(output, labels):
        return F.cross_entropy(output @ output.T, torch.arange(len(output)))

    normed = nn.Sequential(nn.BatchNorm1d(12), small_model())
    with silently():
        whole = Trial(job_with(loss=contrastive, pipelines=2)).score()
        Trial(job_with(normed, global_batch_size=64, pipelines=2))
    for cut in ({"micro_batches": 8}, {"global_batch_size": 64, "pipelines": 8}):
        with pytest.warns(JobWarning, match="couples the rows.* 8 row.s. at a time"):
            assert Trial(job_with(loss=contrastive, **cut)).score() == whole
    with pytest.warns(JobWarning, match="Layer '0' takes statistics of the batch"):
        Trial(job_with(normed, micro_batches=2))
    with pytest.warns(JobWarning, match="'weight_u' changes in each forward pass"):
        Trial(job_with(nn.utils.spectral_norm(nn.Linear(12, 3)), micro_batches=2))


def test_an_extension_keeps_sgds_rate_fitted_to_its_own_outer_momentum():
    def spec_for(epochs):
        optimizer = torch.optim.SGD(MODEL.parameters(), lr=0.1)
        settings = {"epochs": epochs, "rounds": epochs, "global_batch_size": 64, "pipelines": 2}
        return Trial(job_with(optimizer=optimizer, **settings)).spec

    long, short = spec_for(20), spec_for(2)
    assert long.recipe.groups[0].lr < 0.06 < short.recipe.groups[0].lr
    _, recipe = mode_of(long).extended(structs.replace(long.recipe, rounds=2))
    assert recipe.groups[0].lr == pytest.approx(short.recipe.groups[0].lr)
