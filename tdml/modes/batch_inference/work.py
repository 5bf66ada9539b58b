"""One stage's work in a map job."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tdml.core import Blobs, Digest, derive_seed
from tdml.graph.shapes import BatchShape
from tdml.training.data import Batch, read_rows
from tdml.training.spec import Assignment, JobSpec, Task
from tdml.training.stage_round import StageRound
from tdml.training.updates import Update
from tdml.training.work import Channel, Tensors, with_prefix


def batches_of(
    spec: JobSpec, assignment: Assignment, segment: int
) -> Iterator[tuple[int, int, range]]:
    """The shard, step and rows of each batch in a segment."""
    size = spec.recipe.batch_size
    for shard in assignment.shards:
        for step in spec.recipe.steps_of(assignment.round, segment):
            if rows := range(step * size, min((step + 1) * size, spec.shards[shard].rows)):
                yield shard, step, rows


def result_prefix(shard: int, step: int) -> str:
    return f"{shard}/{step}/"


def checkpoint_of(kept: Sequence[Digest]) -> dict[str, Tensor]:
    """All that a stage carries from one segment to the next is the digests of its results."""
    rows = [list(bytes.fromhex(digest)) for digest in kept]
    return {"kept": torch.tensor(rows, dtype=torch.uint8).reshape(len(rows), 32)}


class MapRound(StageRound):
    """Its update has one blob for each segment, with the results of that segment's batches."""

    def __init__(self, task: Task, device: str, keep: Callable[[Tensors, Batch], Tensors]) -> None:
        """`keep` picks a batch's results from the graph's outputs."""
        super().__init__(task, device)
        self._keep = keep
        self._kept: list[Digest] = []

    def restore(self, checkpoint: Tensors) -> None:
        self.begin()
        self._kept = [bytes(row.tolist()).hex() for row in checkpoint["kept"]]

    def checkpoint(self) -> dict[str, Tensor]:
        return checkpoint_of(self._kept)

    def run_segment(self, segment: int, channel: Channel) -> None:  # type: ignore[override]
        spec, last = self.task.spec, self.number == self.stages - 1
        results: dict[str, Tensor] = {}
        for shard, step, rows in batches_of(spec, self.task.assignment, segment):
            at_an_end = last or self.number == 0
            batch = read_rows(spec.shards[shard], self.task.data, rows) if at_an_end else {}
            seed = derive_seed(self.recipe.seed, shard, step)
            if outputs := self.infer(batch, BatchShape(len(rows)), seed, channel):
                results |= with_prefix(result_prefix(shard, step), self._keep(outputs, batch))
        if last:
            self._kept.append(channel.keep(results))

    def write_update(self, blobs: Blobs) -> Update:
        return Update({}, results=dict(enumerate(self._kept)))
