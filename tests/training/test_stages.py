"""Where a model is cut does not change what it learns."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.proof.pipeline import record_pipeline
from tdml.training.stage_round import StageRound
from tests.graph import zoo
from tests.training.harness import NUMERICS, Trial, job_for, largest_gap, largest_move


def gaps_to_one_stage(case, **settings):
    trial = Trial(job_for(case, **{"stages": 4, "micro_batches": 2} | settings))
    whole = trial.train(1)
    assert largest_move(trial, whole) > 1e-3
    return [largest_gap(trial.train(stages), whole) for stages in (2, 4)]


@pytest.mark.parametrize(
    "build", [zoo.resnet, zoo.vit, pytest.param(zoo.resnet50, marks=pytest.mark.exhaustive)]
)
def test_two_and_four_stages_give_the_bits_of_one(build):
    assert gaps_to_one_stage(build(), steps_per_round=2, clip_norm=5.0) == [0, 0]


def test_gpt2_with_a_tied_embedding_and_dropout_differs_only_by_the_order_of_one_sum():
    case = zoo.gpt2(dropout=0.1)
    assert case.model.lm_head.weight is case.model.transformer.wte.weight
    assert max(gaps_to_one_stage(case, steps_per_round=1)) <= 1e-7


def test_a_skip_connection_a_late_input_and_a_short_last_batch_cross_cuts():
    case = zoo.regression()
    adam = torch.optim.Adam(case.model.parameters(), lr=0.01)
    assert gaps_to_one_stage(case, rows=10, micro_batches=3, optimizer=adam, rounds=2) == [0, 0]


def test_clipping_takes_the_norm_over_all_stages():
    trial = Trial(job_for(zoo.mlp(), stages=4, clip_norm=0.05))
    assert largest_gap(trial.train(4), trial.plain_loop()) <= 1e-6


@pytest.mark.parametrize("frozen", [0, 2, 6], ids=["first", "middle", "last"])
def test_a_wholly_frozen_stage_passes_gradients_on(frozen):
    case = zoo.mlp()
    case.model[frozen].requires_grad_(False)
    trial = Trial(job_for(case, stages=4, clip_norm=0.5))
    assert trial.deliveries(4)[frozen // 2].update.parts == {}
    assert largest_gap(trial.train(4), trial.plain_loop()) <= 1e-6


def test_an_embedding_tied_to_the_head_over_two_stages_matches_one_process():
    model = nn.Sequential(
        nn.Embedding(10, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 10, bias=False)
    )
    model[3].weight = model[0].weight
    case = zoo.Case(
        model, F.cross_entropy, lambda rows: {n: torch.randint(10, (rows,)) for n in "01"}
    )
    adam = torch.optim.AdamW(model.parameters(), lr=0.01)
    trial = Trial(job_for(case, stages=2, optimizer=adam, clip_norm=0.5, rounds=2))
    assert [0, 1] in [trial.spec.holders(part, trial.cuts(2)) for part in trial.spec.parts]
    assert largest_gap(trial.train(2), trial.plain_loop()) <= 1e-6


def test_a_stage_loads_only_its_own_weights_and_only_the_ends_read_rows():
    stages = [StageRound(task) for task in Trial(job_for(zoo.mlp(), stages=4)).tasks(4)]
    for stage in stages:
        stage.begin()
    assert [len(stage.state) for stage in stages] == [2, 2, 2, 2]
    assert [list(stage.stage.columns) for stage in stages] == [["0"], [], [], ["1"]]


def test_stages_run_one_forward_then_one_backward():
    order = []

    class Watched(StageRound):
        def _forward(self, *arguments):
            order.append((self.number, "F"))
            return super()._forward(*arguments)

        def _backward(self, *arguments):
            order.append((self.number, "B"))
            return super()._backward(*arguments)

    trial = Trial(job_for(zoo.mlp(), stages=3, micro_batches=4, steps_per_round=1))
    record_pipeline([Watched(task) for task in trial.tasks(3)], [NUMERICS] * 3)
    passes = ["".join(kind for number, kind in order if number == stage) for stage in range(3)]
    assert passes == ["FFFBFBBB", "FFBFBFBB", "FBFBFBFB"]
