"""`Job.from_lightning` gives the weights of `Trainer.fit`, or says why not."""

import copy
import inspect
import warnings

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics.functional import accuracy

from tdml_client import Job, JobError, JobWarning
from tdml_client.following.metrics import Metrics
from tdml_client.integrations.lightning.review import KNOWN_ARGUMENTS
from tests.training.harness import Trial, largest_gap

pytestmark = pytest.mark.filterwarnings("ignore", "error::tdml.core.JobWarning")
CLASSES = {"task": "multiclass", "num_classes": 3}


def loader(count=28, **given):
    rows = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(rows, rows[:, :3].argmax(1)), 6, **given)


class Steps:
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))

    def training_step(self, batch, batch_idx):
        rows, labels = batch
        loss = F.cross_entropy(self.net(rows), labels, reduction="sum") / len(rows)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        hits = (logits.argmax(1) == batch[1]).float().mean()
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "hits": hits})

    def sgd(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.5)

    def configure_optimizers(self):
        return self.sgd()


class Plain(Steps, pl.LightningModule):
    pass


class OldName(Steps, pytorch_lightning.LightningModule):
    pass


def having(**methods):
    return type("Mine", (Plain,), methods)


def optimizing(make, **methods):
    return having(configure_optimizers=lambda self: make(self, self.sgd()), **methods)


def trainer_for(package=pl, **given):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(each, ModelCheckpoint) for each in given.get("callbacks", ()))
    return package.Trainer(**quiet | {"max_epochs": 3, "enable_checkpointing": saves} | given)


def loaders():
    return {"train": loader(shuffle=True), "validation": loader(14)}


def job_for(kind=Plain, settings=(), **given):
    return Job.from_lightning(kind(), trainer=trainer_for(**given), **loaders() | dict(settings))


def assert_trains_alike(kind=Plain, data=loaders, tolerance=1e-5, **given):
    module, trainer, data = kind(), trainer_for(**given), data()
    own = getattr(data.get("train"), "generator", None)
    state = own and own.get_state()
    trial = Trial(Job.from_lightning(module, trainer=trainer, **data))
    before, trained = trial.state_dict(), trial.train()
    if own:
        own.set_state(state)
    trainer.fit(module, data.get("train"), data.get("validation"), data.get("datamodule"))
    assert trial.spec.recipe.total_steps == trainer.global_step
    assert largest_gap(*({"": each["net.3.weight"]} for each in (before, trained))) > 0.01
    assert largest_gap(module.state_dict(), trained) < tolerance
    return trial


def one_cycle(module, sgd):
    steps = module.trainer.estimated_stepping_batches
    scheduler = OneCycleLR(sgd, 0.3, total_steps=steps, cycle_momentum=False)
    return {"optimizer": sgd, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def two_schedulers(_, sgd):
    by_step = {"scheduler": ExponentialLR(sgd, 0.8), "interval": "step", "frequency": 2}
    return [sgd], [by_step, {"scheduler": StepLR(sgd, 1, 0.5), "frequency": 2}]


def by_hand(module, scheduler, metric):
    scheduler.optimizer.param_groups[0]["lr"] = 0.2 / (module.current_epoch + 1)


class Measured(Plain):
    def __init__(self):
        super().__init__()
        self.accuracy, self.kept = torchmetrics.Accuracy(**CLASSES), []
        f1, auroc = torchmetrics.F1Score(**CLASSES, average="macro"), torchmetrics.AUROC(**CLASSES)
        self.scores = torchmetrics.MetricCollection({"f1": f1, "auroc": auroc}, prefix="val_")

    def forward(self, rows):
        return self.net(rows)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(logits := self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy(logits, batch[1]))
        self.log("recall", torchmetrics.functional.recall(logits, batch[1], **CLASSES))
        self.log("epoch", float(self.current_epoch))
        self.log("loss", loss.item())
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        self.kept.append(loss.detach())
        if batch_idx % 10 == 0:
            largest = logits.max()
            self.log("largest", largest)
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0]).log_softmax(1)
        self.scores.update(logits, batch[1])
        self.log_dict(self.scores)
        self.log("val_acc", accuracy(logits, batch[1], **CLASSES))
        if batch_idx == 0:
            self.drawn = logits.numpy()
        self.log("by hand", (logits.argmax(1) == batch[1]).sum().item() / len(logits))
        self.kept.append({"logits": logits.cpu(), "labels": batch[1]})
        return F.cross_entropy(logits, batch[1])


