import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from tdml.core import FormatError
from tdml.core.tensors import pack, unpack
from tdml.training.optimizer_export import describe_optimizer
from tdml.training.optimizers import STATE_SLOTS, StageOptimizer
from tdml.training.stage_round import StageRound
from tdml_client import Job, JobError
from tdml_client.job import later_settings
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


def adagrad_trial(start):
    torch.manual_seed(0)
    case = zoo.mlp()
    first, *rest = case.model.parameters()
    groups = [{"params": [first], "initial_accumulator_value": 9.0}, {"params": rest}]
    optimizer = torch.optim.Adagrad(groups, lr=0.1, initial_accumulator_value=start)
    return Trial(job_for(case, optimizer=optimizer))


def test_adagrads_sums_start_where_the_loops_do():
    trial = adagrad_trial(1.0)
    assert largest_gap(trial.train(), trial.plain_loop()) <= 1e-6
    assert later_settings(trial.job) == ["initial_accumulator_value"]


def test_version_1_still_starts_adagrads_sums_at_zero():
    trial = adagrad_trial(1.0)
    optimizer = StageOptimizer(trial.spec.recipe, dict(trial.job.model.named_parameters()), 1)
    assert {float(value.max()) for value in optimizer.state().values()} == {0.0}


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


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users = nn.Embedding(30, 6, sparse=True)
        self.hidden, self.head = nn.Linear(6, 6), nn.Linear(6, 1)
        self.items = nn.EmbeddingBag(30, 6, sparse=True)

    def forward(self, users, items):
        return self.head(self.hidden(self.users(users)).tanh() * self.items(items))[:, 0]

    def split(self, chosen):
        return chosen, [each for each in self.parameters() if all(each is not c for c in chosen)]


def sparse_adam(model):
    tables, rest = model.split([model.users.weight, model.items.weight])
    return [torch.optim.SparseAdam(tables, lr=0.05), torch.optim.Adam(rest, lr=0.01)]


def muon(model):
    matrices, rest = model.split([model.hidden.weight])
    return [torch.optim.Muon(matrices, lr=0.02), SGD(rest, lr=0.1)]


SEVERAL = {
    "SparseAdam": sparse_adam,
    "Muon": muon,
    "momentum": lambda model: [SGD(model.parameters(), lr=0.1, momentum=0.9)],
    "Adagrad": lambda model: [torch.optim.Adagrad(model.parameters(), lr=0.1)],
}


def ratings():
    random = torch.Generator().manual_seed(0)
    users, items = (torch.randint(30, size, generator=random) for size in [(40,), (40, 2)])
    return DataLoader(TensorDataset(users, items, torch.randn(40, generator=random)), 8)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("name", SEVERAL)
def test_sparse_gradients_and_several_optimizers_go_on_as_the_loop_would(name, stages):
    model, loader = Recommender(), ratings()
    optimizers = SEVERAL[name](model)
    scheduler = lr_scheduler.ExponentialLR(optimizers[-1], 0.9)

    def epoch():
        for *inputs, target in loader:
            model.zero_grad()
            F.mse_loss(model(*inputs), target).backward()
            for each in (*optimizers, scheduler):
                each.step()

    epoch()  # so that they hold state
    settings = {"optimizer": optimizers, "lr_schedule": [scheduler], "stages": stages}
    trial = Trial(Job(model, train=loader, loss=F.mse_loss, epochs=2, **settings))
    trained = trial.train(stages)
    assert largest_gap(trained, model.state_dict()) > 0.01
    epoch()
    epoch()
    assert largest_gap(trained, model.state_dict()) <= 1e-5


def test_optimizers_that_do_not_go_together_are_refused():
    model = Recommender()
    for optimizer, message in [
        (torch.optim.SparseAdam(model.parameters()), "'hidden.weight', whose gradient is dense"),
        ([SGD(model.parameters()), SGD(model.head.parameters())], "Two optimizers hold"),
    ]:
        with pytest.raises(JobError, match=message):
            Trial(Job(model, train=ratings(), loss=F.mse_loss, optimizer=optimizer))
