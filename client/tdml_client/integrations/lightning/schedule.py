"""Lightning's schedulers, each with its interval and frequency, as one that advances every step."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tdml.core import JobError
from tdml_client.integrations.lightning.fit import Fit

Advance = Callable[[list[Any], int], None]


class StepwiseScheduler(LRScheduler):
    def __init__(self, optimizer: Optimizer, schedulers: list[Any], advance: Advance) -> None:
        """The base class would set the rates, which the schedulers have done."""
        self.optimizer, self.last_epoch = optimizer, 0
        self._parts, self._advance = schedulers, advance

    def step(self, epoch: int | None = None) -> None:
        self._advance(self._parts, self.last_epoch)
        self.last_epoch += 1


def scheduler_for(fit: Fit, batches: int | None) -> LRScheduler | None:
    """`batches` are those of an epoch, if that is known."""
    trainer, configs = fit.trainer, fit.trainer.lr_scheduler_configs
    accumulation = trainer.accumulate_grad_batches
    for config in configs:
        kind = type(config.scheduler).__name__
        if config.reduce_on_plateau:
            raise JobError(
                f"{kind} depends on results, but a job fixes its rates in advance. Return another "
                'scheduler from configure_optimizers, or pass lr_schedule="cosine".'
            )
        if batches is None and (config.interval, config.frequency) != ("step", 1):
            raise JobError(
                f"{kind} goes by epochs or has a frequency, and the loader has no length. "
                'Give the Dataset a __len__, or use "interval": "step".'
            )

    def advance(schedulers: list[Any], step: int) -> None:
        epoch, within = divmod(step, -(-batches // accumulation)) if batches else (0, step)
        read = min((within + 1) * accumulation, batches or 2**62)
        counts = {"step": read, "epoch": epoch + 1} if read == batches else {"step": read}
        with (
            fit.attached("training"),
            patch.dict(vars(trainer), current_epoch=epoch, global_step=step + 1),
        ):
            for interval, count in counts.items():
                for config, scheduler in zip(configs, schedulers, strict=True):
                    if config.interval == interval and count % config.frequency == 0:
                        fit.module.lr_scheduler_step(scheduler, None)

    schedulers = [config.scheduler for config in configs]
    return StepwiseScheduler(trainer.optimizers[0], schedulers, advance) if configs else None
