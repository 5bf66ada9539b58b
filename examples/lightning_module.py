"""Train a LightningModule.

    pip install lightning
    python examples/lightning_module.py [--local]

The data is Fashion-MNIST. fashion_mnist.py says where to get it.
"""

import argparse
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from fashion_mnist import load, reference_cnn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from tdml_client import Job, LocalNetwork

parser = argparse.ArgumentParser()
parser.add_argument("--rows", type=int, default=12_000, help="to train on, 6 for each held out")
parser.add_argument("--out", type=Path, default=Path("out/lightning"))
parser.add_argument("--local", action="store_true", help="train in this process")
options = parser.parse_args()


class Classifier(pl.LightningModule):
    def __init__(self, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.accuracy = reference_cnn(), MulticlassAccuracy(10, average="micro")

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self.net(images)
        self.accuracy.update(logits, labels)
        self.log_dict({"val_loss": F.cross_entropy(logits, labels), "val_acc": self.accuracy})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


pl.seed_everything(0)
(images, labels), rows = load("train"), options.rows
train = DataLoader(TensorDataset(images[:rows], labels[:rows]), 64, shuffle=True)
validation = DataLoader(TensorDataset(images[-rows // 6 :], labels[-rows // 6 :]), 256)
module = Classifier()
trainer = pl.Trainer(max_epochs=3, gradient_clip_val=1.0, default_root_dir=options.out)

if options.local:
    trainer.fit(module, train, validation)
else:
    job = Job.from_lightning(module, train=train, validation=validation, trainer=trainer)
    with LocalNetwork(servers=1, trainers=1) as network:
        module.load_state_dict(network.client().submit(job).wait().state_dict)
options.out.mkdir(parents=True, exist_ok=True)
torch.save(module.state_dict(), options.out / "weights.pt")

saved = Classifier()
saved.load_state_dict(torch.load(options.out / "weights.pt"))
(scores,) = trainer.validate(saved, validation, verbose=False)
print(f"Validation loss: {scores['val_loss']:.4f}, accuracy: {scores['val_acc']:.3f}")
