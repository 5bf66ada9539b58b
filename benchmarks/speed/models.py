"""The models and rows of each workload, which are the same for every contender.

It imports nothing of TDML's or of the examples', or Flower's clients would pay for that.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

from benchmarks.speed.workload import IMAGES, LABELS, Workload

TOKENS, CONTEXT, WIDTH = 1024, 128, 256
_LARGE_WIDTH, _MEDIUM_WIDTH, _TINY_WIDTH, _HEAD_WIDTH = 2048, 512, 784, 64

Columns = tuple[Tensor, Tensor]


class Block(nn.Module):
    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = (
            self.project(self.norm(x)).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        )
        query, key, value = heads.unbind()
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)  # type: ignore[no-any-return]


def transformer() -> nn.Sequential:
    blocks = [Block() for _ in range(4)]
    head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS)
    return nn.Sequential(nn.Embedding(TOKENS, WIDTH), *blocks, *head)


def reference_cnn() -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 16), (16, 32)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10))


def build_model(workload: Workload) -> nn.Sequential:
    torch.manual_seed(0)
    match workload.model:
        case "cnn":
            model = reference_cnn()
            if workload.channels_last:
                model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            return model
        case "medium":
            hidden = nn.Linear(_MEDIUM_WIDTH, 1280), nn.ReLU(), nn.Linear(1280, 1536), nn.ReLU()
            return nn.Sequential(*hidden, nn.Linear(1536, 10))
        case "large":
            pairs = [(nn.Linear(_LARGE_WIDTH, _LARGE_WIDTH), nn.ReLU()) for _ in range(6)]
            return nn.Sequential(*sum(pairs, ()), nn.Linear(_LARGE_WIDTH, 10))
        case "transformer":
            return transformer()
        case "tiny":
            return nn.Sequential(nn.Linear(_TINY_WIDTH, 16), nn.ReLU(), nn.Linear(16, 10))


def loss(output: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(output.flatten(0, -2), target.flatten())


def build_optimizer(model: nn.Module, workload: Workload) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=workload.lr, momentum=workload.momentum)


def load_rows(workload: Workload, first: int, count: int) -> Columns:
    if workload.model == "cnn":
        images, labels = (np.load(path, "r")[first : first + count] for path in (IMAGES, LABELS))
        return torch.tensor(images), torch.tensor(labels)
    generator = torch.Generator().manual_seed(first)
    if workload.model == "transformer":
        text = torch.randint(TOKENS, (count, CONTEXT + 1), generator=generator)
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()
    width = {"large": _LARGE_WIDTH, "medium": _MEDIUM_WIDTH}.get(workload.model, _TINY_WIDTH)
    features = torch.randn(count, width, generator=generator)
    return features, features[:, :10].argmax(1)


class Repeated(Dataset[Columns]):
    """Any number of rows in fixed memory, as a data set that reads from a disk would give."""

    def __init__(self, pool: Columns, count: int) -> None:
        self._pool, self._count = pool, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Columns:
        features, labels = self._pool
        return features[index % len(labels)], labels[index % len(labels)]


def train_one_pass(model: nn.Module, rows: Columns, workload: Workload) -> None:
    """The loop that a user would write."""
    features, labels = rows
    optimizer = build_optimizer(model, workload)
    for picked in torch.randperm(len(labels)).split(workload.batch_size):
        optimizer.zero_grad()
        loss(model(features[picked]), labels[picked]).backward()
        optimizer.step()
