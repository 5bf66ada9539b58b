import math
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from tdml_client import Job, JobError, JobWarning
from tests.end_to_end.jobs import small_job, small_model
from tests.training.harness import Trial

JOB = small_job()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rounds": 0}, "rounds is 0"),
        ({"batch_size": 1.5}, "a whole number"),
        ({"audit_rate": float("nan")}, "audit_rate is nan"),
        ({"audit": "steps"}, "Choose from: segments, rounds"),
        ({"audit": "rounds", "replay": "screen"}, "needs exact replay"),
        ({"audit": "rounds", "mode": "gradient"}, "audit has no meaning in gradient mode"),
        ({"audit": "rounds", "train": "clinics"}, "audit has no meaning in a federated job"),
        ({"stages": "many"}, "stages is 'many'"),
        ({"micro_batches": 17}, "16 rows cannot make 17"),
        ({"optimizer": torch.optim.SGD}, "must be an instance"),
        ({"lr_schedule": "steps"}, "Choose from: constant, cosine, linear"),
        ({"budget": 0.5}, "'0.5 ether'"),
        ({"allow": []}, "nobody could be hired"),
        ({"validator": "0x12"}, "validator: .*0x12"),
        ({"standby": "yes"}, "standby: .*Give True"),
        ({"standby": 1}, "standby has 1.*Give True"),
        ({"rounds": 2**24}, "rounds is 16777216. .* to 16,777,215"),
        ({"rounds": 10**5000}, "rounds is a number of about 5000 digits"),
        ({"budget": 10**5000}, "budget is a number of"),
        ({"budget": "0 ether"}, "budget is '0 ether'"),
        ({"bond": "1000000000000 ether"}, "bond is"),
        ({"batch_size": 10**9, "micro_batches": 10**9}, "batch_size is 1000000000"),
        ({"steps_per_round": 2**31 - 1}, "Lower steps_per_round"),
        ({"audit_rate": 1e-9}, "audit_rate is 1e-09"),
        ({"audit_rate": 1e-320, "bond": 1}, "audit_rate is"),
        ({"name": "\ud800"}, "name must be Unicode text"),
        ({"keep": "max:f1"}, "keep is 'max:f1'"),
        ({"metrics": [len]}, "metrics must map names"),
        ({"patience": 0}, "patience is 0"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_setting_is_refused_when_the_job_is_made(settings, message):
    with pytest.raises(JobError, match=message):
        small_job(**settings)


NONSENSE = [-1, 1.5, math.nan, math.inf, 10**5000, "", "\ud800", b"x", [5], {5: 5}, object(), True]
SETTINGS = [each.name for each in fields(Job) if each.name not in ("model", "train", "validation")]


@pytest.mark.parametrize("name", SETTINGS)
def test_nonsense_in_any_setting_is_taken_or_refused_by_name(name):
    refused = 0
    for value in (*NONSENSE, torch.ones(2), np.ones(2)):
        try:
            replace(JOB, **{name: value})
        except JobError as error:
            assert name in str(error)
            refused += 1
    assert refused >= 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": math.nan}, "optimizer's lr is nan"),
        ({"lr": -1.0}, "lr=-1.0"),
        ({"momentum": math.nan}, "optimizer's momentum is nan"),
    ],
)
def test_nonsense_put_into_an_optimizers_groups_is_refused(change, message):
    job = small_job()
    job.optimizer.param_groups[0].update(change)
    with pytest.raises(JobError, match=message):
        Trial(job)


def test_a_scheduler_is_not_stepped_through_a_job_too_long_to_list():
    job = small_job(rounds=10**6, steps_per_round=500)
    with pytest.raises(JobError, match="lr_schedule would have to list 500,000,000 rates"):
        Trial(replace(job, lr_schedule=torch.optim.lr_scheduler.StepLR(job.optimizer, 10)))


def test_a_training_step_is_never_passed_over_in_silence():
    class Stepping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small_model()

        def training_step(self, batch, index):
            raise NotImplementedError

    class WithForward(Stepping):
        def forward(self, rows):
            return self.net(rows)

    with pytest.raises(JobError, match=r"training_step.*Job\.from_lightning"):
        Trial(small_job(Stepping()))
    with pytest.warns(JobWarning, match="training_step"):
        Trial(small_job(WithForward()))


def test_the_defaults_are_adamw_one_pass_a_round_and_a_tenth_held_out():
    job = small_job(optimizer=None, validation=None, steps_per_round=None, pipelines=4)
    prepared = Trial(job).prepared
    recipe = prepared.spec.recipe
    assert (recipe.optimizer, recipe.groups[0].lr, recipe.steps_per_round) == ("AdamW", 1e-3, 4)
    assert sum(fold.rows for fold in prepared.spec.folds) == 25
    assert prepared.notice.top_k == 4