def metric_in_loss(self, batch, batch_idx):
    logits = self.net(batch[0])
    self.log("accuracy", accuracy(logits, batch[1], **CLASSES))
    return torchmetrics.functional.mean_squared_error(logits.flatten(), batch[0][:, :3].flatten())


class Data(pl.LightningDataModule):
    def setup(self, stage):
        self.made = loaders()

    def train_dataloader(self):
        return self.made["train"]

    def val_dataloader(self):
        return self.made["validation"]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        noise = torch.randn_like(batch[0]) if self.trainer.training else 0
        return batch[0] + noise / (1 + self.trainer.current_epoch), batch[1]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader().dataset)


OWN_DATA = having(
    train_dataloader=lambda self: loader(shuffle=True),
    val_dataloader=lambda self: loader(14),
    on_after_batch_transfer=lambda self, batch, index: (batch[0] * 2, batch[1]),
    on_train_start=lambda self: self.net[0].requires_grad_(False),
)
CASES = {
    "plain": {},
    "a hook that reads the step": {
        "kind": having(
            on_before_batch_transfer=lambda self, batch, _: (
                batch[0] * min(1, self.global_step / 8) if self.training else batch[0],
                batch[1],
            )
        ),
        "accumulate_grad_batches": 2,
    },
    "pytorch_lightning": {"kind": OldName, "package": pytorch_lightning},
    "by epoch": {
        "kind": optimizing(lambda _, sgd: ([sgd], [StepLR(sgd, 1, 0.5)])),
        "max_steps": 12,
    },
    "one cycle": {
        "kind": optimizing(one_cycle),
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.3,
    },
    "frequencies": {"kind": optimizing(two_schedulers), "check_val_every_n_epoch": 2},
    "own scheduler step": {
        "kind": optimizing(lambda _, sgd: ([sgd], [StepLR(sgd, 1)]), lr_scheduler_step=by_hand),
        "limit_train_batches": 0.8,
        "val_check_interval": 2,
        "limit_val_batches": 1,
    },
    "torchmetrics": {"kind": Measured},
    "a metric as the loss": {"kind": having(training_step=metric_in_loss)},
    "datamodule": {"data": lambda: {"datamodule": Data()}},
    "own loaders": {"kind": OWN_DATA, "data": dict},
    "own generator": {
        "data": lambda: {
            "train": loader(24, shuffle=True, generator=torch.Generator().manual_seed(1))
        }
    },
    "stream": {
        "data": lambda: {"train": DataLoader(Stream(), 6)},
        "max_epochs": -1,
        "max_steps": 7,
    },
    "bf16": {"precision": "bf16-mixed"},
    "float64": {"precision": "64-true", "tolerance": 1e-12},
}


@pytest.mark.parametrize("name", CASES)
def test_the_job_gives_the_weights_of_fit(name):
    assert_trains_alike(**CASES[name])


def test_the_module_and_the_generator_are_left_as_they_were():
    module, data = Measured(), loaders()
    before, drawn = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    job = Job.from_lightning(module, epochs=2, **data)
    assert Trial(job).spec.recipe.rounds == 2 and job.model is module
    assert largest_gap(before, module.state_dict()) == 0 and torch.equal(
        drawn, torch.get_rng_state()
    )
    assert (module.kept, module.accuracy.update_count, module.accuracy.tp.sum()) == ([], 0, 0)
    with pytest.raises(RuntimeError, match="not attached"):
        _ = module.trainer


