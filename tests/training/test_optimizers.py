import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler

from tdml.core import FormatError, JobError
from tdml.core.tensors import pack, unpack
from tdml.training.optimizers import STATE_SLOTS, describe_optimizer
from tdml.training.stage_round import StageRound
from tests.graph import zoo
from tests.training.harness import Trial, job_for, largest_gap

EXTRAS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.9, "centered": True}}


def saved(work):
    return b"".join(pack(work.checkpoint()))


@pytest.mark.parametrize("name", STATE_SLOTS)
def test_a_restored_checkpoint_carries_on_to_the_same_bits(name):
    case = zoo.cnn()
    optimizer = getattr(torch.optim, name)(case.model.parameters(), lr=0.01, **EXTRAS.get(name, {}))
    (task,) = Trial(job_for(case, optimizer=optimizer)).tasks()
    unbroken, resumed = StageRound(task), StageRound(task)
    unbroken.begin()
    unbroken.run_segment(0, None)
    resumed.restore(unpack(bytearray(halfway := saved(unbroken))))
    assert saved(resumed) == halfway
    for work in (unbroken, resumed):
        work.run_segment(1, None)
        work.run_segment(2, None)
    assert saved(resumed) == saved(unbroken) != halfway


@pytest.mark.parametrize("name", sorted(set(STATE_SLOTS) - {"SGD", "Adam", "AdamW"}))
def test_the_rarer_optimizers_match_a_plain_loop_too(name):
    case = zoo.mlp()
    trial = Trial(job_for(case, optimizer=getattr(torch.optim, name)(case.model.parameters())))
    assert largest_gap(trial.train(), trial.plain_loop()) <= 1e-6


def test_a_checkpoint_of_another_stage_is_refused():
    first, second = map(StageRound, Trial(job_for(zoo.mlp(), stages=2)).tasks(2))
    first.begin()
    with pytest.raises(FormatError, match="does not hold this stage's weights"):
        second.restore(first.checkpoint())


def test_an_optimizer_that_cannot_travel_is_refused():
    class Custom(SGD):
        pass

    model = nn.Linear(2, 2)
    for optimizer in (Custom(model.parameters()), torch.optim.LBFGS(model.parameters())):
        with pytest.raises(JobError, match=r"cannot travel as data.*AdamW"):
            describe_optimizer(optimizer, model)
    with pytest.raises(JobError, match="not in the model"):
        describe_optimizer(SGD(nn.Linear(2, 2).parameters()), model)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lr_scheduler.ReduceLROnPlateau, "depends on results"),
        (lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.1, 10), "cycle_momentum=False"),
        (lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.1, 5, cycle_momentum=False), "step 6 of 10"),
    ],
)
def test_a_scheduler_that_cannot_travel_is_refused(build, message):
    model = nn.Linear(2, 2)
    optimizer = SGD(model.parameters(), momentum=0.9)
    with pytest.raises(JobError, match=message):
        describe_optimizer(optimizer, model, build(optimizer), 10)
