"""What a mode decides. The defaults are those of pipelines that train, each on its own shard."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec import structs

from tdml.core import Digest, Record
from tdml.judging.combiner import Combiner
from tdml.modes.placement import Placement
from tdml.modes.volumes import Volumes, mutable_bytes
from tdml.proof.schemes import scheme_named
from tdml.proof.trace import Delivery
from tdml.protocol.metadata import Notice
from tdml.protocol.terms import Terms
from tdml.training.parts import Snapshot
from tdml.training.recipe import Recipe
from tdml.training.spec import Cuts, JobSpec, Task
from tdml.training.updates import Update
from tdml.training.work import Tensors, Work

Settings = Any
"""The client's `Job`, which the library cannot import."""


@dataclass(frozen=True)
class Layout:
    shards: int
    pipelines: int
    """As the chain counts them: one for each server."""
    config: Record | None = None


class Mode(ABC):
    """The class serves a client that is making a job. An instance is bound to one job's spec."""

    label: ClassVar[str]
    """Completes the sentence "That setting has no meaning in..."."""
    settings: ClassVar[frozenset[str]]
    """Of the `Job` settings that only some modes have, its own. With "mode", a user can name it."""
    first_version: ClassVar[int] = 2
    """The oldest execution version that has it."""
    config_type: ClassVar[type[Record]] = Record
    placement_type: ClassVar[type[Placement]] = Placement
    combiner_type: ClassVar[type[Combiner]]
    retries: ClassVar[int] = 3
    """The rounds that the budget can pay for again, where one fault has a whole round redone."""
    elastic: ClassVar[bool] = False
    """Whether seats take messages as they come, and go on without a peer that has gone."""
    private_rows: ClassVar[bool] = False
    """Whether the rows never leave their trainer, so that nobody can replay it."""
    serves: ClassVar[bool] = False
    """Whether it answers an owner's batches, and has no rounds of work to hand in or combine."""
    shares_updates: ClassVar[bool] = False
    """Whether seats may see one another's updates, to build each model from the one before."""
    single_by_default: ClassVar[bool] = True
    """Whether a job that does not say has one pipeline, and not as many as can be staffed."""
    receipt_summary: ClassVar[str] = ""
    """What a receipt says in place of how much was replayed."""

    @classmethod  # noqa: B027
    def check_settings(cls, job: Settings) -> None:
        """Raise `JobError` for settings that do not go together."""

    @classmethod
    def most_pipelines(cls, servers: int, trainers: int, stages: int) -> int:
        """The highest `Job.pipelines` that so many nodes can staff."""
        return min(servers, trainers // stages)

    @classmethod
    def lay_out(cls, job: Settings, pipelines: int, servers: int) -> Layout:
        """`servers` are those that could be hired."""
        return Layout(pipelines, pipelines)

    @classmethod
    def round_steps(cls, steps: int, pipelines: int) -> int | None:
        """The least that a round should have, if its length matters to a job of so many steps."""
        return None

    @classmethod
    def state_interval(cls, recipe: Recipe, audit_rate: float) -> int | None:
        """The recipe's, if it carries state. None where that would tell of private rows."""
        return None if cls.private_rows else scheme_named(recipe.audit).state_interval(audit_rate)

    @classmethod
    def adapt(
        cls, job: Settings, layout: Layout, recipe: Recipe, state: Tensors
    ) -> tuple[Layout, Recipe, Tensors]:
        """Fit the loop's recipe and optimizer state to the mode, from execution version 2 on."""
        return layout, recipe, state

    def __init__(self, spec: JobSpec) -> None:
        self.spec, self.placement = spec, self.placement_type(spec)
        self.config: Any = spec.read_config(self.config_type)

    def rules(self, terms: Terms, notice: Notice) -> dict[str, bool]:
        """Whether each rule holds, by the words that follow "The job" when it does not."""
        spec, servers_compute = self.spec, self.placement.servers_compute
        interval = self.state_interval(spec.recipe, notice.audit_rate)
        return {
            "has graphs that do not suit its mode": spec.program.train is not None,
            "has servers that do not suit its mode": terms.servers_commit == servers_compute,
            "has a notice that does not suit its mode": (notice.service is not None) == self.serves,
            "has rows that do not suit its notice": (notice.dataset is not None)
            == self.private_rows,
            "has another number of shards than its mode": len(spec.shards)
            == self.placement.shard_count(terms.pipelines),
            "asks for screening, which its mode lacks": notice.replay == "exact"
            or "replay" in self.settings,
            "audits whole rounds, which its mode does not": not spec.recipe.audit
            or "audit" in self.settings,
            "carries optimizer state, which its mode does not": not spec.recipe.carry_state
            or "optimizer_state" in self.settings,
            "hands in optimizer state at another interval than its mode": spec.recipe.state_interval
            == (interval if spec.recipe.carry_state else None),
            "has a quorum, which its mode or its execution version lacks": not terms.quorum
            or ("quorum" in self.settings and spec.execution_version > 1),
            "has no validation set": bool(spec.folds),
        }

    def announced(self, notice: Notice) -> Notice:
        """The notice, with what it may say of the mode from execution version 2 on."""
        return structs.replace(notice, mode=self.spec.mode, gradient=None)

    def default_top_k(self, pipelines: int) -> int:
        return pipelines if pipelines <= 2 else pipelines - round(0.3 * pipelines)

    def first_snapshot(self, parts: tuple[Digest, ...], state: dict[int, Digest]) -> Snapshot:
        """`state` is, by part, what the user's optimizer holds."""
        return Snapshot(parts, inner_state=state)

    def extended(self, recipe: Recipe) -> tuple[Record, Recipe]:
        """The config for a job that goes on from this one, and that job's recipe fitted to it."""
        return self.config, recipe

    @abstractmethod
    def work(self, task: Task, device: str) -> Work: ...

    def model_blobs(self, task: Task, snapshot: Snapshot) -> list[Digest]:
        """Those that the work reads."""
        held = self.spec.held_parts(task.assignment.cuts, task.assignment.stage)
        return snapshot.digests_of(held, snapshot.state_for(task.assignment.pipeline))

    def trainer_volumes(self, cuts: Cuts, stage: int, notice: Notice, pipelines: int) -> Volumes:
        """By default, a trainer fetches its part of the model, and hands in as much."""
        model = mutable_bytes(self.spec, self.spec.held_parts(cuts, stage))
        return Volumes(update=model, download=model, model=model, checkpoint=model)

    def server_volumes(self) -> Volumes | None:
        """None if a server only relays."""
        return None

    def round_model_bytes(self, notice: Notice) -> int:
        """What is new in each round's model, with the state that is stored beside it."""
        return mutable_bytes(self.spec)

    def max_update_blobs(self, task: Task) -> int:
        spec, place = self.spec, task.assignment
        return len(spec.owned_parts(place.cuts, place.stage)) + spec.recipe.hands_in_state(
            place.round
        )

    def blob_limit_bytes(self) -> int:
        """No honest blob is larger: a checkpoint of the whole model, a boundary, or some rows."""
        spec = self.spec
        boundary = max(block.crossing_bytes for block in spec.blocks)
        row = sum(column.spec.size_bytes for column in spec.program.columns)
        rows = max(chunk.rows for shard in (*spec.shards, *spec.folds) for chunk in shard.chunks)
        return max(4 * spec.state_bytes, 2 * boundary, row * rows) + 2**20

    @property
    def max_update_norm(self) -> float | None:
        """The job's own bound on an update, if it has one."""
        return None

    def steps_before(self, task: Task, segment: int) -> int | None:
        """How often a seat's optimizer steps in its round before a segment, if that is fixed."""
        return None

    def round_change(self, task: Task, update: Update) -> dict[str, float]:
        """By weight, the squared norm of its change over a seat's round, if the update says."""
        return {}

    def trace_flaw(self, delivery: Delivery, round: int) -> str | None:
        """What no honest trace of this mode shows, if anyone can see it without a replay."""
        return None
