"""Whole rounds of portable jobs, in every mode, on machines that differ in all that they may."""

import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from tdml.arithmetic.portable.kernel import KERNELS, only_backends
from tdml.core import digest_of
from tdml.core.blobs import MemoryBlobs
from tdml.core.tensors import pack, unpack
from tdml.judging.combiner import score_model
from tdml.judging.context import Stores
from tdml.judging.update_bound import weights_norm
from tdml.modes.local_sgd.aggregate import aggregate
from tdml.modes.local_sgd.inspection import update_norm
from tdml.proof import pipeline
from tdml.proof.probe import Probe, run_probe
from tdml.proof.recording import record_round
from tdml.training.batching import micro_shapes
from tdml.training.data import ShardWriter
from tdml.training.spec import Assignment, Task
from tdml_client import Job
from tdml_client.map_jobs import prepare_map
from tdml_client.preparation import Target
from tests.arithmetic.other_machine import OtherMachine
from tests.end_to_end.jobs import blobs, small_job
from tests.modes.parameter_server.test_training import Exchange
from tests.training.harness import NUMERICS, Trial, UnpinnedExecutor, largest_gap, largest_move
from tests.training.test_optimizers import SEVERAL, Recommender, ratings

SMALL = {"arithmetic": "portable", "rounds": 1, "steps_per_round": 2, "train": blobs(64)}
DIVERGING = {"lr": 1e30, "steps_per_round": 3}


@contextmanager
def other_machine():
    """The definition alone, where all that IEEE 754 leaves open comes out otherwise."""
    with only_backends(()), OtherMachine():
        yield


def record_elsewhere(*args):
    with other_machine():
        return record_round(*args)


@pytest.fixture
def rerun_elsewhere(monkeypatch):
    def rerun(tasks, claims=()):
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "record_round", record_elsewhere)
            return pipeline.rerun_pipeline(tasks, NUMERICS, "cpu", claims)

    return rerun


def traces(deliveries):
    return [(each.leaves, each.update) for each in deliveries]


