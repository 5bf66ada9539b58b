"""Naming whatever a LightningModule or its `Trainer` would do that the job will not.

Only what is listed here as honoured or harmless passes in silence.
"""

import inspect
from typing import Any

from torch import nn

from tdml.core import JobError, warn
from tdml_client.integrations.inspection import overridden

_HONOURED_HOOKS = {
    *("training_step", "validation_step", "configure_optimizers", "lr_scheduler_step"),
    *("prepare_data", "setup", "configure_model", "configure_callbacks"),
    *("on_fit_start", "on_train_start", "train_dataloader", "val_dataloader"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
}
_HARMLESS_HOOKS = (
    *("test_", "predict_", "on_test_", "on_predict_", "to_", "load_", "on_load_", "state_dict"),
    *("on_save_checkpoint", "on_exception", "freeze", "unfreeze", "from_datasets"),
)
"""By how their names begin."""
_REFUSED_HOOKS = {
    *("backward", "optimizer_step", "optimizer_zero_grad"),
    *("configure_gradient_clipping", "clip_gradients"),
}
KNOWN_ARGUMENTS = {
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "max_time", "fast_dev_run"),
    *("limit_train_batches", "limit_val_batches", "overfit_batches", "accumulate_grad_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
    *("gradient_clip_val", "gradient_clip_algorithm", "precision", "plugins", "callbacks"),
    *("logger", "accelerator", "strategy", "devices", "num_nodes"),
    # These decide only speed, logs, files, or what happens outside `fit`.
    *("limit_test_batches", "limit_predict_batches", "num_sanity_val_steps", "log_every_n_steps"),
    *("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "deterministic"),
    *("benchmark", "inference_mode", "use_distributed_sampler", "profiler", "detect_anomaly"),
    *("barebones", "sync_batchnorm", "default_root_dir", "enable_autolog_hparams"),
    "model_registry",
}
_KNOWN_CALLBACKS = {
    *("EarlyStopping", "ModelCheckpoint", "TQDMProgressBar", "RichProgressBar", "ModelSummary"),
    *("RichModelSummary", "LearningRateMonitor", "DeviceStatsMonitor"),
}
_PRECISIONS = {"32-true", "64-true", "bf16-mixed", "bf16-true"}


def review_hooks(owner: Any, base: type) -> None:
    """Of a LightningModule or a LightningDataModule."""
    kind = type(owner).__name__
    names = [name for name in overridden(owner, base) if not hasattr(nn.Module, name)]
    for name in sorted(_REFUSED_HOOKS.intersection(names)):
        raise JobError(
            f"{kind} overrides {name}, and a job takes its own steps. Remove it. A scheduler can "
            "do a warm-up, and gradient_clip_val the clipping."
        )
    names = [n for n in names if n not in _HONOURED_HOOKS and not n.startswith(_HARMLESS_HOOKS)]
    if names:
        warn(f"{kind} overrides {', '.join(names)}, which the job will not call.")


def review_module(module: Any, base: type) -> None:
    kind = type(module).__name__
    if not module.automatic_optimization:
        raise JobError(
            f"{kind} uses manual optimization, and a job takes one step of its optimizer for each "
            "loss. Return the loss from training_step, with automatic_optimization left on."
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise JobError(f"{kind}.training_step takes a dataloader_iter. Have it take a batch.")
    review_hooks(module, base)


def review_trainer(trainer: Any, base: type) -> None:
    for name in ("overfit_batches", "reload_dataloaders_every_n_epochs"):
        if getattr(trainer, name):
            raise JobError(f"A job reads one loader as it is, and cannot honour {name}. Remove it.")
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
        raise JobError('A job clips by norm. Remove gradient_clip_algorithm="value".')
    if trainer.world_size > 1:
        warn(
            f"The Trainer has {trainer.world_size} devices, each with a batch of its own, and a "
            "step of the job has one batch of the loader. Multiply batch_size to match."
        )
    parts = trainer, trainer.strategy, trainer.precision_plugin
    unknown = [type(each).__name__ for each in parts if not is_lightnings(each)]
    parameters = inspect.signature(base).parameters
    for name in sorted(parameters.keys() - KNOWN_ARGUMENTS):
        unknown += [name] * (getattr(trainer, name, None) not in (None, parameters[name].default))
    if unknown:
        warn(f"TDML does not know the Trainer's {', '.join(unknown)}, so the job ignores that.")
    plain = ("CSVLogger", "TensorBoardLogger", "DummyLogger")  # a Trainer has one of these unasked
    if loggers := [n for each in trainer.loggers if (n := type(each).__name__) not in plain]:
        warn(
            f"The job will not write to {', '.join(loggers)}. Pass report_to to run.follow(), "
            "which reports to TensorBoard, MLflow or W&B."
        )


def precision_of(trainer: Any) -> str:
    if trainer.precision == "16-mixed":
        warn('The job trains in float32, and not "16-mixed". A native job honours "bf16-mixed".')
        return "32-true"
    if trainer.precision not in _PRECISIONS:
        raise JobError(
            f"precision is {trainer.precision!r}. Choose from: {', '.join(sorted(_PRECISIONS))}."
        )
    return str(trainer.precision)


def review_callbacks(callbacks: list[Any]) -> None:
    others = (
        c for c in callbacks if not is_lightnings(c) or type(c).__name__ not in _KNOWN_CALLBACKS
    )
    names = [type(each).__name__ for each in others]
    if names := ["Timer (max_time)" if name == "Timer" else name for name in names]:
        warn(
            f"The job will not call {', '.join(names)}: Python code cannot travel. To watch the "
            "job, loop over run.follow()."
        )


def is_lightnings(value: object) -> bool:
    return type(value).__module__.startswith(("lightning.", "pytorch_lightning."))
