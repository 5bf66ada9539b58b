"""The same model on each rank under `DistributedDataParallel`, on gloo."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from torch.nn.parallel import DistributedDataParallel

from benchmarks.speed.models import build_model, build_optimizer, load_rows, loss
from benchmarks.speed.workload import Workload, finish, mark


def _run_rank(rank: int, workload: Workload, rendezvous: Path) -> None:
    ranks = workload.pipelines
    dist.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=ranks)
    model = DistributedDataParallel(build_model(workload))
    optimizer = build_optimizer(model, workload)
    features, labels = load_rows(workload, rank * workload.shard_rows, workload.shard_rows)
    for _ in range(workload.rounds):
        for picked in torch.randperm(len(labels)).split(workload.batch_size):
            optimizer.zero_grad()
            loss(model(features[picked]), labels[picked]).backward()
            optimizer.step()
        if not rank:
            mark("round")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload.from_command_line()
        arguments = workload, Path(folder) / "meeting"
        start_processes(_run_rank, arguments, workload.pipelines, start_method="fork")
    mark("model")
    finish()