def model(*middle):
    """Its first weight is large enough for the sparse codec to thin it."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(12, 200), nn.ReLU(inplace=True), nn.Linear(200, 8), *middle, nn.Linear(8, 3)
    )


def with_adamw(network, lr=0.01, **settings):
    return SMALL | {"optimizer": torch.optim.AdamW(network.parameters(), lr)} | settings


def holds_nan(trial, delivery):
    parts = (unpack(trial.blobs.get(digest)) for digest in delivery.update.parts.values())
    return any(each.isnan().any() for part in parts for each in part.values())


@pytest.mark.parametrize(
    "settings",
    [
        {"compression": "sparse", "aggregator": "multi-krum", "top_k": 2, "lr_schedule": "cosine"},
        pytest.param(
            {"compression": "int8", "aggregator": "median", "outer_momentum": 0.5, "outer_lr": 0.7},
            marks=pytest.mark.exhaustive,
        ),
        {"compression": "bf16", "aggregator": "mean", **DIVERGING},
    ],
    ids=["sparse", "int8", "diverging"],
)
def test_local_steps_and_their_aggregate_are_the_same_on_another_machine(settings, rerun_elsewhere):
    torch.manual_seed(0)
    network = model(nn.BatchNorm1d(8), nn.Dropout(0.2), spectral_norm(nn.Linear(8, 8)))
    common = {"clip_norm": 0.1, "micro_batches": 2, "stages": 2}
    trial = Trial(small_job(network, pipelines=3, **with_adamw(network, **common | settings)))
    delivered = [trial.deliveries(2, pipeline=number) for number in range(3)]
    assert traces(rerun_elsewhere(trial.tasks(2))) == traces(delivered[0])
    assert holds_nan(trial, delivered[0][0]) == ("lr" in settings)
    updates = {
        number: {part: digest for each in stages for part, digest in each.update.parts.items()}
        for number, stages in enumerate(delivered)
    }
    spec, start, store = trial.spec, trial.prepared.model_digest, trial.blobs

    def judged():
        stores, losses = Stores(store, store, {}, store), dict.fromkeys(updates, 0.0)
        job = UnpinnedExecutor(), spec, trial.prepared.notice, 1, start
        weights = {0: 3.0, 1: 4.0, 2: 7.0}
        kept, merged = aggregate(*job, losses, updates, stores, store, weights, {1: 0.3})
        norms = update_norm(spec, updates[0], store), weights_norm(spec, merged, store)
        return kept, merged, str(norms), score_model(spec, merged, [0], stores, "cpu")

    with other_machine():
        expected = judged()
    assert judged() == expected


def test_a_federated_round_is_the_same_on_another_machine(rerun_elsewhere):
    trial = Trial(small_job(model(), **SMALL | {"train": "clinics"}))
    (writer := ShardWriter(trial.blobs)).add(dict(zip("01", blobs(40), strict=True)))
    place = Assignment(1, 0, 0, trial.cuts(1), trial.prepared.model_digest)
    tasks = [Task(trial.spec, place, *[trial.blobs] * 3, writer.finish(), trial.blobs)]
    assert traces(rerun_elsewhere(tasks)) == traces(pipeline.rerun_pipeline(tasks, NUMERICS, "cpu"))


@pytest.mark.parametrize(
    "settings",
    [
        {"consistency": "async", "compression": "sparse", "clip_norm": 0.1},
        pytest.param({"coding": "repetition", "clip_norm": 0.1}, marks=pytest.mark.exhaustive),
        pytest.param({"coding": "biregular", "pipelines": 12}, marks=pytest.mark.exhaustive),
        {"compression": "int8", **DIVERGING},
    ],
    ids=["stale", "coded", "hadamard", "diverging"],
)
def test_gradient_mode_is_the_same_on_another_machine(settings, rerun_elsewhere):
    network = model()
    common = {"pipelines": 3, "servers": 2, "batch_size": 4}
    exchange = Exchange(network, **with_adamw(network, **common | settings))
    found = rerun_elsewhere(exchange.tasks, exchange.deliveries)
    assert traces(found) == traces(exchange.deliveries)
    assert holds_nan(exchange, found[-1]) == ("lr" in settings)


@pytest.mark.parametrize("mode", ["predict", "evaluate"])
def test_a_map_job_is_the_same_on_another_machine(mode, rerun_elsewhere):
    (rows, labels), store = blobs(16), MemoryBlobs()
    rows[-1, :2] = torch.tensor([math.inf, -math.inf])
    data = {"train": rows, "loss": None}
    if mode == "evaluate":
        data = {"train": (rows, labels), "loss": F.cross_entropy}
    job = Job(model(nn.Softmax(1)), batch_size=8, arithmetic="portable", **data)
    prepared = prepare_map(mode, job, Target(1), lambda _: store)
    assert prepared.spec.arithmetic.portable
    place = Assignment(1, 0, 0, (prepared.spec.blocks[-1].stop,), prepared.model_digest, (0,))
    tasks = [Task(prepared.spec, place, store, store, store)]
    assert traces(rerun_elsewhere(tasks)) == traces(pipeline.rerun_pipeline(tasks, NUMERICS, "cpu"))


class Residual(nn.Module):
    """It writes in place, both where nothing else can see that and where a view can."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.drop, self.head = nn.BatchNorm2d(8), nn.Dropout(0.1), nn.Linear(32, 3)

    def forward(self, rows):
        x = self.first(rows.view(-1, 3, 2, 2)).relu_()
        y = self.norm(self.second(x))
        y += x
        y[:, :2] *= 0.5
        return self.head(self.drop(y.contiguous().flatten(1)))


def test_no_cut_thread_count_or_backend_changes_the_model(monkeypatch):
    network = Residual()
    settings = {"clip_norm": 0.5, "micro_batches": 2, "stages": 3}
    trial = Trial(small_job(network, pipelines=1, **with_adamw(network, rounds=2, **settings)))
    digests = {digest_of(pack(trial.train(stages))) for stages in (1, 2, 3)}
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        digests.add(digest_of(pack(trial.train())))
    finally:
        torch.set_num_threads(usual)
    for names in (
        [],
        *([name] for name in {each.name for kernel in KERNELS for each in kernel.backends}),
    ):

        def record(*args, names=names):
            with only_backends(names):
                return record_round(*args)

        monkeypatch.setattr(pipeline, "record_round", record)
        digests.add(digest_of(pack(trial.train())))
    assert len(digests) == 1


