"""Train a CNN on Fashion-MNIST with four pipelines, one of them hostile, and a spare trainer.

    python examples/fashion_mnist.py

The data is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
Install Debian's `dataset-fashion-mnist`, or set FASHION_MNIST to a folder with the four `.gz` files
from https://github.com/zalandoresearch/fashion-mnist.
"""

import gzip
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdml_client import Job, LocalNetwork

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
TRAIN_ROWS = 57_600
"""The other 2,400 training images score the updates. The test set is used once, at the end."""


def load(split: str) -> tuple[Tensor, Tensor]:
    """The `train` or `test` images, as [rows, 1, 28, 28] from 0 to 1, and their labels."""
    prefix = {"train": "train", "test": "t10k"}[split]
    images = _read(f"{prefix}-images-idx3-ubyte.gz", header_bytes=16)
    labels = _read(f"{prefix}-labels-idx1-ubyte.gz", header_bytes=8)
    return images.reshape(-1, 1, 28, 28) / 255, labels.long()


def _read(name: str, header_bytes: int) -> Tensor:
    if not (path := FOLDER / name).is_file():
        raise SystemExit(
            f"{path} is missing. Install dataset-fashion-mnist, or set FASHION_MNIST to its folder."
        )
    data = gzip.decompress(path.read_bytes())
    return torch.tensor(np.frombuffer(data, np.uint8, offset=header_bytes))


def reference_cnn() -> nn.Sequential:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    guesses = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(500)])
    return float((guesses == labels).float().mean())


def main() -> None:
    torch.manual_seed(0)
    model, (images, labels) = reference_cnn(), load("train")
    job = Job(
        model,
        name="Fashion-MNIST",
        train=(images[:TRAIN_ROWS], labels[:TRAIN_ROWS]),
        validation=(images[TRAIN_ROWS:], labels[TRAIN_ROWS:]),
        loss=F.cross_entropy,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9),
        lr_schedule="cosine",
        # Five epochs: 4 pipelines x 25 rounds x 45 steps x 64 rows = 5 x 57,600.
        pipelines=4,
        rounds=25,
        steps_per_round=45,
        batch_size=64,
        top_k=3,
        outer_momentum=0.6,
    )
    started = time.monotonic()
    with LocalNetwork(servers=4, trainers=5, adversaries=["sign-flip"]) as network:
        run = network.client().submit(job)
        for each in run.follow():
            cheats = [address for address, verdict in each.verdicts.items() if verdict == "fraud"]
            caught = f"  convicted {', '.join(cheats)}" if cheats else ""
            trainers = sum(seat.role == "trainer" for seat in each.seats)
            print(f"round {each.number:2}  loss {each.loss:.4f}  {trainers} trainers{caught}")
        result = run.wait()
    model.load_state_dict(result.state_dict)
    print(f"Test accuracy: {accuracy(model, *load('test')):.2%}")
    print(f"Slashed: {', '.join(result.slashed) or 'nobody'}. Paid: {len(result.payouts)} nodes.")
    print(f"Took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
