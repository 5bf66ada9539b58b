"""Every use of the Trainer's private names, which any release of transformers may change."""

from typing import Any


def prepared(trainer: Any, batch: Any) -> Any:
    """The batch as the Trainer would hand it to the model."""
    return trainer._prepare_inputs(batch)


def made_its_scheduler(trainer: Any) -> bool:
    """Whether the scheduler is from an earlier `train()`, and not the user's."""
    return bool(trainer._created_lr_scheduler)


def use_one_device(arguments: Any) -> None:
    arguments._n_gpu = min(arguments.n_gpu, 1)
