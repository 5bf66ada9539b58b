"""A `Trainer`'s `compute_metrics` as a job's metric."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import EvalPrediction

from tdml_client.integrations.huggingface.review import overridden_methods
from tdml_client.integrations.huggingface.step import TrainerStep, first_prediction
from tdml_client.integrations.inspection import trying

_EVALUATING = {"evaluate", "evaluation_loop", "prediction_step"}


class UnusableError(Exception):
    """Says why a job cannot give `compute_metrics` what the Trainer would."""


def metric_for(step: TrainerStep, batch: Any) -> Callable[[Tensor, Tensor], dict[str, Any]]:
    """Also has the step preprocess the logits, so that those of a whole set are never held."""
    trainer, args = step.trainer, step.trainer.args
    _check(trainer)
    preprocess = trainer.preprocess_logits_for_metrics or (lambda logits, labels: logits)
    if (labels := batch.get(step.target)) is None:
        raise UnusableError(
            f"a job has one column of labels, and label_names is {trainer.label_names}"
        )
    with trying(trainer.model, step, False, "Evaluation"):
        predictions = preprocess(step.evaluate(trainer.model, batch)[1], labels)

    def carried(given: Any, labels: Tensor) -> Tensor | None:
        items = given if isinstance(given, tuple | list) else [given]
        return first_prediction([each for each in items if each is not labels])

    output = carried(predictions, labels)
    if output is None or len(output) != len(labels):
        raise UnusableError("the predictions are no tensor with one entry for each row")
    several = isinstance(predictions, tuple | list)
    items = predictions if several else [predictions]
    layout = ["output" if v is output else "labels" if v is labels else None for v in items]

    def metric(output: Tensor, target: Tensor) -> dict[str, Any]:
        given: dict[str | None, Any] = {"output": output, "labels": target}
        if not args.batch_eval_metrics:
            given = {name: _array(value) for name, value in given.items()}
        parts: Any = tuple(map(given.get, layout))
        whole = {"compute_result": True} if args.batch_eval_metrics else {}
        found = trainer.compute_metrics(
            EvalPrediction(parts if several else parts[0], given["labels"]), **whole
        )
        return {name.removeprefix("eval_"): value for name, value in found.items()}

    if None in layout:
        try:
            metric(output, labels)
        except Exception as error:
            raise UnusableError(
                f"the model has {len(layout)} outputs, a job keeps the first, and with that alone "
                f"it raises {type(error).__name__}"
            ) from None
    step.select = lambda logits, labels: carried(preprocess(logits, labels), labels)
    return metric


def _check(trainer: Any) -> None:
    args = trainer.args
    if getattr(args, "predict_with_generate", False):
        raise UnusableError("predict_with_generate is set, and a job does not generate text")
    if args.include_for_metrics:
        raise UnusableError("include_for_metrics is set, and a job gives only outputs and labels")
    if not args.eval_do_concat_batches:
        raise UnusableError("eval_do_concat_batches is off, and a job joins the batches")
    if names := _EVALUATING.intersection(overridden_methods(trainer)):
        raise UnusableError(f"its inputs come from the overridden {min(names)}")


def _array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
