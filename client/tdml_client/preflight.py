"""Trying an exported program on the client's machine, for what would end its job after payment."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec
import torch
from torch import Tensor

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.core import Blobs, FormatError, JobError
from tdml.graph.ir import Program, State
from tdml.graph.operators import reads_values_of
from tdml.graph.runtime.stage import Stage
from tdml.graph.shapes import BatchShape, shape_of
from tdml.graph.weighting import Piece, combined_loss
from tdml.training.batching import validation_batches
from tdml.training.data import Batch, Shard, rows_in
from tdml.training.recipe import Recipe

_TRIED_FOLDS = 8
_SINGLE_ROWS = (
    "A pipeline would get batches of one row, and the model cannot train on those, as BatchNorm "
    "cannot."
)


def runner_of(
    program: Program, tensors: Mapping[str, Tensor], arithmetic: Arithmetic = NATIVE
) -> Callable[[Batch], Batch]:
    """Native serves for any job's shapes, labels and NaNs, and is the quickest."""
    stage = Stage(program, program.eval, 0, len(program.eval.nodes), arithmetic=arithmetic)

    @torch.no_grad()
    def run(batch: Batch) -> Batch:
        state = {name: tensors[name].cpu() for name in stage.tensors}
        with torch.autocast("cpu", enabled=False):  # the caller's is not the job's
            return stage.forward(state, batch, {}, shape_of(program.columns, batch), seed=0)

    return run


def check_weights(program: Program, tensors: Mapping[str, Tensor]) -> None:
    trainable = [tensor.name for tensor in program.tensors if tensor.role == "trainable"]
    if not trainable:
        raise JobError("The loss depends on none of the parameters that the optimizer holds.")
    for name in trainable:
        if not tensors[name].isfinite().all():
            raise JobError(f"The parameter {name} holds NaN or infinity. Initialise it first.")


def check_sparse_gradients(program: Program, recipe: Recipe) -> None:
    """The user's loop would fail on a dense one too."""
    nodes = program.train.nodes if program.train else ()
    dense = {v for node in nodes if not node.args.get("sparse") for v in reads_values_of(node)}
    held = (n for g in recipe.groups if recipe.optimizer_of(g) == "SparseAdam" for n in g.names)
    if name := next((name for name in held if State(name) in dense), None):
        raise JobError(
            f"SparseAdam holds {name!r}, whose gradient is dense. Give it only embeddings that "
            "have sparse=True, and the rest to another: optimizer=[sparse_adam, adam]."
        )


def check_scores(
    run: Callable[[Batch], Batch],
    recipe: Recipe,
    program: Program,
    folds: Sequence[Shard],
    blobs: Blobs,
) -> None:
    """A loss that cannot be taken apart may have no value on a few rows, and would end the job."""
    for fold in (each for each in folds[:_TRIED_FOLDS] if each.digests[0] in blobs):
        batch = min(validation_batches(recipe, program, [fold], blobs), key=rows_in)
        if not run(batch)["loss"].isfinite():
            raise JobError(
                f"The loss is not finite on a batch of {rows_in(batch)} validation rows, as "
                "happens when a mask leaves nothing to divide by. Guard the division with "
                "clamp(min=1), or give other validation rows."
            )


def allowing_single_rows(recipe: Recipe, shard_rows: set[int], works: Callable[[], bool]) -> Recipe:
    """An epoch ends in a batch of one row, as the loop's would, if the model can train on that."""
    allowing = msgspec.structs.replace(recipe, single_row_batches=True)
    if not recipe.steps_per_epoch or all(1 not in allowing.epoch(n).sizes for n in shard_rows):
        return recipe
    if works():
        return allowing
    if any(1 in recipe.epoch(rows).sizes for rows in shard_rows):
        raise JobError(f"{_SINGLE_ROWS} Raise global_batch_size or lower pipelines.")
    return recipe


def check_single_rows(shapes: Iterable[BatchShape], works: Callable[[], bool]) -> None:
    """For a loader's batches, which stay as they are."""
    if any(shape.rows == 1 for shape in shapes) and not works():
        raise JobError(
            f"{_SINGLE_ROWS} Give the loader drop_last=True or a larger batch_size, or lower "
            "pipelines or micro_batches."
        )


def trains_on_one_row(program: Program, tensors: Mapping[str, Tensor], sample: Batch) -> bool:
    try:
        _, buffers = _training_pass(program, tensors, {k: c[:1] for k, c in sample.items()})
    except (FormatError, IndexError, RuntimeError, ValueError):
        return False
    return all(v.isnan().sum() <= tensors[name].isnan().sum() for name, v in buffers.items())


def check_first_loss(program: Program, tensors: Mapping[str, Tensor], sample: Batch) -> None:
    """Only if rows do not couple does a loss on a few say anything of a whole batch's."""
    if program.coupled or program.least_version == 1:  # version 1 gives NaN for a masked row
        return
    try:
        outputs, _ = _training_pass(program, tensors, sample)
    except (FormatError, IndexError, RuntimeError, ValueError):
        return  # the checks of single rows and of labels name the cause
    if not math.isfinite(loss := combined_loss([Piece(outputs, rows_in(sample))])):
        raise JobError(
            f"The loss is {loss} on the first rows of the data, before any training. Check what "
            "the model divides by or takes the log of, and that the target comes last in a batch."
        )


@torch.no_grad()
def _training_pass(
    program: Program, tensors: Mapping[str, Tensor], batch: Batch
) -> tuple[Batch, dict[str, Tensor]]:
    """The outputs, and copies of the buffers as it leaves them."""
    graph = program.train or program.eval
    stage, shape = Stage(program, graph, 0, len(graph.nodes)), shape_of(program.columns, batch)
    buffers = {t.name: tensors[t.name].clone() for t in program.tensors if t.role == "buffer"}
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        return stage.forward({**tensors, **buffers}, batch, {}, shape, seed=0), buffers
