"""A `Trainer`'s way from a batch to its loss."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import convert_outputs_to_fp32  # type: ignore[import-untyped]
from torch import Tensor, nn

from tdml.core import warn
from tdml.graph.export.structure import arguments_of, leaves_of
from tdml_client.integrations.inspection import trying
from tdml_client.steps import TrainingStep

_TOLERANCE = 1e-4


class TrainerStep(TrainingStep):
    """`trainer` is a copy, which the step may change."""

    trains_all = True

    def __init__(self, trainer: Any, max_steps: int, own_state: Any) -> None:
        self.trainer, self.max_steps = trainer, max_steps
        self.accumulation = trainer.args.gradient_accumulation_steps
        self.saved_with = () if trainer.processing_class is None else (trainer.processing_class,)
        self.target = trainer.label_names[0] if len(trainer.label_names) == 1 else None
        self.counters = list(product((trainer.state, own_state), ("global_step", "epoch")))
        self.code = [each for each in (trainer.compute_loss_func, trainer.compute_loss) if each]
        self.select: Callable[[Any, Any], Any] = first_prediction
        """From the predictions and the labels to the one tensor that metrics are given."""
        self._scale = 1
        self._predicts = "return_outputs" in inspect.signature(trainer.compute_loss).parameters

    def __call__(self, model: Any, batch: Any) -> Any:
        if model.training:
            loss = self._loss(model, batch, self._items_in(batch))
            return loss if self._scale == 1 else loss * self._scale
        loss, predictions = self.evaluate(model, batch)
        labels = arguments_of(batch).get(self.target or "")
        return {"loss": loss, "logits": self.select(predictions, labels)}

    def evaluate(self, model: Any, batch: Any) -> tuple[Tensor, Any]:
        """The loss, and the predictions as `compute_metrics` would have them."""
        wanted = {"return_outputs": True} if self._predicts else {}
        result = self._loss(model, batch, self._items_in(batch), **wanted)
        loss, outputs = result if isinstance(result, tuple) else (result, ())
        if isinstance(outputs, Mapping):
            ignored = getattr(
                getattr(model, "config", None), "keys_to_ignore_at_inference", ["cache"]
            )
            outputs = tuple(v for k, v in outputs.items() if k not in (*ignored, "loss"))
        elif isinstance(outputs, tuple | list):
            outputs = outputs[1:]
        single = isinstance(outputs, tuple | list) and len(outputs) == 1
        return loss.mean() if loss.ndim else loss, outputs[0] if single else outputs

    def weigh_batches(self, model: nn.Module, batch: Any) -> None:
        """Make the batches of a step add up as the Trainer has them.

        It divides each loss by their number, unless it takes the loss to have been divided by
        `num_items_in_batch`. Whether that was really done shows only when the loss is run.
        """
        trainer, items = self.trainer, self._items_in(batch)
        summed = getattr(trainer, "loss_is_scaled_for_ga", None)
        if summed is None:
            takes_items = trainer.model_accepts_loss_kwargs and items is not None
            summed = takes_items or trainer.compute_loss_func is not None
        ignores_items, divides = True, False
        if items is not None:
            once, twice = (self._tried(model, batch, items.clamp(min=1) * n) for n in (1, 2))
            ignores_items = once == twice != 0
            divides = math.isclose(once, 2 * twice, rel_tol=_TOLERANCE)
        if ignores_items:
            self.micro_weights = "fixed" if summed else "equal"
            self._scale = self.accumulation if summed else 1
        elif not (divides and summed):
            warn(
                "The Trainer's loss over gradient_accumulation_steps is neither a mean over the "
                "step's labels nor made of each batch's own mean, as happens with an auxiliary "
                "loss. The job takes the loss that the step would have as one batch. To have them "
                "agree, raise the batch size in place of accumulating, and pass micro_batches=."
            )

    def _tried(self, model: nn.Module, batch: Any, items: Tensor) -> float:
        with trying(model, self, True, "compute_loss"):
            return float(self._loss(model, batch, items))

    def _items_in(self, batch: Any) -> Any:
        device = next((v.device for v in leaves_of(batch).values() if isinstance(v, Tensor)), "cpu")
        return self.trainer.get_batch_samples(iter([batch]), 1, device)[1]

    def _loss(self, model: Any, batch: Any, items: Any, **wanted: bool) -> Any:
        trainer = self.trainer
        with ExitStack() as stack:
            # Accelerate's autocast, from an earlier `train` or `evaluate`, may be a GPU's.
            forward = vars(model).get("_original_forward", model.forward)
            if trainer.accelerator.mixed_precision == "bf16":
                forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(forward))
            stack.enter_context(patch.object(model, "forward", forward))
            if trainer.neftune_noise_alpha and model.training:
                stack.enter_context(model.get_input_embeddings().register_forward_hook(self._noisy))
            stack.enter_context(trainer.compute_loss_context_manager())
            inputs = copy.copy(batch)  # `compute_loss` pops the labels
            return trainer.compute_loss(model, inputs, num_items_in_batch=items, **wanted)

    def _noisy(self, _module: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
        """NEFTune. The Trainer's own hook would fix the batch's length in the graph."""
        size = torch.ones_like(embedded, dtype=torch.float32).sum((1, 2), keepdim=True)
        bound = (self.trainer.neftune_noise_alpha * size.rsqrt()).to(embedded.dtype)
        noisy: Tensor = embedded + (2 * torch.rand_like(embedded) - 1) * bound
        return noisy


def first_prediction(predictions: Any, _labels: Any = None) -> Tensor | None:
    items = predictions if isinstance(predictions, tuple | list) else [predictions]
    return next((each for each in items if isinstance(each, Tensor) and each.ndim), None)
