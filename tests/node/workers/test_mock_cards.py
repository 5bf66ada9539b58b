"""How workers treat a card, with stand-ins for PyTorch's CUDA calls. No card is used."""

import dataclasses
import sys
from multiprocessing import Pipe

import pytest
import torch
from msgspec import msgpack
from msgspec.structs import replace

from tdml.graph.runtime.card_kernels import set_card_precision
from tdml.proof.executor import Executor, OutOfMemoryError, WorkerError, WorkerStartError
from tdml.proof.profile import detect_profile
from tdml.proof.trace import Numerics
from tdml.protocol.metadata import Hardware, Listing, pool_of
from tdml.protocol.terms import Role
from tdml.scheduling.panels import pools_of
from tdml_client.preparation import Target, prepare
from tdml_node.runtime import registration
from tdml_node.workers import cards, hardware
from tdml_node.workers.distributed import DistributedExecutor
from tdml_node.workers.pool import ProcessPool, Worker
from tests.cards import ON_CARD
from tests.end_to_end.networks import shared_fork_server
from tests.graph import zoo
from tests.node.workers import work
from tests.training.harness import Trial, job_for


@pytest.fixture(scope="module")
def pool():
    return ProcessPool(shared_fork_server(), dataclasses.replace(ON_CARD, device="cpu", workers=4))


def test_work_goes_on_after_an_error_that_kills_the_context(pool):
    before = pool.run(work.use_mock_card, None)
    with pytest.raises(WorkerError, match="device-side assert"):
        pool.run(work.use_mock_card, "assert")
    after = {pool.run(work.use_mock_card, None) for _ in range(3)}
    assert len(after) == 1 and before not in after


def test_a_result_is_dropped_if_the_card_ran_out_of_memory_on_the_way(pool):
    before = pool.run(work.use_mock_card, None)
    with pytest.raises(OutOfMemoryError):
        pool.run(work.use_mock_card, "memory")
    assert pool.run(work.use_mock_card, None) != before


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_a_card_that_is_gone_is_the_nodes_fault_and_not_the_works(device):
    with pytest.raises(WorkerStartError, match=f"cannot compute on '{device}' here"):
        ProcessPool(shared_fork_server(), dataclasses.replace(ON_CARD, device=device))


@pytest.mark.parametrize(
    ("role", "devices"), [(Role.VALIDATOR, ["cuda A", "cpu"]), (Role.TRAINER, ["cuda A"])]
)
def test_only_a_validator_lists_its_cpu_beside_its_card(role, devices, monkeypatch):
    on_card = replace(detect_profile("cpu", 1), device="cuda A")
    monkeypatch.setattr(Worker, "call", lambda *_: on_card)
    profiles = registration.listed_profiles(dataclasses.replace(ON_CARD, role=role), None)
    assert [each.device for each in profiles] == devices
    listing = Listing(b"", Hardware("cuda", 1, 1, 1), execution_versions=(2,), profiles=profiles)
    assert set(pools_of(listing)) == {pool_of(2, each) for each in profiles}


@pytest.mark.parametrize("has_kernels", [False, True])
def test_a_card_counts_only_if_it_can_run_a_kernel(has_kernels, monkeypatch):
    def ones(*_, device):
        if not has_kernels:
            raise RuntimeError("CUDA error: no kernel image is available for execution")
        return torch.tensor(1)

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (7, 8))
    ours, theirs = Pipe()
    hardware.ask_card(theirs, "cuda")
    assert (msgpack.decode(ours.recv_bytes()) if ours.poll() else None) == (has_kernels * 7 or None)


@pytest.mark.parametrize(
    ("device", "theirs", "ranks", "fits"),
    [
        ("cuda", "cuda A", 2, True),
        ("cuda", "cuda A", 3, False),
        ("cuda:1", "cuda A", 2, False),
        ("cuda:1", "cpu", 3, True),
    ],
)
def test_a_cluster_is_replayed_only_with_a_card_for_each_rank(
    device, theirs, ranks, fits, monkeypatch
):
    own = replace(detect_profile("cpu", 1), device="cuda A")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(Executor, "why_not_replayable", lambda *_: None)
    monkeypatch.setattr(
        ProcessPool, "run", lambda _, call, *rest, **__: call(*rest) if call is cards.count else own
    )
    executor = DistributedExecutor(None, dataclasses.replace(ON_CARD, device=device))
    numerics = Numerics(replace(own, device=theirs, ranks=ranks, parallelism="data"), "")
    obstacle = executor.why_not_replayable(None, None, numerics)
    assert obstacle is None if fits else "need a card each" in obstacle


@pytest.mark.parametrize("version", [1, 2])
def test_only_version_1_jobs_step_with_a_copy_of_all_the_weights(version, monkeypatch):
    job = job_for(zoo.mlp(), optimizer_state="reset")
    trial, stepped = Trial(job), []
    trial.prepared = prepare(job, Target(1, execution_version=version), lambda _: trial.blobs)
    trial.spec = trial.prepared.spec
    sgd = sys.modules["torch.optim.sgd"]
    monkeypatch.setattr(sgd, "_default_to_fused_or_foreach", lambda *_, **__: (False, True))
    monkeypatch.setattr(sgd, "_multi_tensor_sgd", lambda *_, **__: stepped.append(1))
    trial.deliveries()
    assert bool(stepped) == (version == 1)


def test_only_version_1_jobs_keep_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    for device, version, due in [("cuda", 2, False), ("cpu", 1, False), ("cuda:1", 1, True)]:
        set_card_precision(device, version)
        assert torch.backends.cudnn.allow_tf32 is due
