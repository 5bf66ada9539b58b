"""Five members train on Fashion-MNIST rows that never leave them. One flips its labels.

    python examples/federated.py [EPSILON]

Each member has mostly two kinds of garment. fashion_mnist.py credits the data.
With an epsilon, such as 3, they train with differential privacy, which needs tdml[privacy].
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from fashion_mnist import accuracy, load
from safetensors.torch import save_file
from torch import nn

from tdml_client import Job, LocalNetwork

MEMBERS, ROUNDS, STEPS, BATCH = 5, 12, 30, 32


def network_of_784() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def skewed_shares(labels: torch.Tensor) -> list[torch.Tensor]:
    """Row numbers by member. A member gets ten times as many of its own classes as of the rest."""
    odds = 1 + 9 * F.one_hot(labels % MEMBERS, MEMBERS).float()
    owners = torch.multinomial(odds, 1, generator=torch.Generator().manual_seed(0)).flatten()
    return [(owners == member).nonzero().flatten() for member in range(MEMBERS)]


def train_alone(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    """With the same optimizer, and as many steps, as a member takes in the job."""
    model = network_of_784()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, ROUNDS * STEPS)
    for rows in torch.randint(len(labels), (ROUNDS * STEPS, BATCH)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model


def main(epsilon: float | None) -> None:
    (images, labels), test, model = load("train"), load("test"), network_of_784()
    shares = skewed_shares(labels[:12_000])
    job = Job(
        model,
        train="garments",  # a name in place of rows
        validation=(images[-1000:], labels[-1000:]),
        loss=F.cross_entropy,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9),
        lr_schedule="cosine",
        pipelines=MEMBERS,
        top_k=MEMBERS - 1,  # ranking out an honest member would lose its classes
        outer_momentum=0.5,
        rounds=ROUNDS,
        steps_per_round=STEPS,
        batch_size=BATCH,
        epsilon=epsilon,
        delta=epsilon and 1e-5,
    )
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{member}.safetensors" for member in range(MEMBERS)]
        for file, rows in zip(files, shares, strict=True):
            save_file({"0": images[rows], "1": labels[rows]}, file)
        # On its own machine, a member runs: tdml-node trainer --dataset garments=FILE
        # and adds --max-epsilon, so that it need not trust the client.
        with LocalNetwork(
            MEMBERS,
            MEMBERS,
            adversaries=["label-flip"],
            datasets={"garments": files},
            max_epsilon=epsilon,
        ) as network:
            result = network.client().submit(job).wait()
            members = [node for node in network.nodes if node.role == "trainer"]
    model.load_state_dict(result.state_dict)
    print(f"Together: {accuracy(model, *test):.1%}")
    if result.epsilon:
        print(f"No member spent more than epsilon {result.epsilon:.2f}.")
    for member, rows in zip(members, shares, strict=True):
        used = sum(each.verdicts.get(member.address) == "accepted" for each in result.rounds)
        alone = accuracy(train_alone(images[rows], labels[rows]), *test)
        print(f"{member.adversary or 'honest'}: alone {alone:.1%}, in {used} of {ROUNDS} rounds")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else None)