def saving(monitor, mode="min"):
    return ModelCheckpoint(monitor=monitor, mode=mode, save_top_k=0)


@pytest.mark.parametrize(
    ("kind", "monitor", "names"),
    [(Measured, "val_f1", {"val_f1", "val_auroc", "val_acc"}), (Plain, "hits", {"hits"})],
)
def test_logged_metrics_are_lightnings(kind, monitor, names):
    job = job_for(kind, callbacks=[saving(monitor, "max")])
    trial, (due,) = Trial(job), trainer_for().validate(job.model, loader(14), verbose=False)
    found = Metrics(job.metrics).compute(trial.spec, trial.state_dict(), trial.blobs, "")
    assert found == pytest.approx({name: due[name] for name in names})
    assert (job.keep, trial.spec.program.target) == (f"max:{monitor}", "1")


def test_the_logged_loss_is_scored_and_watched():
    callbacks = [EarlyStopping("val_loss", patience=2), saving("val_loss")]
    job = job_for(callbacks=callbacks, check_val_every_n_epoch=2, max_epochs=6)
    score, (due,) = Trial(job).score(), trainer_for().validate(job.model, loader(14), verbose=False)
    assert (score.loss, score.accuracy) == pytest.approx((due["val_loss"], due["hits"]))
    assert (job.patience, job.keep, job.steps_per_round) == (2, "best", 10)


class Averaging(Plain):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def validation_step(self, batch, batch_idx):
        self.mean(self.net(batch[0]).square().mean(), len(batch[0]))
        self.log("val/mse", self.mean, on_step=True, on_epoch=True)


@pytest.mark.parametrize("returns", [True, False])
def test_of_several_logged_losses_the_whole_one_is_scored(returns):
    def validation_step(self, batch, _):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log_dict({"kl_loss": loss * 0.1, "sum_loss" if returns else "total_loss": loss * 1})
        return loss + 0 if returns else None

    trials = (
        Trial(Job.from_lightning(kind(), epochs=1, **loaders()))
        for kind in (
            having(validation_step=validation_step),
            having(validation_step=lambda self, b, _: F.cross_entropy(self.net(b[0]), b[1])),
        )
    )
    assert next(trials).score().loss == pytest.approx(next(trials).score().loss)


def test_a_loss_that_is_logged_only_at_the_epochs_end_is_taken_for_the_steps():
    kind = having(validation_step=lambda self, b, _: F.cross_entropy(self.net(b[0]), b[1]))
    trainer = pl.Trainer(max_epochs=1, callbacks=[saving("val_loss")], logger=False)
    with pytest.warns(JobWarning, match="the mean of the step's loss"):
        assert Job.from_lightning(kind(), trainer=trainer, **loaders()).keep == "best"


def test_whatever_is_minimised_is_the_validation_loss():
    job = job_for(Averaging, callbacks=[EarlyStopping("val/mse_epoch")])
    score, (due,) = Trial(job).score(), trainer_for().validate(job.model, loader(14), verbose=False)
    assert (score.loss, job.patience) == (pytest.approx(due["val/mse_epoch"]), 3)


def test_every_argument_of_the_installed_trainer_is_judged():
    assert set(inspect.signature(pl.Trainer).parameters) <= KNOWN_ARGUMENTS


def with_numpy(self, batch, batch_idx):
    self.log("hits", (self.net(batch[0]).argmax(1).numpy() == batch[1].numpy()).mean())
    return Plain.training_step(self, batch, batch_idx)


