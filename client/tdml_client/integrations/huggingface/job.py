"""A job's settings, from a `transformers.Trainer`."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from transformers import (
    EarlyStoppingCallback,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    Trainer,
    TrainerState,
    set_seed,
    trainer_utils,
)

from tdml.core import JobError, warn
from tdml_client.data.loaders import epoch_of
from tdml_client.integrations.batches import (
    Batches,
    Generators,
    ValidationDraws,
    first_batch,
    length_of,
)
from tdml_client.integrations.huggingface import trainer_internals as internals
from tdml_client.integrations.huggingface.metrics import UnusableError, metric_for
from tdml_client.integrations.huggingface.review import review
from tdml_client.integrations.huggingface.step import TrainerStep
from tdml_client.integrations.settings import (
    refuse_precision_if_portable,
    refuse_settings,
    warn_of_micro_batches,
    warn_of_stopping_by,
    with_rounds,
)
from tdml_client.torch_lock import TORCH_LOCK


def settings_for(trainer: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(trainer, Trainer):
        raise JobError(f"trainer is a {type(trainer).__name__}. Give a transformers.Trainer.")
    if trainer.train_dataset is None:
        raise JobError("The Trainer has no train_dataset. Give it one.")
    owned = "model", "train", "validation", "loss", "optimizer", "epochs"
    refuse_settings(given, owned, "the Trainer")
    if trainer.accelerator.mixed_precision == "bf16":
        refuse_precision_if_portable(given, "bf16=True", "bf16=False")
    review(trainer)
    with TORCH_LOCK, Generators().in_use():
        return _settings(_ready_copy(trainer), trainer.state, given)


def _ready_copy(trainer: Any) -> Any:
    """A copy that has done what `train()` does before its loop."""
    twin = copy.copy(trainer)
    twin.args, twin.log = copy.copy(trainer.args), lambda *_, **__: None
    if twin.model_init:
        set_seed(twin.args.seed)
        twin.model = twin.model_wrapped = twin.call_model_init()
        twin.optimizer = twin.lr_scheduler = None
    has_tokens = isinstance(twin.processing_class, PreTrainedTokenizerBase | ProcessorMixin)
    if has_tokens and hasattr(twin.model, "config"):
        trainer_utils.align_special_tokens(twin.model, twin.processing_class)  # type: ignore[no-untyped-call]
    return twin


def _settings(trainer: Any, own_state: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """`own_state` is that of the user's trainer, which a function without `self` would read."""
    args, loader = trainer.args, trainer.get_train_dataloader()
    epochs, epoch_steps, *_, steps = trainer.set_initial_training_values(args, loader)
    if steps < 1 or length_of(loader) == 0:
        raise JobError("The Trainer would take no step. Check num_train_epochs and the data.")
    # Nothing but logs may depend on the counters. At 1, few of those are written.
    trainer.state = TrainerState(epoch=1, global_step=1, max_steps=steps, num_train_epochs=epochs)
    trainer.state.compute_steps(args, steps)
    held, watched = _validation_loaders(trainer)
    train = _training_batches(trainer, loader, held)
    step = TrainerStep(trainer, steps, own_state)
    internals.use_one_device(args)  # the batches have their size, and one device takes them
    if step.accumulation > 1:
        step.weigh_batches(trainer.model, first_batch(train, "train_dataset"))
    warn_of_micro_batches(step, given)
    settings = {"model": trainer.model, "train": train, "loss": step, "seed": args.seed}
    settings |= {"epochs": min(epochs, steps)} | _optimization(trainer, steps, given)
    if held:
        settings["validation"] = validation = Batches(
            held[0],
            lambda _: (internals.prepared(trainer, batch) for batch in held[0]),
            length_of(held[0]),
        )
        settings |= _scoring(step, validation, watched, given)
    intervals = {"steps": trainer.state.eval_steps, "epoch": length_of(loader) and epoch_steps}
    interval = intervals.get(args.eval_strategy.value)
    return with_rounds(settings | dict(given), interval and int(interval), steps)


