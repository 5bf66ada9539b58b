"""Training a workload in a plain loop, or as a job that is given the loop's own settings."""

import copy
import math

import torch
from torch import nn

from benchmarks.convergence.workloads import WORKLOADS, Workload
from benchmarks.rounds import simulate
from tdml.proof.profile import pin_numerics
from tdml_client import Job
from tdml_node.workers.allocator import keep_freed_memory

LOOP = 0
"""In place of a number of pipelines."""


def train(name: str, pipelines: int, seed: int, compression: str | None = None) -> dict[str, float]:
    pin_numerics(1)
    keep_freed_memory(2**28)
    workload = WORKLOADS[name]()
    torch.manual_seed(seed)
    model = workload.model()
    optimizer = workload.optimizer(model.parameters())
    steps = workload.epochs * math.ceil(len(workload.train[1]) / workload.batch_size)
    schedule = workload.schedule(optimizer, steps) if workload.schedule else None
    facts = {"pipelines": pipelines, "seed": seed, "rounds": 0, "left_out": 0, "least_steps": steps}
    if pipelines == LOOP:
        model.train()
        for _ in range(workload.epochs):
            for rows in torch.randperm(len(workload.train[1])).split(workload.batch_size):
                optimizer.zero_grad()
                workload.loss(model(workload.train[0][rows]), workload.train[1][rows]).backward()
                optimizer.step()
                if schedule:
                    schedule.step()
        return facts | score(model, workload)
    job = Job(
        model,
        train=workload.train,
        validation=workload.validation,
        loss=workload.loss,
        optimizer=optimizer,
        lr_schedule=schedule,
        epochs=workload.epochs,
        global_batch_size=workload.batch_size,
        pipelines=pipelines,
        seed=seed,
        compression=compression,
    )
    facts["suspects"] = 0
    for closed in simulate(job):
        facts["rounds"] += 1
        facts["left_out"] += closed.left_out
        facts["suspects"] += closed.suspects
        facts["least_steps"] = min(facts["least_steps"], closed.steps)
    model.load_state_dict(closed.state_dict)
    return facts | {"update_models": closed.update_models} | score(model, workload)


@torch.no_grad()
def score(model: nn.Module, workload: Workload) -> dict[str, float]:
    model.eval()
    loss = correct = 0.0
    for inputs, target in zip(*(column.split(32) for column in workload.test), strict=True):
        output = model(inputs)
        loss += float(workload.loss(output, target)) * len(target)
        correct += int((output.argmax(1) == target).sum()) if workload.by_accuracy else 0
    rows = len(workload.test[1])
    return {"loss": loss / rows} | ({"accuracy": correct / rows} if workload.by_accuracy else {})


def weight_error(seed: int) -> float:
    """One pipeline's distance from the loop after 20 rounds, over the distance that both moved.

    Each batch is all of the rows, so that both see the same batches.
    """
    torch.manual_seed(seed)
    inputs, model = (
        torch.randn(256, 16),
        nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)),
    )
    data, twin, loss = (
        (inputs, inputs[:, :4].argmax(1)),
        copy.deepcopy(model),
        nn.CrossEntropyLoss(),
    )
    ours, theirs = (torch.optim.AdamW(each.parameters(), 1e-3) for each in (model, twin))
    for _ in range(600):
        theirs.zero_grad()
        loss(twin(inputs), data[1]).backward()
        theirs.step()
    settings = {"epochs": 600, "global_batch_size": 256, "rounds": 20}
    *_, last = simulate(Job(model, train=data, loss=loss, optimizer=ours, **settings))
    got, due, start = (
        torch.cat([state[key].flatten() for key in sorted(state)])
        for state in (last.state_dict, twin.state_dict(), model.state_dict())
    )
    return float((got - due).norm() / (due - start).norm())
