"""A stage over two real ranks, as a validator runs it for an audit."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from msgspec import structs
from torch import nn

from tdml.core.tensors import unpack
from tdml.crypto.encryption import new_key
from tdml.proof.replay import Sample, replay, replay_sample
from tdml.proof.trace import Numerics
from tdml.protocol.terms import Role
from tdml.storage.folder import FolderStore
from tdml.storage.vault import Vault
from tdml.training.spec import Assignment, Task
from tdml_client.preparation import Target, prepare
from tdml_node.compute.round_runner import train
from tdml_node.settings import NodeSettings
from tdml_node.workers.distributed import (
    _FOLLOW,
    DistributedExecutor,
    DistributedWorker,
    Rendezvous,
)
from tdml_node.workers.pool import start_worker
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import shared_fork_server
from tests.node.workers import ranks


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    nowhere = {
        "home": tmp_path_factory.mktemp("bench"),
        "rpc_url": "",
        "contract": "",
        "password": "",
    }
    settings = NodeSettings(role=Role.VALIDATOR, memory_bytes=2**31, **nowhere)
    return DistributedExecutor(shared_fork_server(), settings)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Tasks for a model with a large embedding and a large linear layer, by number of stages."""
    vault = Vault(FolderStore(tmp_path_factory.mktemp("blobs"), synced=False), new_key())
    torch.manual_seed(0)
    layers = [nn.Embedding(300, 64), nn.Flatten(), nn.Linear(256, 96), nn.Tanh(), nn.Linear(96, 3)]
    model, rows = nn.Sequential(*layers), (torch.randint(300, (37, 4)), torch.randint(3, (37,)))
    job = small_job(model, train=rows, validation=rows, stages=2, clip_norm=1.0, batch_size=17)
    prepared = prepare(job, Target(1), lambda _: vault)
    stops = tuple(block.stop for block in prepared.spec.blocks)

    def tasks(cuts):
        places = [Assignment(1, 0, n, cuts, prepared.model_digest) for n in range(len(cuts))]
        return [Task(prepared.spec, place, vault, vault, vault) for place in places]

    return {1: tasks(stops[-1:]), 3: tasks(stops)}


def update_of(task, delivery):
    return [unpack(task.artifacts.get(digest)) for digest in delivery.update.parts.values()]


@pytest.mark.parametrize("parallelism", ["data", "tensor"])
def test_two_ranks_match_one_to_rounding_and_replay_to_the_bit(executor, pipeline, parallelism):
    (task,), two = pipeline[1], structs.replace(executor.profile, ranks=2, parallelism=parallelism)
    (alone,) = executor.run(ranks.deliver, [task], Numerics(executor.profile, "0" * 64))
    (spread,) = executor.run(ranks.deliver, [task], Numerics(two, "0" * 64), profile=two)
    torch.testing.assert_close(
        update_of(task, spread), update_of(task, alone), atol=1e-6, rtol=1e-4
    )
    assert spread.update != alone.update, "the ranks did not share the work"
    assert executor.run(replay, task, spread, range(2, 4), "cpu", profile=two) is None
    assert executor.run(replay_sample, task, spread, 2, "cpu", profile=two) == Sample(0)


@pytest.mark.parametrize("parallelism", ["data", "tensor"])
def test_a_middle_stage_over_two_ranks_gives_its_neighbours_what_one_would(
    executor, pipeline, parallelism
):
    tasks, two = pipeline[3], structs.replace(executor.profile, ranks=2, parallelism=parallelism)
    alone = executor.run(ranks.deliver, tasks, Numerics(executor.profile, "0" * 64))[1]
    spread = executor.run(ranks.redo, tasks[1], alone, profile=two)
    for mine, theirs in zip(spread.sent, alone.sent, strict=True):
        sent = [unpack(tasks[1].artifacts.get(each.payload)) for each in (mine, theirs)]
        torch.testing.assert_close(*sent, atol=1e-5, rtol=1e-4)


@pytest.mark.exhaustive
def test_ranks_send_and_receive_payloads_that_never_touch_the_disk(executor, pipeline, tmp_path):
    tasks, two = pipeline[3], structs.replace(executor.profile, ranks=2, parallelism="tensor")
    alone = executor.run(ranks.deliver, tasks, Numerics(executor.profile, "0" * 64))[1]
    expected, stored = executor.run(ranks.redo, tasks[1], alone, profile=two), tasks[1].artifacts
    heard, sent = iter(alone.received), []
    payloads = (stored.get(each.message.payload) for each in alone.received)
    transport = SimpleNamespace(
        send=lambda message, payload: sent.append((message, b"".join(payload))),
        receive_any=lambda _: next(heard),
        take_payload=lambda: next(payloads),
        note_progress=lambda _: None,
    )
    task = replace(tasks[1], artifacts=Vault(FolderStore(tmp_path, synced=False), new_key()))
    first = Rendezvous(str(tmp_path / "rendezvous"), 2, "tensor", "cpu")
    node = executor._forks, executor._settings
    follower = start_worker(*node, _FOLLOW, replace(first, rank=1))
    with closing(DistributedWorker(*node, lambda: first)) as worker:
        try:
            delivery = worker.call(train, task, alone.numerics, "cpu", transport=transport)
        finally:
            follower.stop()
    assert delivery == expected
    assert sent[0] == (expected.sent[0], stored.get(expected.sent[0].payload))
    assert not any(each.payload in task.artifacts for each in delivery.sent)


def test_with_tensor_parallelism_each_rank_holds_half_of_the_large_weights(executor, pipeline):
    two = structs.replace(executor.profile, ranks=2, parallelism="tensor")
    assert executor.run(ranks.held_share, pipeline[1][0], profile=two) == {
        "0.weight": 0.5,
        "2.weight": 0.5,
    }


class Penalised(nn.Module):
    """A mean over the rows crosses every cut, beside the activations."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(12, 16), nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, rows):
        hidden = self.first(rows)
        penalty = hidden.square().mean()
        return self.last(self.second(hidden.tanh()).tanh()) * penalty


def test_data_parallel_ranks_agree_on_a_value_that_is_reduced_over_rows(executor, tmp_path):
    vault = Vault(FolderStore(tmp_path, synced=False), new_key())
    torch.manual_seed(0)
    prepared = prepare(small_job(Penalised(), stages=2), Target(1), lambda _: vault)
    cuts = tuple(block.stop for block in prepared.spec.blocks[-2:])
    places = [Assignment(1, 0, n, cuts, prepared.model_digest) for n in range(2)]
    tasks = [Task(prepared.spec, place, vault, vault, vault) for place in places]
    two = structs.replace(executor.profile, ranks=2, parallelism="data")
    alone = executor.run(ranks.deliver, tasks, Numerics(executor.profile, "0" * 64))[0]
    spread = executor.run(ranks.redo, tasks[0], alone, profile=two)
    sent = [unpack(vault.get(each.sent[-1].payload)) for each in (spread, alone)]
    assert any(value.dim() == 0 for value in sent[0].values())
    torch.testing.assert_close(*sent, atol=1e-5, rtol=1e-4)
    assert executor.run(replay, tasks[0], spread, range(1, 3), "cpu", profile=two) is None
