"""Learning curves of an image classifier, trained in one process."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.rounds import simulate
from benchmarks.speed.outcomes import Curve, Point
from tdml.core import Record
from tdml.proof.profile import pin_numerics
from tdml_client import Job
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
            top_k=arm.pipelines - round(0.3 * arm.pipelines) * (arm.pipelines > 2),
            outer_momentum=arm.outer_momentum,
            optimizer_state="reset",
            compression=arm.compression,
            seed=seed,
        )
        for number, closed in enumerate(simulate(job, self.device), 1):
            model.load_state_dict(closed.state_dict)
            yield number

    @torch.no_grad()
    def _score(self, model: nn.Module, epochs: float) -> Point:
        images, labels = self.test
        model.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        scores = torch.cat([model(x.to(self.device)).cpu() for x in images.split(_TEST_BATCH)])
        accuracy = (scores.argmax(1) == labels).double().mean()
        return Point(epochs, float(F.cross_entropy(scores, labels)), float(accuracy))
