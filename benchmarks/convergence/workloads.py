"""The models, their data, and the hyperparameters that a plain loop would use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, LRScheduler

from examples.fashion_mnist import TRAIN_ROWS, load, reference_cnn

Columns = tuple[Tensor, Tensor]

_CONTEXT, _WIDTH = 32, 64
_USERS, _ITEMS, _RANK = 300, 200, 8


def token_loss(output: Tensor, target: Tensor) -> Tensor:
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.flatten(0, -2), target.flatten())


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    optimizer: Callable[..., Optimizer]
    train: Columns
    validation: Columns
    """The job scores its updates on these."""
    test: Columns
    """The figures come from these, which neither the loop nor the job has seen."""
    batch_size: int
    epochs: int
    loss: Callable[[Tensor, Tensor], Tensor] = token_loss
    schedule: Callable[[Optimizer, int], LRScheduler] | None = None
    by_accuracy: bool = False


class ByteTransformer(nn.Module):
    def __init__(self, width: int = _WIDTH) -> None:
        super().__init__()
        self.tokens = nn.Embedding(128, width)
        self.positions = nn.Parameter(torch.zeros(_CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(_CONTEXT))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return self.head(hidden)


class Factorisation(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(_USERS, _RANK), nn.Embedding(_ITEMS, _RANK)
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def _text() -> str:
    """Python's own reference manual, which every installation has."""
    return " ".join(" ".join(dict.fromkeys(topics[name] for name in sorted(topics))).split())


def _split(columns: Columns, *sizes: int) -> list[Columns]:
    order = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0))
    return [(columns[0][rows], columns[1][rows]) for rows in order[: sum(sizes)].split(sizes)]


def _passages(tokens: list[int], *sizes: int) -> list[Columns]:
    rows = torch.tensor(tokens).unfold(0, _CONTEXT + 1, _CONTEXT + 1)
    return _split((rows[:, :-1], rows[:, 1:]), *sizes)


def language() -> Workload:
    data = _passages(list(_text().encode("ascii", "ignore")), 4096, 512, 2048)
    return Workload(ByteTransformer, partial(AdamW, lr=3e-3), *data, batch_size=32, epochs=6)


def wide_language() -> Workload:
    """Wide enough that the sparse codec keeps no more than its share of the large matrices."""
    return replace(language(), model=partial(ByteTransformer, 2 * _WIDTH), epochs=4)


def distilgpt2() -> Workload:
    return fine_tuning("distilbert/distilgpt2", rows=960)


def fine_tuning(name: str, rows: int) -> Workload:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(_text(), verbose=False)["input_ids"]
    return Workload(
        partial(AutoModelForCausalLM.from_pretrained, name),
        partial(AdamW, lr=5e-5),
        *_passages(tokens, rows, 32, 256),
        batch_size=8,
        epochs=1,
        schedule=lambda optimizer, steps: LinearLR(optimizer, 1, 0, steps),
    )


def ratings() -> Workload:
    random, count = torch.Generator().manual_seed(0), 26_000
    users, items = (0.7 * torch.randn(n, _RANK, generator=random) for n in (_USERS, _ITEMS))
    pairs = torch.stack([torch.randint(n, (count,), generator=random) for n in (_USERS, _ITEMS)], 1)
    scores = (users[pairs[:, 0]] * items[pairs[:, 1]]).sum(1)
    data = _split((pairs, scores + 0.25 * torch.randn(count, generator=random)), 20_000, 2000, 4000)
    optimizer = partial(Adam, lr=1e-2)
    return Workload(Factorisation, optimizer, *data, batch_size=64, epochs=6, loss=F.mse_loss)


def cnn() -> Workload:
    data = *_split(load("train"), TRAIN_ROWS, 1280), load("test")
    optimizer = partial(SGD, lr=0.05, momentum=0.9)
    return Workload(
        reference_cnn,
        optimizer,
        *data,
        batch_size=64,
        epochs=3,
        schedule=CosineAnnealingLR,
        by_accuracy=True,
    )


WORKLOADS = {each.__name__: each for each in (language, wide_language, distilgpt2, ratings, cnn)}
