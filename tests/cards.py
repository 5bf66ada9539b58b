"""For tests that need a CUDA card. Their models are big enough for its threads to race."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.model_sweep.nn_modules import between
from tdml.protocol.terms import Role
from tdml_node.settings import NodeSettings
from tests.graph.zoo import Case, classes

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a CUDA card.")

ON_CARD = NodeSettings(
    role=Role.VALIDATOR,
    home=Path(),
    rpc_url="",
    contract="",
    password="",
    memory_bytes=2**32,
    device="cuda",
)
VOCABULARY, LENGTH, WIDTH = 200, 256, 128


def tokens(rows):
    return {"0": torch.randint(VOCABULARY, (rows, LENGTH)), "1": torch.randint(3, (rows,))}


def cnn(dropout=0.25):
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(3, 2, 1)

    head = nn.Flatten(), nn.Dropout(dropout), nn.Linear(128 * 4 * 4, 3)
    model = nn.Sequential(*block(3, 64), *block(64, 128), *block(128, 128), *head)
    return Case(model, F.cross_entropy, classes(3, 32, 32))


class Transformer(nn.Module):
    def __init__(self, dropout, autocast):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout, batch_first=True)
        self.embedding, self.autocast = nn.Embedding(VOCABULARY, WIDTH), autocast
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, 3)

    def forward(self, ids):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            hidden = self.encoder(self.embedding(ids))
        return self.head(hidden.float().mean(1))


def transformer(dropout=0.1):
    return Case(Transformer(dropout, autocast=False), F.cross_entropy, tokens)


def mixed_precision(dropout=0.1):
    return Case(Transformer(dropout, autocast=True), F.cross_entropy, tokens)


class Embeddings(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dense, self.dropout = nn.Embedding(VOCABULARY, WIDTH), nn.Dropout(dropout)
        self.sparse = nn.Embedding(VOCABULARY, WIDTH, sparse=True)
        self.bag = nn.EmbeddingBag(VOCABULARY, WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3))

    def forward(self, ids):
        pairs = (self.dense(ids) * self.sparse(ids.flip(1))).mean(1)
        return self.head(self.dropout(pairs + self.bag(ids)))


def embeddings(dropout=0.1):
    return Case(Embeddings(dropout), F.cross_entropy, tokens)


class Lstm(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(2 * WIDTH, 3)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=dropout, bidirectional=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embedding(ids[:, :32]))[0].mean(1))


def lstm(dropout=0.25):
    return Case(Lstm(dropout), F.cross_entropy, tokens)


MODELS = {each.__name__: each for each in (cnn, transformer, mixed_precision, embeddings, lstm)}


def sampled(x):
    return F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)


def per_pixel_loss(x, **settings):
    return x * F.cross_entropy(x, x.flip(-1).argmax(1), **settings)


def scattered(x, reduce):
    return x.scatter_reduce(-1, x.argsort(-1) // 2, x.tanh(), reduce)


IMAGE, VOLUME, SEQUENCE = (4, 8, 8), (2, 6, 6, 6), (4, 16)
RACING = {
    "adaptive_avg_pool1d": (SEQUENCE, lambda x: F.adaptive_avg_pool1d(x, 3)),
    "adaptive_avg_pool2d": (IMAGE, lambda x: F.adaptive_avg_pool2d(x, 3)),
    "adaptive_avg_pool3d": (VOLUME, lambda x: F.adaptive_avg_pool3d(x, 4)),
    "adaptive_max_pool1d": (SEQUENCE, lambda x: F.adaptive_max_pool1d(x, 3)),
    "adaptive_max_pool2d": (IMAGE, lambda x: F.adaptive_max_pool2d(x, 3)),
    "adaptive_max_pool3d": (VOLUME, lambda x: F.adaptive_max_pool3d(x, 4)),
    "avg_pool3d": (VOLUME, lambda x: F.avg_pool3d(x, 3, 1)),
    "max_pool3d": (VOLUME, lambda x: F.max_pool3d(x, 3, 1)),
    "max_pool3d_with_indices": (VOLUME, lambda x: F.max_pool3d(x, 3, 1, return_indices=True)),
    "linear": (SEQUENCE, lambda x: F.interpolate(x, 37, mode="linear")),
    "bilinear": (IMAGE, lambda x: F.interpolate(x, 19, mode="bilinear")),
    "bicubic": (IMAGE, lambda x: F.interpolate(x, 19, mode="bicubic")),
    "trilinear": (VOLUME, lambda x: F.interpolate(x, 9, mode="trilinear")),
    "nearest": (IMAGE, lambda x: F.interpolate(x, 19)),
    "reflect1d": (SEQUENCE, lambda x: F.pad(x, (3, 3), "reflect")),
    "reflect2d": (IMAGE, lambda x: F.pad(x, (3,) * 4, "reflect")),
    "replicate2d": (IMAGE, lambda x: F.pad(x, (3,) * 4, "replicate")),
    "replicate3d": (VOLUME, lambda x: F.pad(x, (3,) * 6, "replicate")),
    "grid_sample": (IMAGE, sampled),
    "cross_entropy_3d": (SEQUENCE, per_pixel_loss),
    "cross_entropy_4d": (IMAGE, lambda x: per_pixel_loss(x, ignore_index=1, label_smoothing=0.1)),
    "nll_loss_4d": (IMAGE, lambda x: x * F.nll_loss(x, x.argmax(1))),
    "embedding_bag": (SEQUENCE, lambda x: F.embedding_bag(x.argmax(-1), x.sum(0).T, mode="max")),
    "median": (SEQUENCE, lambda x: x.median(-1)),
    "cumsum": (SEQUENCE, lambda x: x.cumsum(-1)),
    "scatter_prod": (SEQUENCE, lambda x: scattered(x, "prod")),
    "scatter_amax": (SEQUENCE, lambda x: scattered(x, "amax")),
}
"""Operators whose CUDA kernels may add up in no fixed order, each with the shape of a row."""


def racing(name):
    shape, function = RACING[name]
    model = between(nn.Identity(), shape, lambda _, x: function(x)).model
    return Case(model, F.cross_entropy, classes(4))
