"""What a training framework does around a model, in the terms that a job needs."""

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
