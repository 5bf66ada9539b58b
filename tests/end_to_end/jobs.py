"""Small jobs that learn in a few steps."""

import torch
import torch.nn.functional as F
from torch import nn

from tdml_client import Job


def blobs(rows, seed=0, features=12, classes=3):
    """Rows scattered around one fixed centre for each class."""
    centres = torch.randn(classes, features, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (rows,), generator=generator)
    return centres[labels] + torch.randn(rows, features, generator=generator), labels


def small_model():
    """It has four layers with weights, so it can be cut into up to four stages."""
    torch.manual_seed(0)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(16, 16), nn.Tanh())]
    return nn.Sequential(nn.Linear(12, 16), nn.Tanh(), *hidden, nn.Linear(16, 3))


def wide_model():
    """Its middle layer is large enough for the sparse codec to keep only its share."""
    torch.manual_seed(0)
    hidden = nn.Linear(192, 192), nn.Tanh()
    return nn.Sequential(nn.Linear(12, 192), nn.Tanh(), *hidden, nn.Linear(192, 3))


def small_job(model=None, **settings):
    model = small_model() if model is None else model
    defaults = {
        "train": blobs(256),
        "validation": blobs(64, seed=1),
        "loss": F.cross_entropy,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        "batch_size": 16,
        "rounds": 2,
        "steps_per_round": 4,
        "pipelines": 2,
        "round_timeout": 60,
    }
    return Job(model, **defaults | settings)


def internet_job(**settings):
    """Sparse both ways, with whole rounds audited. An update is large enough to go by a bucket."""
    torch.manual_seed(0)
    hidden = nn.Linear(800, 800), nn.Tanh()
    model = nn.Sequential(nn.Linear(12, 800), nn.Tanh(), *hidden, nn.Linear(800, 3))
    defaults = {
        "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-4),
        "compression": "sparse",
        "audit": "rounds",
        "outer_momentum": 0.5,
    }
    return small_job(model, **defaults | settings)
