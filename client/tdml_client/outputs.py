"""What a map job will give for each row, and whether it can be had a batch at a time."""

from collections.abc import Callable

import torch

from tdml.errors import JobError
from tdml.graph.ir import Program
from tdml.graph.operators import is_random
from tdml.modes.batch_inference.mode import BatchInference, Predict
from tdml.modes.batch_inference.results import ResultSpec
from tdml.tensors import TensorSpec
from tdml.training.data import Batch, join

_ROUNDING = 0.05
"""The share of an output's norm that may change with the batch's size, as in 16-bit kernels."""


def result_specs(
    mode: type[BatchInference], program: Program, run: Callable[[Batch], Batch], sample: Batch
) -> dict[str, ResultSpec]:
    row = {name: column[:1] for name, column in sample.items()}
    specs = {}
    one, two = (mode.results(program, run(batch), batch) for batch in (row, join([row, row])))
    for name, value in one.items():
        if mode is Predict and (value.shape[0], two[name].shape) != (1, (2, *value.shape[1:])):
            raise JobError(
                f"The output for 2 rows has the shape {list(two[name].shape)}. "
                "A map job needs one entry for each row, along the first dimension."
            )
        specs[name] = ResultSpec(TensorSpec.of(value[0] if value.dim() else value), value.dim() > 0)
    if mode is Predict and not any(map(is_random, program.eval.nodes)):
        _check_rows_stay_apart(run, sample)
    return specs


def _check_rows_stay_apart(run: Callable[[Batch], Batch], sample: Batch) -> None:
    together = run(sample)["output"]
    if not together.is_floating_point():  # rounding alone can change an index
        return
    rows = [{k: v[n : n + 1] for k, v in sample.items()} for n in range(len(together))]
    apart = torch.cat([run(row)["output"] for row in rows])
    finite = together.isfinite()
    first, second = together[finite].double(), apart[finite].double()
    if not (first - second).norm() <= _ROUNDING * first.norm():
        raise JobError(
            "A row's output depends on the other rows in its batch, and a map job batches them "
            "as it likes. Compute statistics such as a mean first, and close over them."
        )
