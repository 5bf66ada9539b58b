"""A synchronous step over real processes, beside DDP on gloo. Both train the reference CNN."""

import tempfile
import time
from itertools import pairwise
from statistics import median

import torch
import torch.distributed as dist
import torch.nn.functional as F

from examples.fashion_mnist import load, reference_cnn
from tdml_client import Job, LocalNetwork

TRAINERS, BATCH, STEPS, ROUNDS = 2, 64, 50, 4


def tdml_seconds() -> float:
    """The median of the warm rounds, audits and the chain included, over their steps."""
    (images, labels), model = load("train"), reference_cnn()
    job = Job(
        model,
        train=(images[:12_800], labels[:12_800]),
        validation=(images[-256:], labels[-256:]),
        loss=F.cross_entropy,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9),
        mode="gradient",
        pipelines=TRAINERS,
        servers=1,
        batch_size=BATCH,
        rounds=ROUNDS,
        steps_per_round=STEPS,
    )
    with LocalNetwork(servers=1, trainers=TRAINERS) as network:
        closes = [time.monotonic() for _ in network.client().submit(job).follow()]
    return median(after - before for before, after in pairwise(closes)) / STEPS


def ddp_seconds() -> float:
    answers = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"file://{folder}/meeting", answers), TRAINERS)
    return answers.get()


def _rank(rank: int, rendezvous: str, answers) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=TRAINERS)
    images, labels = load("train")
    model = torch.nn.parallel.DistributedDataParallel(reference_cnn())
    optimizer, closes = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), []
    for _ in range(ROUNDS):
        for rows in torch.randint(12_800, (STEPS, BATCH)):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        closes.append(time.monotonic())
    if rank == 0:
        answers.put(median(after - before for before, after in pairwise(closes)) / STEPS)
    dist.destroy_process_group()
