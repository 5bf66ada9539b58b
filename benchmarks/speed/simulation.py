"""Learning curves from one process: the product's rounds, scoring and aggregation, with no network.

Honest seats give these same models over a network, since a round is a pure function of the job.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.outcomes import Curve, Point
from tdml.core import Digest, Record
from tdml.core.blobs import MemoryBlobs
from tdml.graph.planning.plan import Machine
from tdml.judging.context import Stores
from tdml.modes.local_sgd.aggregate import aggregate
from tdml.modes.local_sgd.inspection import inspect_update
from tdml.modes.placement import plan_for
from tdml.proof.pipeline import rerun_pipeline
from tdml.proof.profile import detect_profile, pin_numerics
from tdml.proof.trace import Numerics
from tdml.services.job_vaults import FOLDS, MODELS, shard_name
from tdml.training.parts import Snapshot, read_parts
from tdml.training.spec import Assignment, JobSpec, Task
from tdml_client import Job
from tdml_client.preparation import Target, prepare
from tdml_node.workers.allocator import keep_freed_memory

Columns = tuple[Tensor, Tensor]

_TEST_BATCH = 100


class Arm(Record, frozen=True):
    """One way to train. With no pipelines it is a plain PyTorch loop, which has no rounds."""

    name: str
    pipelines: int
    rounds_per_epoch: int
    batch_size: int = 64
    lr: float = 0.02
    cosine: bool = True
    stages: int = 1
    aggregator: str = "top-k"
    outer_momentum: float = 0.0
    compression: str | None = None


@dataclass(frozen=True)
class Problem:
    build_model: Callable[[], nn.Module]
    train: Columns
    validation: Columns
    test: Columns
    epochs: int
    device: str = "cpu"

    def curves(self, arms: Sequence[Arm], seeds: int, points: int = 1) -> list[Curve]:
        """Up to `points` scores in each, evenly spaced. Every arm sees the same number of rows."""
        processes = len(os.sched_getaffinity(0)) if self.device == "cpu" else 1
        with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
            runs = [(arm, seed) for seed in range(seeds) for arm in arms]
            futures = [pool.submit(self._curve, arm, seed, points) for arm, seed in runs]
        return [future.result() for future in futures]

    def _curve(self, arm: Arm, seed: int, points: int) -> Curve:
        pin_numerics(1)
        keep_freed_memory(2**28)
        torch.manual_seed(seed)
        model, rounds = self.build_model(), self.epochs * arm.rounds_per_epoch
        steps = len(self.train[1]) // (
            max(1, arm.pipelines) * arm.rounds_per_epoch * arm.batch_size
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=arm.lr, momentum=0.9)
        train = self._in_rounds if arm.pipelines else self._in_a_loop
        scored = {math.ceil(rounds * point / points) for point in range(1, points + 1)}
        scores = tuple(
            self._score(model, number / arm.rounds_per_epoch)
            for number in train(model, optimizer, arm, rounds, steps, seed)
            if number in scored
        )
        return Curve(arm.name, seed, scores)

    def _in_a_loop(
        self, model: nn.Module, sgd: torch.optim.SGD, arm: Arm, rounds: int, steps: int, _: int
    ) -> Iterator[int]:
        model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, rounds * steps)
        images, labels = self.train
        order = torch.cat([torch.randperm(len(labels)) for _ in range(self.epochs)])
        for step, picked in enumerate(order.split(arm.batch_size)[: rounds * steps], 1):
            sgd.zero_grad()
            output = model.train()(images[picked].to(self.device))
            F.cross_entropy(output, labels[picked].to(self.device)).backward()
            sgd.step()
            if arm.cosine:
                schedule.step()
            if step % steps == 0:
                yield step // steps

    def _in_rounds(
        self, model: nn.Module, sgd: torch.optim.SGD, arm: Arm, rounds: int, steps: int, seed: int
    ) -> Iterator[int]:
        job = Job(
            model,
            train=self.train,
            validation=self.validation,
            loss=F.cross_entropy,
            optimizer=sgd,
            batch_size=arm.batch_size,
            rounds=rounds,
            steps_per_round=steps,
            lr_schedule="cosine" if arm.cosine else None,
            pipelines=arm.pipelines,
            stages=arm.stages,
            aggregator=arm.aggregator,
            outer_momentum=arm.outer_momentum,
            compression=arm.compression,
            seed=seed,
        )
        for number, state in enumerate(simulate(job, arm.pipelines, self.device), 1):
            model.load_state_dict(state)
            yield number

    @torch.no_grad()
    def _score(self, model: nn.Module, epochs: float) -> Point:
        images, labels = self.test
        model.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        scores = torch.cat([model(x.to(self.device)).cpu() for x in images.split(_TEST_BATCH)])
        accuracy = (scores.argmax(1) == labels).double().mean()
        return Point(epochs, float(F.cross_entropy(scores, labels)), float(accuracy))


def simulate(job: Job, pipelines: int, device: str = "cpu") -> Iterator[dict[str, Tensor]]:
    """The `state_dict` after each round."""
    vaults: dict[str, MemoryBlobs] = defaultdict(MemoryBlobs)
    prepared = prepare(job, Target(pipelines), vaults.__getitem__)
    spec, notice, model = prepared.spec, prepared.notice, prepared.model_digest
    plan = plan_for(spec, notice.stages, [Machine(2**60, 1)] * (notice.stages or 1))
    cuts, models = tuple(stage.stop for stage in plan.stages), vaults[MODELS]
    numerics = Numerics(detect_profile(device, torch.get_num_threads()), "")
    for number in range(1, job.rounds + 1):
        stores, fold = (
            Stores(models, MemoryBlobs(), {}, vaults[FOLDS]),
            (number - 1) % len(spec.folds),
        )
        updates, losses = {}, {}
        for pipeline in range(pipelines):
            shard, scratch = vaults[shard_name(pipeline)], MemoryBlobs()
            tasks = [
                Task(spec, Assignment(number, pipeline, stage, cuts, model), models, shard, scratch)
                for stage in range(len(cuts))
            ]
            update = {
                part: stores.artifacts.put(scratch.get(digest))
                for delivery in rerun_pipeline(tasks, numerics, device)
                for part, digest in delivery.update.parts.items()
            }
            loss = inspect_update(spec, model, update, fold, 0, stores, device).score.loss
            if loss is not None:
                updates[pipeline], losses[pipeline] = update, loss
        following = MemoryBlobs()
        _, model = aggregate(spec, notice, model, losses, updates, stores, following)
        for digest in Snapshot.read(model, following).parts:
            if digest not in following:  # a frozen part
                following.put(models.get(digest))
        models = following
        yield _state_dict(spec, model, models)


def _state_dict(spec: JobSpec, model: Digest, models: MemoryBlobs) -> dict[str, Tensor]:
    tensors = read_parts(spec.parts, Snapshot.read(model, models), models)
    return {key: tensors[each.name] for each in spec.program.tensors for key in each.keys}
