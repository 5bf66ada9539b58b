"""The models of the recorded cases. Each function gives one, and a maker of rows for it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8)
        self.body = nn.Sequential(
            *(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25)),
            *(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.25)),
        )
        self.head = nn.Linear(8, 10, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens).mean(1)))


def points(rows, *shape):
    inputs = torch.randn(rows, *shape or (6,))
    return inputs, inputs.flatten(1)[:, :3].argmax(1)


def tokens(rows, kinds=10):
    inputs = torch.randint(kinds, (rows, 4))
    return inputs, inputs[:, 0] % 3


def dense():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), points


def wide():
    """Its first weight is large enough to be thinned by the sparse codec."""
    layers = nn.Linear(32, 72), nn.BatchNorm1d(72), nn.Tanh(), nn.Linear(72, 3)
    return nn.Sequential(*layers), lambda rows: points(rows, 32)


def tied():
    return Tied(), tokens


def convolution():
    layers = nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers), lambda rows: points(rows, 1, 6, 6)


def table():
    layers = nn.Embedding(200, 4), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers), lambda rows: tokens(rows, 200)


def normalised():
    """It has buffers that are averaged, and some that follow from the merged weights."""
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 8))
    return nn.Sequential(first, nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)), points


def sparse_table():
    layers = nn.Embedding(200, 4, sparse=True), nn.Flatten(), nn.Linear(16, 8), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(8, 3)), lambda rows: tokens(rows, 200)


def tagger():
    """Its rows have many lengths, so they need `padded`."""

    def sentences(rows):
        made = [torch.randint(1, 10, (int(length),)) for length in torch.randint(2, 7, (rows,))]
        return [(each, each % 3) for each in made]

    layers = nn.Embedding(10, 8), nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 3)
    return nn.Sequential(*layers), sentences


def padded(rows):
    inputs, labels = zip(*rows, strict=True)
    return pad_sequence(inputs, True), pad_sequence(labels, True, -100)


def token_loss(output, labels):
    return F.cross_entropy(output.flatten(0, 1), labels.flatten())


class Routed(nn.Module):
    """A mask sends each row to one expert, and LayerDrop skips a layer in some steps."""

    def __init__(self):
        super().__init__()
        self.first, self.skipped, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, rows):
        hidden = self.first(rows).tanh()
        mixed = torch.zeros_like(hidden)
        for number, expert in enumerate(self.experts):
            (own,) = torch.where(hidden[:, :2].argmax(1) == number)
            mixed = mixed.index_add(0, own, expert(hidden[own]))
        if not self.training or torch.rand([]) < 0.5:
            mixed = mixed + self.skipped(mixed).tanh()
        return self.head(mixed)


def routed():
    return Routed(), points


class Noisy(nn.Module):
    """It draws from samplers that version 1 lacks."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 4)

    def forward(self, frames):
        if self.training:
            counts = torch.poisson(frames.abs()) + torch.empty_like(frames).geometric_(0.5)
            frames = frames + 0.01 * (counts + torch.empty_like(frames).log_normal_(0, 1))
        return self.layer(frames).log_softmax(2)


def transcriber():
    return Noisy(), lambda rows: (torch.randn(rows, 5, 6), torch.randint(1, 4, (rows, 2)))


def ctc_loss(output, labels):
    frames, letters = (torch.full_like(labels[:, 0], each.shape[1]) for each in (output, labels))
    return F.ctc_loss(output.transpose(0, 1), labels, frames, letters)
