"""Scoring a model on held-out rows, a stretch of the graph at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tdml.core import Blobs, Record
from tdml.graph.runtime.stage import Stage
from tdml.training.data import Shard, read_in_order, rows_in
from tdml.training.spec import JobSpec

STRETCH_BYTES = 128 * 2**20
"""A model with cuts is scored in stretches of about this many bytes of weights."""


class Score(Record, frozen=True):
    loss: float | None = None
    """None when it is not finite."""
    accuracy: float | None = None
    """Only for a classifier: one row of class scores for each integer target."""


@torch.no_grad()
def evaluate(
    spec: JobSpec,
    read_part: Callable[[int], dict[str, Tensor]],
    folds: Sequence[Shard],
    blobs: Blobs,
    device: str = "cpu",
) -> Score:
    size = spec.recipe.micro_sizes(spec.recipe.batch_size)[0]
    batches = [batch for fold in folds for batch in read_in_order(fold, blobs, size)]
    carried: list[dict[str, Tensor]] = [{} for _ in batches]
    for start, stop in _stretches(spec):
        stage = Stage(spec.program, spec.program.eval, start, stop, device)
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
            outputs = stage.forward(state, columns, carried[number], rows_in(batch), seed=0)
            if stop == spec.eval_blocks[-1].stop:
                outputs = tally(outputs, batch[spec.program.columns[-1].name])
            carried[number] = outputs
        del state
    rows = sum(map(rows_in, batches))
    loss = sum(float(t["loss"]) * rows_in(b) for t, b in zip(carried, batches, strict=True)) / rows
    correct = [int(each["correct"]) for each in carried if "correct" in each]
    return Score(loss if math.isfinite(loss) else None, sum(correct) / rows if correct else None)


def tally(outputs: dict[str, Tensor], target: Tensor) -> dict[str, Tensor]:
    """Keep the two numbers that a score needs, and let the predictions go."""
    counts = {"loss": outputs["loss"]}
    scores = outputs.get("output")
    labelled = target.dim() == 1 and target.dtype == torch.int64
    if scores is not None and labelled and scores.dim() == 2 and scores.shape[1] > 1:
        counts["correct"] = (scores.argmax(1).cpu() == target).sum()
    return counts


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
