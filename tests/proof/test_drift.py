"""Screening a trainer whose machine draws other dropout masks than the validator's."""

import math
from functools import cache

import pytest
import torch
from torch import nn

from tdml.judging.audit import SCREEN_TOLERANCE
from tdml.proof.drift import drift, drift_beyond_chance
from tdml.proof.pipeline import record_pipeline
from tdml.proof.replay import replay, screen_sample
from tdml_node.adversaries.rounds import FORGERIES, ForgedRound
from tests.graph import zoo
from tests.training.harness import NUMERICS, Trial, job_for

SEGMENTS = 3


class OtherMasks(ForgedRound):
    def _seed(self, step, micro):
        return super()._seed(step, micro) + 1


@cache
def trial_with(optimizer, stages):
    torch.manual_seed(0)
    case = zoo.gpt2(dropout=0.1) if stages > 1 else zoo.cnn(dropout=0.25)
    optimizer = optimizer(case.model.parameters(), lr=0.01)
    settings = {"batch_size": 16, "steps_per_round": SEGMENTS, "stages": stages}
    return Trial(job_for(case, 48, optimizer=optimizer, **settings))


def drifts(optimizer, forge, stages=1):
    tasks = trial_with(optimizer, stages).tasks(stages)
    rounds = [OtherMasks(forge, task, "cpu", seed=0) for task in tasks]
    deliveries = list(zip(tasks, record_pipeline(rounds, [NUMERICS] * stages), strict=True))
    assert any(replay(*each, range(SEGMENTS), "cpu") for each in deliveries)
    return [screen_sample(*each, n, "cpu").drift for each in deliveries for n in range(SEGMENTS)]


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_honest_work_passes(optimizer, stages):
    assert max(drifts(optimizer, lambda own, _: own, stages)) < SCREEN_TOLERANCE


@pytest.mark.parametrize("attack", ["zero", "sign-flip", "scale", "gaussian", "mean-shift", "nan"])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_a_forgery_does_not(optimizer, attack):
    assert drifts(optimizer, FORGERIES[attack])[0] > SCREEN_TOLERANCE


def mlp(dropout):
    blocks = (each for n in (32, 64) for each in (nn.Linear(n, 64), nn.ReLU(), nn.Dropout(dropout)))
    truth = torch.randn(32, 4)

    def batch(rows):
        return {"0": (inputs := torch.randn(rows, 32)), "1": (inputs @ truth).argmax(1)}

    return zoo.Case(nn.Sequential(*blocks, nn.Linear(64, 4)), nn.CrossEntropyLoss(), batch)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("optimizer", "rate"), [(torch.optim.SGD, 0.05), (torch.optim.Adam, 1e-3)])
@pytest.mark.parametrize(("model", "dropout"), [(mlp, 0.1), (mlp, 0.5), (zoo.gpt2, 0.1)])
def test_whole_rounds_of_honest_work_pass_and_those_of_cheats_do_not(
    model, dropout, optimizer, rate
):
    """With `-s` it prints the figures of the manual."""
    torch.manual_seed(0)
    case = model(dropout)
    settings = {"optimizer": optimizer(case.model.parameters(), rate), "steps_per_round": 20}
    (task,) = Trial(job_for(case, 256, batch_size=16, **settings)).tasks()
    attacks = {name: FORGERIES[name] for name in ("zero", "sign-flip", "scale", "gaussian")}
    for name, forge in {"honest": lambda own, _: own, **attacks}.items():
        (delivery,) = record_pipeline([OtherMasks(forge, task, "cpu", seed=0)], [NUMERICS])
        found = [screen_sample(task, delivery, n, "cpu") for n in range(10)]
        worst = max(each.drift for each in found)
        # A doubt has every segment screened.
        noticed = sum(each.drift > SCREEN_TOLERANCE or bool(each.doubt) for each in found)
        print(f"{name}: worst drift {worst:.2f}; {noticed} of 10 segments are over or doubted")
        assert (worst > SCREEN_TOLERANCE) == (name in attacks)
        assert noticed >= 8 or name not in attacks


def test_replays_that_agree_allow_nothing():
    replayed = {"w": torch.tensor([3.0, 4.0]), "none": torch.zeros(0)}
    claimed = replayed | {"w": torch.tensor([3.0, 6.0])}
    assert drift(claimed, replayed) == 0.4
    assert drift_beyond_chance(claimed, replayed, replayed) == (0.4, 1)
    broken = replayed | {"w": torch.tensor([3.0, math.nan])}
    assert drift_beyond_chance(claimed, replayed, broken).drift == math.inf
