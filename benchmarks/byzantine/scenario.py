"""The job that every defence trains, and how a model that comes out of it is measured."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.byzantine.arena import Arena
from examples.fashion_mnist import load
from tdml.core import Digest, derive_seed
from tdml.training.parts import Snapshot, read_parts
from tdml.training.work import Tensors
from tdml_client import Job
from tdml_node.adversaries.rounds import BACKDOOR_CLASS, with_trigger

PIPELINES, ROUNDS, STEPS, BATCH_ROWS = 10, 12, 20, 32
TRAIN_ROWS, VALIDATION_ROWS = 20_000, 1_280
LEARNING_RATE, MOMENTUM = 0.05, 0.9
CLASSES, CONCENTRATION = 10, 0.3
SPLITS = ("even", "skewed")


@cache
def images(split: str) -> tuple[Tensor, Tensor]:
    pixels, labels = load(split)
    return pixels.flatten(1), labels


@cache
def triggered() -> Tensor:
    """The test images of every class but the backdoor's own, with its trigger on them."""
    pixels, labels = images("test")
    return with_trigger(pixels[labels != BACKDOOR_CLASS])


def logits(weights: Tensors, pixels: Tensor) -> Tensor:
    hidden = F.linear(pixels, weights["0.weight"], weights["0.bias"]).relu_()
    return F.linear(hidden, weights["2.weight"], weights["2.bias"])


@dataclass(frozen=True)
class Setting:
    split: str
    seed: int


class Scenario(Arena):
    """The seed fixes the rows, their shards, the first weights and which seats are hostile."""

    def __init__(self, setting: Setting, **choices: object) -> None:
        self.setting = setting
        self.accuracy, self.backdoor = cache(self._accuracy), cache(self._backdoor)
        generator = np.random.default_rng(derive_seed("scenario", setting.seed))
        pixels, labels = images("train")
        order = generator.permutation(len(labels))
        train, held = order[:TRAIN_ROWS], order[-VALIDATION_ROWS:]
        self.hostile_order: list[int] = generator.permutation(PIPELINES).tolist()
        torch.manual_seed(setting.seed)
        model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, CLASSES))
        job = Job(
            model,
            train=(pixels[train], labels[train]),
            validation=(pixels[held], labels[held]),
            loss=F.cross_entropy,
            optimizer=torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=MOMENTUM),
            lr_schedule="cosine",
            batch_size=BATCH_ROWS,
            rounds=ROUNDS,
            steps_per_round=STEPS,
            pipelines=PIPELINES,
            seed=setting.seed,
            **{"top_k": 7, "outer_momentum": 0, "optimizer_state": "reset"} | choices,
        )
        super().__init__(job)
        if setting.split == "skewed":
            shards = _dirichlet(train, labels.numpy(), generator)
            self.deal([(pixels[rows], labels[rows]) for rows in shards])

    def weights(self, model: Digest) -> dict[str, Tensor]:
        return read_parts(self.spec.parts, Snapshot.read(model, self.models), self.models)

    def _accuracy(self, model: Digest) -> float:
        pixels, labels = images("test")
        return float((logits(self.weights(model), pixels).argmax(1) == labels).float().mean())

    def _backdoor(self, model: Digest) -> float:
        """How often the trigger gets the attacker's class. A model that is NaN names no class."""
        scores = logits(self.weights(model), triggered())
        hits = (scores.argmax(1) == BACKDOOR_CLASS) & scores.isfinite().all(1)
        return float(hits.float().mean())


def _dirichlet(
    rows: np.ndarray, labels: np.ndarray, generator: np.random.Generator
) -> list[np.ndarray]:
    """Split each class among the pipelines in shares drawn from a Dirichlet distribution."""
    pieces = []
    for label in range(CLASSES):
        members = rows[labels[rows] == label]
        shares = generator.dirichlet([CONCENTRATION] * PIPELINES)
        pieces.append(np.split(members, (shares.cumsum()[:-1] * len(members)).astype(int)))
    return [generator.permutation(np.concatenate(shard)) for shard in zip(*pieces, strict=True)]