@pytest.mark.parametrize(("arithmetic", "share"), [("portable", 1e-4), ("portable-fast", 1e-2)])
def test_a_portable_job_follows_the_plain_loop(arithmetic, share):
    settings = {"arithmetic": arithmetic, "rounds": 2, "steps_per_round": 4, "clip_norm": 0.5}
    trial = Trial(small_job(pipelines=1, micro_batches=2, **settings))
    trained = trial.train()
    assert 0 < largest_gap(trained, trial.plain_loop()) < share * largest_move(trial, trained)


class TwoHeads(nn.Module):
    """The first head's output crosses every cut."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.early, self.first = nn.Linear(12, 3), nn.Linear(12, 16)
        self.second, self.late = nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, rows):
        return self.early(rows), self.late(self.second(self.first(rows).tanh()).tanh())


def two_losses(outputs, labels, ignored):
    early, late = outputs
    return F.cross_entropy(late, labels) + F.cross_entropy(early, labels, ignore_index=ignored)


@pytest.mark.parametrize("masked", [False, True])
def test_a_value_that_gets_no_gradient_gets_none_across_a_cut(masked):
    """Zeros would have AdamW decay the early head. They are due only if no loss has a label."""
    network, rows = TwoHeads(), blobs(4)[0]
    labels = torch.tensor([0, *[-100 if masked else 0] * 3])
    loss = partial(two_losses, ignored=-100 if masked else 0)
    settings = {"train": (rows, labels), "batch_size": 2, "micro_batches": 2, "stages": 3}
    trial = Trial(small_job(network, pipelines=1, loss=loss, **with_adamw(network, **settings)))
    whole = trial.train(1)
    assert torch.equal(whole["early.weight"], network.early.weight) != masked
    assert {digest_of(pack(trial.train(n))) for n in (2, 3)} == {digest_of(pack(whole))}


class TwoHalves(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(36)), nn.Parameter(torch.zeros(36))

    def forward(self, rows):
        return rows @ (self.first.view(12, 3) + self.second.view(12, 3))


def test_weights_that_get_views_of_one_gradient_each_sum_their_own():
    trial = Trial(small_job(TwoHalves(), pipelines=1, micro_batches=2, **SMALL))
    trained = trial.train()
    assert largest_gap(trained, trial.plain_loop()) < 1e-4 * largest_move(trial, trained)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.filterwarnings("error:On the first rows")
def test_sparse_gradients_and_a_users_optimizer_state_go_on_as_the_loop_would(rerun_elsewhere):
    network, loader = Recommender(), ratings()
    optimizers = SEVERAL["SparseAdam"](network)

    def epoch():
        for *inputs, target in loader:
            network.zero_grad()
            F.mse_loss(network(*inputs), target).backward()
            for each in optimizers:
                each.step()

    epoch()  # so that they hold state
    settings = {"optimizer": optimizers, "micro_batches": 3, "arithmetic": "portable"}
    trial = Trial(Job(network, train=loader, loss=F.mse_loss, epochs=1, **settings))
    trained = trial.train()
    assert traces(rerun_elsewhere(trial.tasks())) == traces(trial.deliveries())
    epoch()
    assert largest_gap(trained, network.state_dict()) < 1e-3 * largest_move(trial, trained)


def test_a_probe_is_the_same_on_another_machine():
    trial = Trial(small_job(model(nn.Dropout(0.5)), stages=2, **SMALL))
    for stage in range(2):
        probe = Probe(trial.cuts(2), stage, (tuple(micro_shapes(trial.spec.recipe, 4)),))
        expected = run_probe(trial.spec, probe, "cpu")
        with other_machine():
            assert run_probe(trial.spec, probe, "cpu") == expected
