"""A job as data, and one stage's share of one round of it."""

from dataclasses import dataclass
from typing import Literal

from tdml.blobs import Blobs
from tdml.digests import Digest
from tdml.errors import FormatError
from tdml.graph.ir import Graph, Program
from tdml.graph.planning.costs import Block
from tdml.modes.parameter_server.config import ParameterServerConfig
from tdml.records import Record
from tdml.tensors import TensorSpec
from tdml.training.data import Shard
from tdml.training.parts import Part, Snapshot
from tdml.training.recipe import Recipe

MAX_SPEC_BYTES = 64 * 2**20

Mode = Literal["local-steps", "gradient", "predict", "evaluate"]

Cuts = tuple[int, ...]
"""Where each stage of a pipeline stops, as an index into the training graph's nodes."""


class ResultSpec(Record, frozen=True):
    spec: TensorSpec
    per_row: bool

    def for_rows(self, rows: int) -> TensorSpec:
        return TensorSpec(self.spec.dtype, (rows, *self.spec.shape)) if self.per_row else self.spec


class JobSpec(Record, frozen=True):
    """Everything about a job that stays off the chain. The terms hold its digest."""

    program: Program
    recipe: Recipe
    blocks: tuple[Block, ...]
    eval_blocks: tuple[Block, ...]
    parts: tuple[Part, ...]
    shards: tuple[Shard, ...]
    folds: tuple[Shard, ...]
    salt: str
    """Keeps two jobs apart, and keeps the public digest from confirming a guess."""
    mode: Mode = "local-steps"
    sharing: ParameterServerConfig | None = None
    """Given in gradient mode, and only then."""
    results: dict[str, ResultSpec] = {}  # noqa: RUF012
    """What a map job gives for each batch."""

    @property
    def maps(self) -> bool:
        return self.mode in ("predict", "evaluate")

    @property
    def federated(self) -> bool:
        return not self.shards

    @property
    def graph(self) -> Graph:
        """The one that trainers run."""
        return self.program.train or self.program.eval

    @property
    def blob_limit_bytes(self) -> int:
        """No honest blob is larger: a checkpoint of the whole model, a boundary, or some rows."""
        state = sum(tensor.spec.size_bytes + 2048 for tensor in self.program.tensors)
        boundary = max(block.crossing_bytes for block in self.blocks)
        row = sum(column.spec.size_bytes for column in self.program.columns)
        rows = max(chunk.rows for shard in (*self.shards, *self.folds) for chunk in shard.chunks)
        if self.maps:  # a segment's results, from every shard if one pipeline is left
            batches = len(self.shards) * (self.recipe.steps_per_round // self.recipe.segments + 1)
            sizes = [
                each.for_rows(self.recipe.batch_size).size_bytes for each in self.results.values()
            ]
            boundary = max(boundary, batches * (sum(sizes) + 1024))
        waiting = 4 * self.sharing.trainers if self.sharing else 0  # gradients in a server's queue
        return max((4 + waiting) * state, 2 * boundary, row * rows) + 2**20

    def check_cuts(self, cuts: Cuts) -> None:
        stops = [block.stop for block in self.blocks]
        cuts = tuple(set(cuts)) if self.sharing else cuts  # there, each trainer runs the whole
        if (
            not cuts
            or list(cuts) != [stop for stop in stops if stop in cuts]
            or cuts[-1] != stops[-1]
        ):
            raise FormatError("The stage plan does not cut the model between its blocks.")

    def holders(self, part: Part, cuts: Cuts) -> list[int]:
        """The stages that hold a part: more than one when a weight is tied."""
        return [stage for stage in range(len(cuts)) if part.used_in(*span_of(cuts, stage))]

    def held_parts(self, cuts: Cuts, stage: int) -> list[int]:
        return [n for n, part in enumerate(self.parts) if part.used_in(*span_of(cuts, stage))]

    def owned_parts(self, cuts: Cuts, stage: int) -> list[int]:
        """The parts in a stage's update. A tied weight is reported by its first holder."""
        return [
            number
            for number, part in enumerate(self.parts)
            if part.mutable and self.holders(part, cuts)[:1] == [stage]
        ]


def span_of(cuts: Cuts, stage: int) -> tuple[int, int]:
    return (cuts[stage - 1] if stage else 0), cuts[stage]


class Assignment(Record, frozen=True):
    """With the job, all that decides a stage's result."""

    round: int
    pipeline: int
    stage: int
    cuts: Cuts
    model: Digest
    shards: tuple[int, ...] = ()
    """Those that it works on, if not just its pipeline's."""
    peers: tuple[int, ...] = ()
    """In gradient mode, the round's trainers and servers; `stage` is then its own number."""


@dataclass(frozen=True)
class Task:
    """An assignment, with the stores that it reads and writes."""

    spec: JobSpec
    assignment: Assignment
    models: Blobs
    data: Blobs
    artifacts: Blobs
    """Checkpoints, boundary tensors and updates."""
    own_rows: Shard | None = None
    """In a federated job, the trainer's own."""

    def snapshot(self) -> Snapshot:
        return Snapshot.read(self.assignment.model, self.models)
