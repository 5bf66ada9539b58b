"""What a training framework does around a model, in the terms that a job needs."""

from collections.abc import Iterable
from typing import Any

from tdml.graph.export.objective import Step
from tdml.training.recipe import MicroWeights


class TrainingStep(Step):
    """A job takes one as its `loss`. The defaults are those of a plain loop."""

    accumulation: int = 1
    """How many of the loader's batches make one step. An epoch's last step may have fewer."""
    micro_weights: MicroWeights | None = None
    max_steps: int | None = None
    """Training stops after so many, even within an epoch."""
    saved_with: tuple[Any, ...] = ()
    """Whatever else `save_pretrained` should write, such as a tokenizer."""

    def epoch(self, loader: Any, number: int) -> Iterable[Any]:
        """The training loader's batches in one epoch. Epochs count from 0, and come in order."""
        return epoch_of(loader, number)


def epoch_of(loader: Any, number: int) -> Iterable[Any]:
    """A sampler such as `DistributedSampler` must be told the epoch, or it repeats the first."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    for each in (loader, loader.batch_sampler, sampler):
        if hasattr(each, "set_epoch"):
            each.set_epoch(number)
            break
    batches: Iterable[Any] = loader
    return batches
