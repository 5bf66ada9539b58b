"""A job as data, and one stage's share of one round of it."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeVar

import msgspec

from tdml.arithmetic import Arithmetic
from tdml.core import Blobs, Digest, FormatError, Record
from tdml.core.blobs import DiscardedBlobs
from tdml.graph.ir import Graph, Program
from tdml.graph.planning.costs import Block
from tdml.privacy.plan import PrivacyPlan
from tdml.training.batching import listed_shapes
from tdml.training.data import Shard
from tdml.training.parts import Part, Snapshot
from tdml.training.recipe import Recipe

MAX_SPEC_BYTES = 64 * 2**20

R = TypeVar("R", bound=Record)

Cuts = tuple[int, ...]
"""Where each stage of a pipeline stops, as an index into the training graph's nodes."""


class _SpecFields(Record, frozen=True):
    program: Program
    recipe: Recipe
    blocks: tuple[Block, ...]
    eval_blocks: tuple[Block, ...]
    parts: tuple[Part, ...]
    shards: tuple[Shard, ...]
    folds: tuple[Shard, ...]
    salt: str
    """Keeps two jobs apart, and keeps the public digest from confirming a guess."""

    def _shared_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SpecFields.__struct_fields__}


class _SpecFormat1(_SpecFields, frozen=True):
    """A federated job is a local-steps job with no shards."""

    mode: Literal["local-steps", "gradient", "predict", "evaluate"] = "local-steps"
    server_config: dict[str, Any] = msgspec.field(default_factory=dict, name="sharing")
    results: dict[str, Any] = {}  # noqa: RUF012


class JobSpec(_SpecFields, frozen=True, kw_only=True):
    """Everything about a job that stays off the chain. The terms hold its digest."""

    execution_version: int
    mode: str
    """Its name in `tdml.modes.MODES`."""
    config: dict[str, Any]
    """The mode's own settings."""
    attachment: Digest | None = None
    """A blob that the client keeps with the validation rows, and that no node interprets."""

    LATEST_FORMAT = 2

    def format_version(self) -> int:
        return 1 if self.execution_version == 1 else 2

    def to_stored(self) -> Record:
        if self.execution_version > 1:
            return self
        own = {"server_config": self.config} if self.mode == "gradient" else self.config
        named: dict[str, Any] = {"mode": self.mode} if self.config else {}
        return _SpecFormat1(**self._shared_fields() | named | own)

    @classmethod
    def from_stored(cls, version: int, body: msgspec.Raw) -> Self:
        if version > 1:
            return super().from_stored(version, body)
        old = msgspec.json.decode(body, type=_SpecFormat1)
        return cls(
            **old._shared_fields(),
            execution_version=1,
            mode="federated" if old.mode == "local-steps" and not old.shards else old.mode,
            config=old.server_config | ({"results": old.results} if old.results else {}),
        )

    def read_config(self, kind: type[R]) -> R:
        try:
            return msgspec.convert(self.config, kind)
        except msgspec.ValidationError as error:
            raise FormatError(f"The job has settings that do not suit its mode: {error}") from None

    @property
    def least_version(self) -> int:
        """The oldest execution version that has all that the job uses."""
        later = any(each.batches or each.lengths for each in (*self.shards, *self.folds))
        own = 2 if later or self.attachment else 1
        return max(own, self.program.least_version, self.recipe.least_version)

    @property
    def arithmetic(self) -> Arithmetic:
        return self.recipe.computes_in

    @property
    def fold_digests(self) -> list[Digest]:
        """All that is kept with the validation rows."""
        return [*(d for fold in self.folds for d in fold.digests), *filter(None, [self.attachment])]

    @property
    def graph(self) -> Graph:
        """The one that trainers run."""
        return self.program.train or self.program.eval

    @property
    def state_bytes(self) -> int:
        """The most that the model takes as a blob."""
        return sum(tensor.spec.size_bytes + 2048 for tensor in self.program.tensors)

    @property
    def probe_rounds(self) -> float:
        """About how many rounds' work a probe is, since it takes a step at each shape."""
        if self.arithmetic.portable:  # whose kernels do not change with the shape
            return 0.0
        lists = (each.batches for each in self.shards if each.batches)
        shapes = max((len(listed_shapes(self.recipe, each)) for each in lists), default=0)
        return shapes / (self.recipe.steps_per_round * self.recipe.micro_batches)

    def check_cuts(self, cuts: Cuts) -> None:
        stops = [block.stop for block in self.blocks]
        if list(cuts) != [stop for stop in stops if stop in cuts] or stops[-1] not in cuts[-1:]:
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
    """In an elastic mode, the ranks of the round's seats; `stage` is then its own rank."""
    previous_update: Digest | None = None
    """The gradient hash of the round before, if the stage goes on from the state that it binds."""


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
    carried: Blobs = field(default_factory=DiscardedBlobs)
    """What outlives a round: optimizer states, and the updates that bind them."""
    privacy: PrivacyPlan | None = None
    """The member's own, without which it runs no recipe that asks for privacy."""

    def snapshot(self) -> Snapshot:
        return Snapshot.read(self.assignment.model, self.models)
