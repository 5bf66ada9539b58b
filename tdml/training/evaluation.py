"""Scoring a model on held-out rows, a stretch of the graph at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from tdml.core import Blobs, Record
from tdml.graph.ir import Program
from tdml.graph.runtime.card_kernels import set_card_precision
from tdml.graph.runtime.stage import Stage
from tdml.graph.shapes import shape_of
from tdml.graph.weighting import Piece, Tensors, combined_loss
from tdml.training.batching import validation_batches
from tdml.training.data import Batch, Shard, rows_in
from tdml.training.spec import JobSpec

STRETCH_BYTES = 128 * 2**20
"""A model with cuts is scored in stretches of about this many bytes of weights."""
GROUP_ROWS, GROUP_BYTES = 4096, 256 * 2**20
"""About the most of the validation set that is held at once."""
_LABEL_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Score(Record, frozen=True):
    loss: float | None = None
    """None when it is not finite."""
    accuracy: float | None = None
    """Only for a classifier: one row of class scores for each integer target."""


def evaluate(
    spec: JobSpec,
    read_part: Callable[[int], dict[str, Tensor]],
    folds: Sequence[Shard],
    blobs: Blobs,
    device: str = "cpu",
) -> Score:
    pieces: list[Piece] = []
    for group in _groups(validation_batches(spec.recipe, spec.program, folds, blobs)):
        pieces += _run(spec, read_part, group, device)
    # A loss that is a sum is scaled up to the whole set, so that all scores can be compared.
    every = sum((fold.batches or fold).rows for fold in spec.folds)
    loss = combined_loss(pieces, every / sum(piece.rows for piece in pieces), spec.arithmetic)
    return Score(loss if math.isfinite(loss) else None, accuracy_of(pieces))


def _groups(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    group: list[Batch] = []
    rows = size_bytes = 0
    for batch in batches:
        if rows >= GROUP_ROWS or size_bytes >= GROUP_BYTES:
            yield group
            group, rows, size_bytes = [], 0, 0
        group.append(batch)
        rows += rows_in(batch)
        size_bytes += sum(column.nbytes for column in batch.values())
    yield group


@torch.no_grad()
def _run(
    spec: JobSpec, read_part: Callable[[int], dict[str, Tensor]], batches: list[Batch], device: str
) -> list[Piece]:
    carried: list[dict[str, Tensor]] = [{} for _ in batches]
    set_card_precision(device, spec.execution_version)
    for start, stop in _stretches(spec):
        stage = Stage(spec.program, spec.program.eval, start, stop, device, spec.arithmetic)
        wanted = set(stage.tensors)
        state = {
            name: stage.prepare(name, tensor)
            for number, part in enumerate(spec.parts)
            if any(tensor.name in wanted for tensor in part.tensors)
            for name, tensor in read_part(number).items()
            if name in wanted
        }
        for number, batch in enumerate(batches):
            columns = {name: batch[name].to(device) for name in stage.columns}
            shape = shape_of(spec.program.columns, batch)
            outputs = stage.forward(state, columns, carried[number], shape, seed=0)
            if stop == spec.eval_blocks[-1].stop:
                outputs = tally(spec.program, outputs, batch)
            carried[number] = outputs
        del state
    return [Piece(each, rows_in(batch)) for each, batch in zip(carried, batches, strict=True)]


def target_of(program: Program, batch: Batch) -> Tensor | None:
    name = program.columns[-1].name if program.target is None else program.target
    if (column := next((each for each in program.columns if each.name == name), None)) is None:
        return None
    return batch[name][0] if column.whole and name in batch else batch.get(name)


def tally(program: Program, outputs: Tensors, batch: Batch) -> dict[str, Tensor]:
    """Keep the few numbers that a score needs, and let the predictions go."""
    kept, scores = dict(outputs), outputs.get("output")
    kept.pop("output", None)
    target = target_of(program, batch)
    if scores is None or target is None or (scores.dim(), target.dim()) != (2, 1):
        return kept
    dtypes = (torch.int64,) if program.target is None else _LABEL_TYPES
    if scores.shape[1] > 1 and target.dtype in dtypes:
        kept["correct"] = (scores.argmax(1).cpu() == target).sum()
        if program.target:  # a label that names no class is one that the loss ignores
            kept["labelled"] = ((target >= 0) & (target.long() < scores.shape[1])).sum()
    return kept


def accuracy_of(pieces: Sequence[Piece]) -> float | None:
    """From what `tally` kept."""
    if "correct" not in pieces[0].outputs:
        return None
    labelled = sum(int(each.outputs.get("labelled", each.rows)) for each in pieces)
    return sum(int(each.outputs["correct"]) for each in pieces) / labelled if labelled else None


def _stretches(spec: JobSpec) -> Iterator[tuple[int, int]]:
    sizes = {tensor.name: tensor.spec.size_bytes for tensor in spec.program.tensors}
    start = stop = 0
    held: set[str] = set()
    for block in spec.eval_blocks:
        grown = held | set(block.tensors)
        if held and grown != held and sum(sizes[name] for name in grown) > STRETCH_BYTES:
            yield start, stop
            start, grown = stop, set(block.tensors)
        stop, held = block.stop, grown
    yield start, stop
