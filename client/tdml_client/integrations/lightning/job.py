"""A job's settings, from a LightningModule and perhaps its `Trainer`."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from tdml.core import JobError, warn
from tdml_client.data.loaders import epoch_of
from tdml_client.integrations.batches import (
    Batches,
    Generators,
    ValidationDraws,
    first_batch,
    length_of,
)
from tdml_client.integrations.lightning import review
from tdml_client.integrations.lightning.fit import Fit, package_of
from tdml_client.integrations.lightning.schedule import scheduler_for
from tdml_client.integrations.lightning.scoring import scoring
from tdml_client.integrations.lightning.step import LightningStep
from tdml_client.integrations.settings import (
    refuse_precision_if_portable,
    refuse_settings,
    warn_of_micro_batches,
    with_rounds,
)
from tdml_client.torch_lock import TORCH_LOCK


def settings_for(
    module: Any, data: tuple[Any, Any, Any], trainer: Any, epochs: Any, given: Mapping[str, Any]
) -> dict[str, Any]:
    """`data` holds the training loader, the validation loader and the DataModule."""
    package = package_of(module)
    refuse_settings(given, ("model", "loss", "optimizer"), "the LightningModule")
    for theirs, ours in (("train_dataloaders", "train"), ("val_dataloaders", "validation")):
        if theirs in given:
            raise JobError(f"A job has no setting {theirs}. Give that loader as {ours}=.")
    if epochs is not None and (not isinstance(epochs, int | np.integer) or epochs < 1):
        raise JobError(f"epochs is {epochs!r}. Give a whole number from 1 up.")
    if isinstance(data[0], package.LightningDataModule) and data[2] is None:
        data = None, data[1], data[0]
    kinds = {
        "trainer": (trainer, package.Trainer),
        "datamodule": (data[2], package.LightningDataModule),
    }
    for name, (value, kind) in kinds.items():
        if value is not None and not isinstance(value, kind):
            raise JobError(
                f"{name} is a {type(value).__module__}.{type(value).__name__}. "
                f"Give a {package.__name__}.{kind.__name__}."
            )
    review.review_module(module, package.LightningModule)
    if data[2] is not None:
        review.review_hooks(data[2], package.LightningDataModule)
    if trainer is not None:
        review.review_trainer(trainer, package.Trainer)
        if (precision := trainer.precision) not in ("32-true", "16-mixed"):  # both train in float32
            refuse_precision_if_portable(given, f'precision="{precision}"', 'precision="32-true"')
    review.review_callbacks(callbacks := _callbacks(module, trainer))
    with TORCH_LOCK, Generators().in_use():
        fit = Fit(module, data, trainer, None if epochs is None else int(epochs))
        settings = _settings(fit, callbacks, given)
    if (
        trainer is not None
        and settings.get("patience")
        and (trainer.min_epochs or trainer.min_steps)
    ):
        warn("The job does not honour min_epochs or min_steps: it may stop early before them.")
    if not module.training:
        warn(
            "The module is in eval mode, which Lightning would keep, and the job trains it in "
            "train mode. Call module.train() first to have them agree."
        )
    return settings


def _callbacks(module: Any, trainer: Any) -> list[Any]:
    """The module's own replace the Trainer's of the same class."""
    own = module.configure_callbacks()
    own = list(own) if isinstance(own, list | tuple) else [own] * (own is not None)
    others = [] if trainer is None else trainer.callbacks
    return own + [each for each in others if not any(isinstance(c, type(each)) for c in own)]


def _settings(fit: Fit, callbacks: list[Any], given: Mapping[str, Any]) -> dict[str, Any]:
    trainer, step = fit.trainer, LightningStep(fit)
    warn_of_micro_batches(step, given)
    batches = _count(trainer.num_training_batches, trainer.limit_train_batches)
    validates = trainer.enable_validation and fit.validation is not None
    validation = _validation_batches(fit) if fit.validation is not None else None
    train = _training_batches(fit, batches, validation if validates else None)
    step.tried("training_step", first := first_batch(train, "train"))
    step.skip_metrics("training_step", first, None)
    held = first_batch(validation, "validation") if validates and validation is not None else None
    epochs = trainer.max_epochs if trainer.max_epochs > 0 else trainer.max_steps
    settings = {"model": fit.module, "train": train, "validation": validation, "loss": step}
    settings |= {"optimizer": trainer.optimizers[0], "epochs": epochs}
    settings |= {"clip_norm": trainer.gradient_clip_val or None}
    settings |= {"seed": torch.initial_seed() % 2**63} | scoring(step, held, callbacks, given)
    if "lr_schedule" not in given:
        settings["lr_schedule"] = scheduler_for(fit, batches)
    if batches is None or not validates:
        return settings | dict(given)
    epoch_steps = -(-batches // step.accumulation)
    steps = min(epochs * epoch_steps, step.max_steps or math.inf)
    settings |= given
    return with_rounds(settings, _interval(trainer, batches, settings), int(steps))


def _count(batches: float, limit: float) -> int | None:
    if math.isfinite(batches):
        return int(batches)
    return limit if isinstance(limit, int) else None


def _interval(trainer: Any, batches: int, settings: Mapping[str, Any]) -> int:
    """The steps from one validation to the next."""
    every, epochs = int(min(trainer.val_check_batch, 2**62)), trainer.check_val_every_n_epoch
    accumulation = trainer.accumulate_grad_batches
    if epochs and every >= batches:
        return int(-(-batches // accumulation) * epochs)
    interval = int(-(-every // accumulation))
    regular = (epochs is None or (epochs == 1 and not batches % every)) and not (
        every % accumulation or batches % accumulation
    )
    if not regular and (settings.get("patience") or settings.get("keep", "last") != "last"):
        warn(
            "val_check_interval does not cut the steps evenly, and a job's rounds have one length. "
            f"Early stopping and the best model go by rounds of {interval:,} steps."
        )
    return interval


def _transferred(
    fit: Fit, batches: Iterable[Any], stage: str, epoch: int, first_step: int = 0
) -> Iterator[Any]:
    """Through the hooks that come before the step. They run here, so they may be any Python."""
    for number, batch in enumerate(batches):
        step = first_step + number // fit.trainer.accumulate_grad_batches
        with (
            fit.attached(stage),
            patch.dict(vars(fit.trainer), current_epoch=epoch, global_step=step),
        ):
            batch = fit.trainer.precision_plugin.convert_input(batch)
            batch = fit.owner_of("on_before_batch_transfer").on_before_batch_transfer(batch, 0)
            mover = fit.owner_of("transfer_batch_to_device")
            batch = mover.transfer_batch_to_device(batch, torch.device("cpu"), 0)
            if (owner := fit.owner_of("on_after_batch_transfer")) is not fit.module:
                batch = owner.on_after_batch_transfer(batch, 0)
        yield batch


def _validation_batches(fit: Fit) -> Batches:
    loader: Any = fit.validation
    counts = fit.trainer.num_val_batches or [length_of(loader) or math.inf]
    count = _count(counts[0], fit.trainer.limit_val_batches or 1.0)
    return Batches(
        loader, lambda _: _transferred(fit, islice(loader, count), "validating", 0), count
    )


def _training_batches(fit: Fit, count: int | None, validation: Batches | None) -> Batches:
    trainer, total, steps = fit.trainer, 0, 0
    draws = None if validation is None else ValidationDraws(lambda: validation.read(0))
    every, epochs = trainer.val_check_batch, trainer.check_val_every_n_epoch

    def read(epoch: int) -> Iterator[Any]:
        nonlocal total, steps
        total, steps = (total, steps) if epoch else (0, 0)
        due = draws if epochs is None or (epoch + 1) % epochs == 0 else None
        given = islice(epoch_of(fit.train, epoch), count)
        for number, batch in enumerate(_transferred(fit, given, "training", epoch, steps), 1):
            yield batch
            total += 1
            steps += (number - 1) % trainer.accumulate_grad_batches == 0
            if due and (total if epochs is None else number) % every == 0:
                due.take()
        if due and math.isinf(every):
            due.take()

    return Batches(fit.train, read, count)
