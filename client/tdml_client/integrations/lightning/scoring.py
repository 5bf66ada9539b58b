"""The validation loss, the metrics, the best model and early stopping, from what a module logs."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tdml.core import JobError, warn
from tdml.graph.export.structure import leaves_of
from tdml_client.integrations.lightning.metric_calls import recomputation
from tdml_client.integrations.lightning.review import is_lightnings
from tdml_client.integrations.lightning.step import LightningStep, Outcome
from tdml_client.integrations.settings import warn_of_stopping_by

Metrics = dict[str, Callable[[Tensor, Tensor], Any]]

_TOTAL = re.compile(r"total|^(val(id(ation)?)?[_/ ])?loss$", re.IGNORECASE)
_ADDED_TO_NAMES = re.compile(r"(_epoch)?(/dataloader_idx_0)?$")


def scoring(
    step: LightningStep, batch: Any | None, callbacks: list[Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """`batch` is one of validation, if the module validates. This also sets the step up."""
    done = None if batch is None else step.tried("validation_step", batch)

    def watching(kind: str, setting: str) -> list[Any]:
        own = (each for each in callbacks if is_lightnings(each) and type(each).__name__ == kind)
        copies = [copy.copy(each) for each in own if each.monitor and setting not in given]
        for each in copies:
            if done and each.monitor not in done.logged:
                each.monitor = _ADDED_TO_NAMES.sub("", each.monitor)
        return copies

    stoppers, savers = watching("EarlyStopping", "patience"), watching("ModelCheckpoint", "keep")
    metrics: Metrics = {}
    if done:
        _choose_loss(step, done, [c.monitor for c in stoppers + savers if c.mode == "min"])
        if step.validates_with == "validation_step":
            _take_for_the_loss(step, done, stoppers + savers)
        if step.validates_with == "validation_step" and "metrics" not in given:
            metrics = _metrics(step, done, savers[0].monitor if savers else None)
    settings: dict[str, Any] = {"metrics": metrics} if metrics else {}
    for saver in savers[:1]:
        if (saver.monitor, saver.mode) == (step.loss_name, "min"):
            settings["keep"] = "best"
        elif saver.monitor in (given.get("metrics") or metrics):
            settings["keep"] = f"{saver.mode}:{saver.monitor}"
        else:
            raise JobError(
                f"ModelCheckpoint watches {saver.monitor!r}, which the job cannot compute. Log it "
                'in validation_step, or pass keep="best" for the lowest validation loss, or '
                'keep="last".'
            )
    if savers[1:]:
        warn(f"Of several ModelCheckpoints, the job honours the one on {savers[0].monitor!r}.")
    for stopper in stoppers:
        if (stopper.monitor, stopper.mode) != (step.loss_name, "min"):
            warn_of_stopping_by(stopper.monitor)
            continue
        settings["patience"] = max(stopper.patience, 1)
        limits = "stopping_threshold", "divergence_threshold"
        unmet = [name for name in limits if getattr(stopper, name) is not None]
        if unmet := ["min_delta"] * bool(stopper.min_delta) + unmet:
            warn(f"The job does not honour {', '.join(unmet)}. It stops by patience alone.")
    return settings


def _choose_loss(step: LightningStep, done: Outcome, minimised: list[str]) -> None:
    plain = [name for name, v in done.logged.items() if _is_plain(v, done)]
    losses = [name for name in plain if "loss" in name.lower()]
    returns = _is_plain(done.loss(), done)
    returned = [n for n in losses if returns and torch.allclose(done.logged[n], done.loss())]
    totals = [name for name in losses if _TOTAL.search(name)]
    name = next(iter([n for n in minimised if n in plain] + returned + totals), None)
    if name is None and losses and not (returns and losses[1:]):
        name = losses[0]
        if losses[1:]:
            warn(
                f"validation_step logs several losses, and the job scores by {name!r}. To choose "
                "another, return it from validation_step."
            )
    fault = "neither returns a loss nor logs a tensor with 'loss' in its name"
    if name or returns:
        step.skip_metrics("validation_step", done.batch, name)
        if not step.leaves_torch("validation_step", done.batch):
            step.validates_with, step.loss_name = "validation_step", name
            return
        fault = "turns tensors into arrays or lists, which cannot be traced"
    warn(
        f"validation_step {fault}, so the job scores the validation set with training_step. "
        "Pass metrics= for any other score."
    )


def _take_for_the_loss(step: LightningStep, done: Outcome, callbacks: list[Any]) -> None:
    """Many modules log their mean loss only in `on_validation_epoch_end`, which a job skips."""
    unlogged = (each for each in callbacks if each.monitor not in done.logged)
    for each in (each for each in unlogged if each.mode == "min"):
        if "loss" in (name := each.monitor.lower()) and "val" in name:
            warn(
                f"{type(each).__name__} watches {each.monitor!r}, which validation_step does not "
                "log. The job takes that to be the mean of the step's loss."
            )
            each.monitor = step.loss_name


def _metrics(step: LightningStep, done: Outcome, watched: str | None) -> Metrics:
    """A graph gives one output, so these are the logged metrics that can share it."""
    columns = {id(v): name for name, v in leaves_of(done.batch).items() if isinstance(v, Tensor)}
    options: list[tuple[int, Metrics]] = []
    for number, call in enumerate(done.calls):
        if len(call.args) < 2 or id(call.args[1]) not in columns:
            continue
        output, target, *_ = call.args
        alike = [
            each
            for each in done.calls
            if [id(v) for v in each.args[:2]] == [id(output), id(target)]
            and not any(isinstance(v, Tensor) for v in (*each.args[2:], *each.kwargs.values()))
        ]
        found = ((n, recomputation(v, each)) for n, v in done.logged.items() for each in alike)
        metrics = {name: function for name, function in found if function}
        if metrics and isinstance(output, Tensor) and output.shape[:1] == target.shape[:1]:
            options.append((number, metrics))
    options.sort(key=lambda option: watched not in option[1])
    value = done.logged.get(watched or "")
    if watched and watched != step.loss_name and _is_plain(value, done):
        return _logged_mean(step, watched)
    if not options:
        return {}
    number, metrics = options[0]
    step.select = lambda outcome: outcome.calls[number].args[0]
    step.target = columns[id(done.calls[number].args[1])]
    return metrics


def _logged_mean(step: LightningStep, name: str) -> Metrics:
    """Each row carries its batch's value, so that their mean is weighted as Lightning's is."""

    def select(outcome: Outcome) -> Tensor:
        first = next(v for v in leaves_of(outcome.batch).values() if getattr(v, "ndim", 0))
        value: Tensor = outcome.logged[name].reshape(1).expand(first.shape[0]).clone()
        return value

    step.select = select
    return {name: lambda output, target: output.double().mean()}


def _is_plain(value: Any, done: Outcome) -> bool:
    """Whether it is one number in a tensor, and no result of torchmetrics."""
    number = isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()
    return number and not any(recomputation(value, call) for call in done.calls)
