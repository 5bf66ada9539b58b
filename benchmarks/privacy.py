"""python -m benchmarks.privacy

Fashion-MNIST at epsilon 3: one federated member, through the product's round code and judge,
against Opacus with the same model and settings. Each side works out its own noise.
"""

import statistics
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import click
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.byzantine.arena import Arena, Attempt, Work
from examples.fashion_mnist import TRAIN_ROWS, accuracy, load
from tdml.core.blobs import MemoryBlobs
from tdml.modes import work_for
from tdml.privacy.accounting import ROW_COUNT
from tdml.privacy.calibration import make_plan
from tdml.privacy.noise import noised_count
from tdml.privacy.plan import PrivacyPlan
from tdml.proof.pipeline import record_pipeline
from tdml.training.data import ShardWriter
from tdml.training.parts import Snapshot, read_parts
from tdml.training.spec import Task
from tdml_client import Job

EPSILON, DELTA, MAX_GRAD_NORM = 3.0, 1e-5, 1.0
BATCH_SIZE, RATE, MOMENTUM = 480, 0.3, 0.9
EPOCH_STEPS = TRAIN_ROWS // BATCH_SIZE
MOST_POINTS_LOST = 1.0


class Outcome(NamedTuple):
    noise_multiplier: float
    epsilon: float
    seconds: float


class Member:
    """A trainer with rows of its own, in an arena."""

    def __init__(self, arena: Arena, pipeline: int, columns: Sequence[Tensor]) -> None:
        self._pipeline, self._data, self._kept = pipeline, MemoryBlobs(), MemoryBlobs()
        writer, names = ShardWriter(self._data), [c.name for c in arena.spec.program.columns]
        for pieces in zip(*(column.split(512) for column in columns), strict=True):
            writer.add(dict(zip(names, pieces, strict=True)))
        self.rows = writer.finish()

    def task(self, attempt: Attempt, plan: PrivacyPlan) -> Task:
        task = attempt.context.task(attempt.seat(self._pipeline))
        stores = {"data": self._data, "artifacts": self._kept, "carried": self._kept}
        return replace(task, own_rows=self.rows, privacy=plan, **stores)

    def hand_in(self, attempt: Attempt, work) -> None:
        deliveries = record_pipeline([work], [attempt.arena.numerics(self._pipeline, 0)])
        attempt.hand_in(self._pipeline, Work(deliveries, self._kept))


def tanh_cnn() -> nn.Sequential:
    """It has 26,010 weights, and no layer that mixes rows."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=MOMENTUM)


def with_tdml(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> Outcome:
    arena = Arena(
        Job(
            model,
            train="fashion",
            validation=(images[TRAIN_ROWS:], labels[TRAIN_ROWS:]),
            loss=F.cross_entropy,
            optimizer=sgd(model),
            lr_schedule="cosine",
            pipelines=1,
            batch_size=BATCH_SIZE,
            rounds=epochs,
            steps_per_round=EPOCH_STEPS,
            epsilon=EPSILON,
            delta=DELTA,
            max_grad_norm=MAX_GRAD_NORM,
        )
    )
    spec, member = arena.spec, Member(arena, 0, (images[:TRAIN_ROWS], labels[:TRAIN_ROWS]))
    plan = make_plan(spec.recipe, noised_count(member.rows.rows, ROW_COUNT.noise_multiplier))
    attempt, started = Attempt(arena), time.process_time()
    for _ in range(epochs):
        member.hand_in(attempt, work_for(member.task(attempt, plan), "cpu"))
        if not (report := attempt.judge()).advanced:
            raise click.ClickException(f"The judge left the update out: {report.findings}")
        attempt = attempt.following(report)
    seconds = time.process_time() - started
    tensors = read_parts(spec.parts, Snapshot.read(report.model, arena.models), arena.models)
    model.load_state_dict({k: tensors[t.name] for t in spec.program.tensors for k in t.keys})
    return Outcome(plan.noise_multiplier, plan.epsilon, seconds)


def with_opacus(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> Outcome:
    from opacus import PrivacyEngine

    rows = TensorDataset(images[:TRAIN_ROWS], labels[:TRAIN_ROWS])
    with warnings.catch_warnings(action="ignore"):  # of secure mode, and of its own hooks
        private, optimizer, loader = (engine := PrivacyEngine()).make_private_with_epsilon(
            module=model,
            optimizer=sgd(model),
            data_loader=DataLoader(rows, BATCH_SIZE),
            target_epsilon=EPSILON,
            target_delta=DELTA,
            epochs=epochs,
            max_grad_norm=MAX_GRAD_NORM,
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * EPOCH_STEPS)
        started = time.process_time()
        for batch, target in (each for _ in range(epochs) for each in loader):
            optimizer.zero_grad()
            F.cross_entropy(private(batch), target).backward()
            optimizer.step()
            schedule.step()
        seconds = time.process_time() - started
        return Outcome(optimizer.noise_multiplier, engine.get_epsilon(DELTA), seconds)


@click.command()
@click.option("--seeds", type=click.IntRange(1), default=3, help="Each fixes the first weights.")
@click.option("--epochs", type=click.IntRange(1), default=3)
def main(seeds: int, epochs: int) -> None:
    """Train both ways on one core. It fails if the member falls over a point short of Opacus."""
    torch.set_num_threads(1)
    (images, labels), (test_images, test_labels) = load("train"), load("test")
    images, test_images = (2 * each - 1 for each in (images, test_images))
    scores: dict[str, list[float]] = {"Opacus": [], "TDML": []}
    for seed in range(seeds):
        for name, train in (("Opacus", with_opacus), ("TDML", with_tdml)):
            torch.manual_seed(seed)
            noise, epsilon, seconds = train(model := tanh_cnn(), images, labels, epochs)
            scores[name].append(100 * accuracy(model, test_images, test_labels))
            click.echo(
                f"{name:6}  seed {seed}  accuracy {scores[name][-1]:.2f}%  noise multiplier "
                f"{noise:.3f}  epsilon {epsilon:.3f}  {seconds:.0f} s of CPU"
            )
    theirs, ours = map(statistics.mean, scores.values())
    click.echo(f"Means: Opacus {theirs:.2f}%, TDML {ours:.2f}%, {ours - theirs:+.2f} points")
    if theirs - ours > MOST_POINTS_LOST:
        raise click.ClickException(f"TDML is over {MOST_POINTS_LOST:g} point short of Opacus.")


if __name__ == "__main__":
    main()
