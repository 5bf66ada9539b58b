"""Error feedback from round to round."""

from dataclasses import replace

import pytest
import torch
from msgspec import structs
from torch import nn

from tdml.core import FormatError, encode
from tdml.core.blobs import MemoryBlobs
from tdml.core.tensors import pack, unpack
from tdml.proof.pipeline import record_pipeline
from tdml.proof.replay import replay
from tdml.training.parts import write_optimizer_state
from tdml.training.stage_round import StageRound
from tdml.training.state_codec import StateCodec, split_residuals
from tdml.training.update_encoder import DECAY, HEAD_START
from tdml.training.updates import changes_in
from tdml_client.preparation import Target, prepare
from tests.end_to_end.jobs import small_job, wide_model
from tests.training.harness import NUMERICS, Trial, largest_gap

NAME = "2.weight"


def sparse_trial(model=None, **settings):
    model = model or wide_model()
    defaults = {"optimizer": torch.optim.AdamW(model.parameters()), "pipelines": 1, "rounds": 3}
    return Trial(small_job(model, **defaults | {"compression": "sparse"} | settings))


def stored_by(trial, delivery):
    return unpack(trial.blobs.get(delivery.update.carried))


def residual_of(trial, delivery):
    return dict(StateCodec(trial.spec).decode(stored_by(trial, delivery))).get(f"residual/{NAME}")


def with_residual(trial, delivery, residual):
    """As if it had ended with that one."""
    stored = split_residuals(stored_by(trial, delivery))[0] | {f"residual/{NAME}": residual}
    update = structs.replace(delivery.update, carried=trial.blobs.put(pack(stored)))
    trial.blobs.put(encode(update))
    return structs.replace(delivery, update=update)


def begun(task):
    (work := StageRound(task)).begin()
    return work.state[NAME].detach()


@pytest.mark.parametrize("optimizer_state", ["keep", "reset"])
def test_an_update_and_its_residual_add_up_to_the_change_and_the_residual_before(optimizer_state):
    trial = sparse_trial(optimizer_state=optimizer_state)
    (first,) = trial.deliveries()
    (task,), before = trial.tasks(round=2, before=[first]), residual_of(trial, first)
    start = begun(task)
    assert torch.equal(start, trial.state_dict()[NAME] + HEAD_START * before)
    (second,) = record_pipeline([work := StageRound(task)], [NUMERICS])
    owed = work.state[NAME].detach() - start + DECAY * before
    sent = dict(changes_in(trial.spec, second.update.parts, trial.blobs))[NAME]
    assert sent.count_nonzero() == sent.numel() / 16
    error = sent + residual_of(trial, second) - owed
    assert error.norm() < 0.25 * (owed - sent).norm() and error.mean().abs() < 0.01 * owed.std()
    steps = stored_by(trial, second).get(f"step/{NAME}")
    assert steps == (8 if optimizer_state == "keep" else None)


@pytest.mark.parametrize(
    "arithmetic", ["native", pytest.param("portable", marks=pytest.mark.exhaustive)]
)
def test_each_segment_replays_and_only_the_first_and_last_read_the_carried_state(arithmetic):
    trial = sparse_trial(arithmetic=arithmetic)
    first = trial.deliveries()
    (second,), (task,) = (f(round=2, before=first) for f in (trial.deliveries, trial.tasks))
    for segment in range(4):
        needs = trial.spec.recipe.reads_state([segment])
        assert needs == (segment in (0, 3))
        own = task if needs else replace(task, carried=MemoryBlobs())
        assert replay(own, second, range(segment, segment + 1), "cpu") is None


def test_stages_give_the_bits_of_one():
    trial = sparse_trial(stages=2, pipelines=2)
    assert largest_gap(trial.train(2), trial.train(1)) == 0


def test_the_holders_of_a_tied_weight_begin_every_round_alike():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(100, 64), nn.Tanh(), nn.Linear(64, 100, bias=False))
    model[2].weight = model[0].weight
    rows = torch.randint(100, (64,)), torch.randint(100, (64,))
    trial, last = sparse_trial(model, stages=2, train=rows, validation=rows[:], seed=1), ()
    for round in (1, 2, 3):
        work = [StageRound(task) for task in trial.tasks(2, round=round, before=last)]
        last = record_pipeline(work, [NUMERICS] * 2)
        ((name, first),), ((_, second),) = (each.state.items() for each in work)
        assert torch.equal(first, second)
        assert f"residual.levels/{name}" in stored_by(trial, last[1])
        assert [len(each.update.parts) for each in last] == [1, 0]


def test_a_job_that_is_handed_the_stored_state_begins_where_the_next_round_would():
    trial = sparse_trial(stages=2)
    first = trial.deliveries(2)
    stored = stored_by(trial, first[0]) | stored_by(trial, first[1])
    states = {0: write_optimizer_state(trial.spec.parts, stored, trial.blobs)}
    model = structs.replace(trial.tasks()[0].snapshot(), pipeline_states=states).write(trial.blobs)
    (handed_on,) = trial.deliveries(round=2, model=model)
    carried = trial.deliveries(2, round=2, before=first)
    assert handed_on.update.parts == carried[0].update.parts | carried[1].update.parts


def test_a_round_that_diverges_leaves_no_residual():
    model = wide_model()
    reckless = torch.optim.SGD(model.parameters(), lr=1e38, weight_decay=1)
    trial = sparse_trial(model, optimizer=reckless)
    (first,) = trial.deliveries()
    assert not dict(changes_in(trial.spec, first.update.parts, trial.blobs))[NAME].isfinite().all()
    assert stored_by(trial, first) == {}


def test_a_residual_far_beyond_the_weights_is_dropped():
    trial = sparse_trial()
    (first,), weights = trial.deliveries(), trial.state_dict()[NAME]
    before = [[with_residual(trial, first, factor * weights)] for factor in (0, 1, 3)]
    none, kept, dropped = (trial.deliveries(round=2, before=each)[0].update for each in before)
    assert dropped == none != kept


@pytest.mark.parametrize(
    "residual", [torch.full((192, 192), torch.nan), torch.zeros(192), torch.zeros(192, 192).long()]
)
def test_a_residual_that_no_round_leaves_is_refused(residual):
    trial = sparse_trial()
    (task,) = trial.tasks(round=2, before=[with_residual(trial, *trial.deliveries(), residual)])
    with pytest.raises(FormatError, match="residual"):
        begun(task)


@pytest.mark.parametrize("frozen", [False, True])
def test_no_residual_moves_a_frozen_weight_or_one_that_is_sent_whole(frozen):
    (model := wide_model())[2].weight.requires_grad_(not frozen)
    trial = sparse_trial(model, compression="sparse" if frozen else None)
    forged = with_residual(trial, *trial.deliveries(), trial.state_dict()[NAME])
    with pytest.raises(FormatError, match="residual"):
        begun(*trial.tasks(round=2, before=[forged]))


@pytest.mark.parametrize(
    ("settings", "version", "feedback"),
    [
        ({}, 2, True),
        ({"train": "clinics"}, 2, True),
        ({}, 1, False),
        ({"mode": "gradient"}, 2, False),
        ({"compression": "int8"}, 2, False),
    ],
)
def test_which_jobs_carry_a_residual(settings, version, feedback):
    job = small_job(**{"compression": "sparse:0.1"} | settings)
    prepared = prepare(job, Target(2, execution_version=version), lambda _: MemoryBlobs())
    assert prepared.spec.recipe.error_feedback == feedback
