"""A user's own metrics, computed on the client from a round's model and the validation set.

Rows come in a validation loader's own order; other validation data is shuffled. 16-bit outputs
become float32, and `target` is None if the data has no labels. A mapping's numbers keep their own
names, or become "metric/name" if a name is taken.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.kernel import only_backends
from tdml.core import Blobs, JobError, warn
from tdml.training.batching import validation_batches
from tdml.training.data import rows_in
from tdml.training.evaluation import target_of
from tdml.training.spec import JobSpec
from tdml_client.preflight import runner_of
from tdml_client.torch_lock import TORCH_LOCK

PADDING = -100
_TRIAL_ROWS, _TRIAL_BYTES = 128, 64 * 2**20
_SECONDS_WITHOUT_BACKENDS = 2.0
"""A portable pass that ends sooner is not worth waiting for the compiler."""

_log = logging.getLogger("tdml")


class Metrics:
    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        if not isinstance(functions, Mapping) or not all(
            isinstance(name, str) and callable(each) for name, each in functions.items()
        ):
            raise JobError(
                'metrics must map names to functions f(output, target), as in {"f1": f1}.'
            )
        self._functions = dict(functions)
        self._names = {name: [name] for name in functions}
        """What each function gave when it last worked."""

    def unknown(self) -> dict[str, float]:
        return {name: math.nan for names in self._names.values() for name in names}

    def check(
        self, spec: JobSpec, tensors: Mapping[str, Tensor], rows: Blobs, needed: str | None
    ) -> None:
        """Try them on the starting model. A few rows can show that they work, but not that they
        fail: AUC, for one, needs both classes. So a failure is tried again on every row.
        """
        for few in (True, False):
            values, errors = self._apply(*predict(spec, tensors, rows, few=few))
            if not errors and needed in (None, *values):
                return
        for name, error in errors.items():
            text = f"The metric {name!r} fails on the starting model, with {_described(error)}."
            if not isinstance(error, ArithmeticError):
                raise JobError(
                    f"{text} It is called as f(output, target), with two tensors that hold the "
                    "whole validation set, and must return a number or a mapping of names to "
                    "numbers. Where it has no value, return NaN."
                ) from error
            warn(f"{text} It will be NaN in any round in which it fails.")  # such as 0 / 0
        if not errors:
            raise JobError(
                f"keep names the metric {needed!r}, and the job's metrics give only: "
                f"{', '.join(values)}."
            )

    def compute(
        self, spec: JobSpec, tensors: Mapping[str, Tensor], rows: Blobs, label: str
    ) -> dict[str, float]:
        """It never raises, since the model is worth more than its score. What fails is NaN."""
        try:
            values, errors = self._apply(*predict(spec, tensors, rows))
        except Exception as failure:  # such as outputs that do not fit in memory
            values, errors = self.unknown(), dict.fromkeys(self._functions, failure)
        for name, error in errors.items():
            _log.warning("The metric %r is NaN for %s: %s.", name, label, _described(error))
        return values

    def _apply(
        self, output: Tensor, target: Tensor | None
    ) -> tuple[dict[str, float], dict[str, Exception]]:
        values, errors = dict[str, float](), dict[str, Exception]()
        for place, (name, function) in enumerate(self._functions.items(), 1):
            given = [output, target]
            if place < len(self._functions):  # a metric may overwrite the padding in place
                given = [each if each is None else each.clone() for each in given]
            try:
                with TORCH_LOCK, torch.random.fork_rng(devices=[]):
                    found = _numbers(name, function(*given))
                self._names[name] = list(found)
            except Exception as error:
                found, errors[name] = dict.fromkeys(self._names[name], math.nan), error
            for key, value in found.items():
                taken = key in values or (key != name and key in self._functions)
                values[f"{name}/{key}" if taken else key] = value
        return values, errors


def predict(
    spec: JobSpec, tensors: Mapping[str, Tensor], rows: Blobs, *, few: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The outputs of the job's eval graph, and the targets unless the job has none."""
    program = spec.program
    if "output" not in program.eval.outputs:
        raise JobError(
            "metrics need the model's predictions, and it gives only a loss. In eval mode, have it "
            "return its predictions too, such as (loss, logits), or leave metrics out."
        )
    run = runner_of(program, tensors, spec.arithmetic)
    outputs, targets = list[Tensor](), list[Tensor]()
    count = size_bytes = 0
    start = time.thread_time()
    for batch in validation_batches(spec.recipe, program, spec.folds, rows):
        brief = few or time.thread_time() - start < _SECONDS_WITHOUT_BACKENDS
        backends = only_backends(()) if brief else nullcontext()
        with TORCH_LOCK, torch.random.fork_rng(devices=[]), backends:
            outputs.append(run(batch)["output"])
        if (target := target_of(program, batch)) is not None:
            targets.append(target)
        count, size_bytes = count + rows_in(batch), size_bytes + outputs[-1].nbytes
        if few and (count >= _TRIAL_ROWS or size_bytes >= _TRIAL_BYTES):
            break
    return concatenate(outputs), concatenate(targets) if targets else None


def concatenate(batches: Sequence[Tensor]) -> Tensor:
    """Along the rows, with shorter batches padded at the end of each other axis."""
    sizes = [max(axis) for axis in zip(*(each.shape[1:] for each in batches), strict=True)]
    dtype = batches[0].dtype
    if dtype.is_floating_point and dtype.itemsize < 4:  # NumPy has no bfloat16
        dtype = torch.float32
    if all(list(each.shape[1:]) == sizes for each in batches):
        return torch.cat(list(batches)).to(dtype)
    shape = [sum(map(len, batches)), *sizes]
    joined, first = torch.full(shape, PADDING, dtype=dtype if dtype.is_signed else torch.int64), 0
    for each in batches:
        joined[slice(first, first + len(each)), *map(slice, each.shape[1:])] = each
        first += len(each)
    return joined


def _numbers(name: str, result: object) -> dict[str, float]:
    """A mapping's other entries, such as a confusion matrix, are passed over."""
    entries = result.items() if isinstance(result, Mapping) else [(name, result)]
    found = {str(key): n for key, value in entries if (n := _number(value)) is not None}
    if not found:
        shape = f" of shape {list(result.shape)}" if isinstance(result, Tensor | np.ndarray) else ""
        raise TypeError(f"it returned a {type(result).__name__}{shape}, and no single number")
    return found


def _number(value: object) -> float | None:
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else None


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).rstrip('.')}"
