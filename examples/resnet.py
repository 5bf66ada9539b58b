"""Fine-tune a pretrained ResNet with an augmenting DataLoader, and keep its best epoch.

    pip install transformers
    python examples/resnet.py [--local]

The data is Fashion-MNIST. fashion_mnist.py says where to get it.
"""

import argparse

import torch
import torch.nn.functional as F
from fashion_mnist import load
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForImageClassification

from tdml_client import Job, LocalNetwork

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="microsoft/resnet-18")
parser.add_argument("--rows", type=int, default=2048, help="to train on; half as many validate")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--out", default="out/resnet")
parser.add_argument("--local", action="store_true", help="train in this process")
options = parser.parse_args()


class Pictures(Dataset):
    """32 by 32 pixels in three channels. `augment` shifts and mirrors them at random."""

    def __init__(self, images, labels, augment):
        self.images, self.labels, self.augment = F.pad(images, (4, 4, 4, 4)), labels, augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left = torch.randint(5, (2,)).tolist() if self.augment else (2, 2)
        image = self.images[index, :, top : top + 32, left : left + 32]
        if self.augment and torch.rand(()) < 0.5:
            image = image.flip(-1)
        return ((image - 0.45) / 0.225).expand(3, -1, -1), self.labels[index]


torch.manual_seed(0)
(images, labels), rows = load("train"), options.rows
train = DataLoader(Pictures(images[:rows], labels[:rows], True), 64, shuffle=True, drop_last=True)
held_out = Pictures(images[-rows // 2 :], labels[-rows // 2 :], False)
# With a generator of its own, validating leaves the next epoch's shuffle as it is.
validation = DataLoader(held_out, 256, generator=torch.Generator())

model = AutoModelForImageClassification.from_pretrained(
    options.model, num_labels=10, ignore_mismatched_sizes=True
).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(train))


@torch.no_grad()
def validation_loss(model):
    sums = [F.cross_entropy(model.eval()(x).logits, y, reduction="sum") for x, y in validation]
    return float(sum(sums)) / len(held_out)


if options.local:
    best = float("inf")
    for _ in range(options.epochs):
        model.train()
        for x, y in train:
            optimizer.zero_grad()
            F.cross_entropy(model(x).logits, y).backward()
            optimizer.step()
            scheduler.step()
        if (loss := validation_loss(model)) < best:
            best = loss
            model.save_pretrained(options.out)
else:
    job = Job(
        model,
        train=train,
        validation=validation,
        loss=F.cross_entropy,
        optimizer=optimizer,
        lr_schedule=scheduler,
        epochs=options.epochs,
        keep="best",
    )
    with LocalNetwork(servers=1, trainers=1) as network:
        network.client().submit(job).wait().save_pretrained(options.out)

saved = AutoModelForImageClassification.from_pretrained(options.out)
print(f"Validation loss: {validation_loss(saved):.4f}")