def _validation_loaders(trainer: Any) -> tuple[list[Any], str]:
    """The job's own comes first. Also the name of the score that picks the best model."""
    watched = (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
    if not isinstance(sets := trainer.eval_dataset, dict):
        return ([] if sets is None else [trainer.get_eval_dataloader()]), watched
    names = sorted(sets, key=lambda name: -len(name) * watched.startswith(f"{name}_"))
    if names[1:]:
        warn(f"A job has one validation set. It takes {names[0]!r}, and leaves out {names[1:]}.")
    loaders = [trainer.get_eval_dataloader(name) for name in names]
    return loaders, watched.removeprefix(f"{names[0]}_") if names else watched


def _training_batches(trainer: Any, loader: Any, held: list[Any]) -> Batches:
    args, every = trainer.args, trainer.state.eval_steps
    passes = [ValidationDraws(each.__iter__) for each in held]
    steps = 0

    def evaluate_if(due: bool) -> None:
        for each in passes if due else ():
            each.take()

    def end_step() -> None:
        nonlocal steps
        steps += 1
        evaluate_if(
            args.eval_strategy == "steps" and steps % every == 0 and steps >= args.eval_delay
        )

    def read(epoch: int) -> Iterator[Any]:
        nonlocal steps
        steps, count = steps if epoch else 0, 0
        evaluate_if(args.eval_on_start and not epoch)
        for count, batch in enumerate(epoch_of(loader, epoch), 1):
            done = epoch + (count - 1) / (length_of(loader) or math.inf)
            with patch.dict(vars(trainer.state), global_step=steps, epoch=done):
                ready = internals.prepared(trainer, batch)
            yield ready
            if count % args.gradient_accumulation_steps == 0:
                end_step()
        if count % args.gradient_accumulation_steps:
            end_step()
        evaluate_if(args.eval_strategy == "epoch" and epoch + 1 >= args.eval_delay)

    return Batches(loader, read, length_of(loader))


def _optimization(trainer: Any, steps: int, given: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(trainer.optimizer, AcceleratedOptimizer):
        trainer.optimizer = trainer.optimizer.optimizer
    if internals.made_its_scheduler(trainer):
        trainer.lr_scheduler = None
    if trainer.optimizer is not None and trainer.lr_scheduler is None:
        trainer.optimizer = _with_own_groups(trainer.optimizer)
    trainer.create_optimizer()
    settings = {"optimizer": trainer.optimizer}
    if "lr_schedule" not in given:
        trainer.create_scheduler(num_training_steps=steps)
        settings["lr_interval"] = "step"
        settings["lr_schedule"] = scheduler = trainer.lr_scheduler
        if isinstance(scheduler, ReduceLROnPlateau) or not isinstance(scheduler, LRScheduler):
            raise JobError(
                f"The Trainer's scheduler, a {type(scheduler).__name__}, does not follow from the "
                "step alone, and a job fixes its rates in advance. Change lr_scheduler_type."
            )
    if 0 < (norm := trainer.args.max_grad_norm or 0) < math.inf:
        settings["clip_norm"] = norm
        held = {id(each) for group in trainer.optimizer.param_groups for each in group["params"]}
        named = trainer.model.named_parameters()
        if idle := [name for name, each in named if each.requires_grad and id(each) not in held]:
            warn(
                f"The optimizer does not hold {idle[0]!r}. The Trainer counts its gradient "
                "towards max_grad_norm, and the job will not. Freeze it with requires_grad_(False)."
            )
    return settings


def _with_own_groups(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """A copy for a new scheduler to set the rates of. `copy.copy` would lose the hooks."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=list(map(dict, optimizer.param_groups)))
    return twin


def _scoring(
    step: TrainerStep, validation: Batches, watched: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Metrics, the best model and early stopping."""
    trainer, args, settings = step.trainer, step.trainer.args, dict[str, Any]()
    lack = "the Trainer computes no such metric"
    if trainer.compute_metrics and not args.prediction_loss_only and "metrics" not in given:
        try:
            metric = metric_for(step, first_batch(validation, "eval_dataset"))
            settings["metrics"] = {"compute_metrics": metric}
        except UnusableError as error:
            warn(f"The job will not call compute_metrics: {(lack := str(error))}.")
    by_loss = watched == "loss" and not args.greater_is_better
    if args.load_best_model_at_end and args.eval_strategy != "no" and "keep" not in given:
        if not by_loss and (watched == "loss" or not (settings or given.get("metrics"))):
            raise JobError(
                f"The job cannot choose its best model by {watched!r}: {lack}. "
                'Pass keep="best" for the lowest validation loss, or keep="last".'
            )
        direction = "max" if args.greater_is_better else "min"
        settings["keep"] = "best" if by_loss else f"{direction}:{watched}"
        if args.save_strategy == "steps" and trainer.state.save_steps != trainer.state.eval_steps:
            warn(
                "save_steps differs from eval_steps. The Trainer can go back only to a step that "
                "it saved, and the job returns the best of all its rounds."
            )
    for callback in trainer.callback_handler.callbacks:
        if type(callback) is not EarlyStoppingCallback or "patience" in given:
            continue
        if not by_loss:
            warn_of_stopping_by(watched)
            continue
        settings["patience"] = callback.early_stopping_patience
        if callback.early_stopping_threshold:
            warn("The job does not honour early_stopping_threshold: any lower loss counts.")
    if args.eval_delay and settings.keys() & {"keep", "patience"}:
        warn("The job does not honour eval_delay: every round counts, from the first.")
    return settings
