"""The transformer in two stages under `torch.distributed.pipelining`: 1F1B, on gloo."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.multiprocessing.spawn import start_processes

from benchmarks.speed.models import build_model, build_optimizer, load_rows, loss
from benchmarks.speed.workload import Workload, finish, mark

_CUT = 3  # the embedding and two blocks; then two blocks and the head


def _run_stage(rank: int, workload: Workload, rendezvous: Path) -> None:
    dist.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=2)
    model = build_model(workload)[_CUT:] if rank else build_model(workload)[:_CUT]
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, workload.micro_batches, loss_fn=loss)
    optimizer = build_optimizer(model, workload)
    text, following = load_rows(workload, 0, workload.rows)
    for _ in range(workload.rounds):
        for first in range(0, workload.rows, workload.batch_size):
            batch = slice(first, first + workload.batch_size)
            optimizer.zero_grad()
            if rank:
                schedule.step(target=following[batch], return_outputs=False)
            else:
                schedule.step(text[batch], return_outputs=False)
            optimizer.step()
        if not rank:  # the first stage ends each step last
            mark("round")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = Workload.from_command_line(), Path(folder) / "meeting"
        start_processes(_run_stage, arguments, 2, start_method="fork")
    mark("model")
    finish()
