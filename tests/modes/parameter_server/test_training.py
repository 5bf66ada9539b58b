"""Gradient mode's arithmetic and protocol, with every peer in one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.core import JobError, derive_seed
from tdml.core.blobs import MemoryBlobs
from tdml.core.tensors import unpack
from tdml.modes import work_for
from tdml.modes.parameter_server import log
from tdml.modes.parameter_server.config import ParameterServerConfig
from tdml.proof.pipeline import record_pipeline, rerun_pipeline
from tdml.proof.profile import detect_profile
from tdml.proof.replay import replay
from tdml.proof.trace import Numerics
from tdml.training.data import Batches, join
from tdml.training.spec import Assignment, Task
from tdml_client.preparation import Target, prepare
from tests.end_to_end.jobs import small_job, small_model

NUMERICS = Numerics(detect_profile("cpu", 1), "0" * 64)


def staleness(entries):
    """For each gradient that was applied, how many versions old its weights were by then."""
    applied = [entry for entry in entries if log.advances(entry)]
    return [
        version - basis for version, entry in enumerate(applied) for basis in entry if basis >= 0
    ]


class Exchange:
    """One round of a job."""

    def __init__(self, model, **settings):
        self.model, self.blobs = model, MemoryBlobs()
        self.job = small_job(model, **{"mode": "gradient", "pipelines": 4, "servers": 3} | settings)
        prepared = prepare(self.job, Target(self.job.pipelines), lambda _: self.blobs)
        self.spec, config = prepared.spec, prepared.spec.read_config(ParameterServerConfig)
        peers = tuple(range(config.trainers + config.servers))
        cuts, start = (self.spec.blocks[-1].stop,), prepared.model_digest
        shards = [config.shards_of(n) if n < config.trainers else () for n in peers]
        self.tasks = [
            Task(self.spec, Assignment(1, 0, n, cuts, start, shards[n], peers), *[self.blobs] * 3)
            for n in peers
        ]
        works = [work_for(task, "cpu") for task in self.tasks]
        self.deliveries = record_pipeline(works, [NUMERICS] * len(peers))
        self.trainers, self.servers = (
            self.deliveries[: config.trainers],
            self.deliveries[config.trainers :],
        )

    def weights(self):
        held = [each for server in self.servers for each in server.update.parts.items()]
        assert len(set(held)) == len(dict(held)), "replicas disagree"
        return {k: v for _, digest in held for k, v in unpack(self.blobs.get(digest)).items()}

    def log(self):
        (digest,) = {server.update.log for server in self.servers}
        return unpack(self.blobs.get(digest))["log"].tolist()

    def uploaded_bytes(self):
        return sum(len(self.blobs.get(m.payload)) for each in self.trainers for m in each.sent)

    def assert_equals_one_process(self, optimizer):
        model, recipe = copy.deepcopy(self.model), self.spec.recipe
        optimizer = optimizer(model.parameters())
        shards = [
            Batches(
                shard, self.blobs, recipe.epoch(shard.rows), derive_seed(recipe.seed, "order", n)
            )
            for n, shard in enumerate(self.spec.shards)
        ]
        for step in range(recipe.steps_per_round):
            batch = join([shard.batch(step) for shard in shards])
            optimizer.zero_grad()
            F.cross_entropy(model(batch["0"]), batch["1"]).backward()
            optimizer.step()
        torch.testing.assert_close(self.weights(), dict(model.state_dict()), atol=2e-6, rtol=1e-5)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def test_synchronous_training_over_three_servers_equals_one_process_on_the_combined_batch():
    Exchange(small_model(), steps_per_round=6).assert_equals_one_process(sgd)


@pytest.mark.parametrize(
    ("family", "trainers"), [("coset", 10), ("biregular", 14), ("repetition", 6)]
)
def test_an_exact_code_changes_nothing_without_stragglers(family, trainers):
    rows = (torch.randn(1120, 12), torch.randint(3, (1120,)))
    settings = {"coding": family, "pipelines": trainers, "backup_workers": 0, "steps_per_round": 2}
    Exchange(small_model(), train=rows, **settings).assert_equals_one_process(sgd)


def test_only_the_touched_rows_of_an_embedding_table_travel():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20_000, 8), nn.Flatten(), nn.Linear(32, 3))
    rows = (
        torch.randint(20_000, (256, 4)) % torch.tensor([20_000, 20_000, 9, 9]),
        torch.randint(3, (256,)),
    )
    exchange = Exchange(model, train=rows, validation=rows)
    exchange.assert_equals_one_process(sgd)
    largest = max(
        len(exchange.blobs.get(m.payload)) for each in exchange.deliveries for m in each.sent
    )
    assert largest < model[0].weight.nbytes / 100


@pytest.mark.parametrize("bound", [0, 1, 2])
def test_no_gradient_is_applied_beyond_the_staleness_bound(bound):
    entries = Exchange(small_model(), consistency=bound).log()
    assert max(staleness(entries)) == bound
    assert any(log.DROPPED in entry for entry in entries), "the bound was never put to the test"


def test_without_a_bound_every_gradient_is_applied_however_stale():
    entries = Exchange(small_model(), consistency="async").log()
    assert len(staleness(entries)) == len(entries) == 4 * 4
    assert max(staleness(entries)) >= 3


def test_a_step_with_backup_workers_goes_on_without_the_last():
    entries = Exchange(small_model(), backup_workers=1).log()
    applied = [sum(mark >= 0 for mark in entry) for entry in entries if log.advances(entry)]
    assert applied == [3, 3, 3, 3]


@pytest.mark.parametrize(
    "settings",
    [
        {"consistency": "async", "compression": "int8", "clip_norm": 0.5},
        {"coding": "bibd", "pipelines": 7},
    ],
)
def test_every_segment_of_every_peer_replays_from_its_checkpoint(settings):
    exchange = Exchange(small_model(), **settings)
    for task, delivery in zip(exchange.tasks, exchange.deliveries, strict=True):
        assert delivery.flaw(task.assignment, 4) is None
        assert not any(replay(task, delivery, range(n, n + 1), "cpu") for n in range(4))
    assert (
        rerun_pipeline(exchange.tasks, NUMERICS, "cpu", exchange.deliveries) == exchange.deliveries
    )


def test_losing_a_server_moves_only_its_own_parameters():
    config = ParameterServerConfig(trainers=1, servers=5, replicas=2, synchronous=True)
    names = [f"layer{n}.weight" for n in range(500)]
    before, after = ({n: config.holders(n, range(count)) for n in names} for count in (5, 4))
    assert all(before[name] == after[name] for name in names if 4 not in before[name])
    assert all(before[name][1] == after[name][0] for name in names if before[name][0] == 4)
    firsts = [holders[0] for holders in before.values()]
    assert all(50 < firsts.count(server) < 150 for server in range(5))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "gradient", "coding": "bibd", "pipelines": 6}, "7"),
        ({"mode": "gradient", "coding": "coset", "consistency": "async"}, "coding has no meaning"),
        ({"mode": "gradient", "stages": 2}, "stages has no meaning"),
        ({"mode": "gradient", "servers": 3}, "2 trainers need 1 to 2 servers"),
        ({"mode": "gradient", "backup_workers": 2}, "leaves none"),
        ({"consistency": 3}, "consistency has no meaning"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(JobError, match=message):
        small_job(**settings)