STOPPING = EarlyStopping("val_loss")
WARNED = {
    "on_train_epoch_end": {"kind": having(on_train_epoch_end=lambda self: None)},
    "StochasticWeightAveraging": {"callbacks": [pl.callbacks.StochasticWeightAveraging(0.1)]},
    "LambdaCallback": {"kind": having(configure_callbacks=lambda _: pl.callbacks.LambdaCallback())},
    "max_time": {"max_time": "00:01:00:00"},
    "watches 'hits'": {"callbacks": [EarlyStopping("hits", mode="max")]},
    "min_delta": {"callbacks": [EarlyStopping("val_loss", min_delta=0.1)]},
    "min_epochs": {"callbacks": [STOPPING], "min_epochs": 2},
    "val_check_interval": {"callbacks": [STOPPING], "val_check_interval": 2},
    "go by rounds": {"callbacks": [STOPPING], "settings": {"rounds": 2}},
    "with training_step": {"kind": having(validation_step=lambda self, batch: None)},
    "arrays or lists": {"kind": having(validation_step=with_numpy)},
    "first of 2": {"settings": {"validation": [loader(14), loader(8)]}},
    "micro_batches": {"accumulate_grad_batches": 2, "settings": {"micro_batches": 2}},
    "eval mode": {"kind": lambda: Plain().eval()},
}


@pytest.mark.parametrize("words", WARNED)
def test_what_is_not_honoured_is_named(words):
    with pytest.warns(JobWarning, match=words) as caught:
        job_for(**WARNED[words])
    assert [each.filename for each in caught if each.category is JobWarning] == [__file__]


def annealed(self, batch, batch_idx):
    return Plain.training_step(self, batch, batch_idx) * 0.9**self.current_epoch


def alternating(self, batch, batch_idx):
    loss = Plain.training_step(self, batch, batch_idx)
    if batch_idx % 100 == 99:
        loss = -loss
    return loss


def by_rate(self, batch, batch_idx):
    return Plain.training_step(self, batch, batch_idx) * self.optimizers().param_groups[0]["lr"]


def on_plateau(_, sgd):
    return {"optimizer": sgd, "lr_scheduler": ReduceLROnPlateau(sgd), "monitor": "val_loss"}


REFUSED = {
    "manual optimization": {"kind": having(automatic_optimization=False)},
    "overrides optimizer_step": {"kind": having(optimizer_step=lambda *_: None)},
    "depends on current_epoch": {"kind": having(training_step=annealed)},
    "depends on batch_idx": {"kind": having(training_step=alternating)},
    "depends on lr": {"kind": optimizing(two_schedulers, training_step=by_rate)},
    "returns no loss": {"kind": having(training_step=lambda *_: None)},
    "ReduceLROnPlateau": {"kind": optimizing(on_plateau)},
    "multiple optimizers": {"kind": optimizing(lambda self, sgd: [sgd, self.sgd()])},
    "clips by norm": {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"},
    "overfit_batches": {"overfit_batches": 2},
    '"bf16-mixed", .* Set precision="32-true"': {
        "precision": "bf16-mixed",
        "settings": {"arithmetic": "portable"},
    },
    '"64-true", .* Set precision="32-true"': {
        "precision": "64-true",
        "settings": {"arithmetic": "portable-fast"},
    },
    "needs an end": {"max_epochs": None},
    "watches 'train_loss'": {"callbacks": [saving("train_loss")]},
    "one DataLoader": {"settings": {"train": {"a": loader(), "b": loader()}}},
    "epochs is 1.5": {"settings": {"epochs": 1.5}},
    "Give a LightningModule": {"kind": nn.Identity},
    "Give a pytorch_lightning.Trainer": {"kind": OldName},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_would_train_otherwise_is_refused(words):
    with warnings.catch_warnings(action="ignore"), pytest.raises(JobError, match=words):
        Trial(job_for(**REFUSED[words]))


def test_a_job_from_lightning_can_be_portable():
    trial = Trial(job_for(settings={"arithmetic": "portable-fast"}))
    assert trial.spec.arithmetic.name == "portable-fast"
