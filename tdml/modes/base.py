"""What a mode decides. The defaults are those of pipelines that train, each on its own shard."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from tdml.core import Digest, Record
from tdml.judging.combiner import Combiner
from tdml.modes.placement import Placement
from tdml.proof.trace import Delivery
from tdml.protocol.metadata import Notice
from tdml.protocol.terms import Terms
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec, Task
from tdml.training.work import Work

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

    def __init__(self, spec: JobSpec) -> None:
        self.spec, self.placement = spec, self.placement_type(spec)
        self.config: Any = spec.read_config(self.config_type)

    def rules(self, terms: Terms, notice: Notice) -> dict[str, bool]:
        """Whether each rule holds, by the words that follow "The job" when it does not."""
        spec, servers_compute = self.spec, self.placement.servers_compute
        return {
            "has graphs that do not suit its mode": spec.program.train is not None,
            "has servers that do not suit its mode": terms.servers_commit == servers_compute,
            "has rows that do not suit its notice": (notice.dataset is not None)
            == self.private_rows,
            "has another number of shards than its mode": len(spec.shards)
            == self.placement.shard_count(terms.pipelines),
            "asks for screening, which its mode lacks": notice.replay == "exact"
            or "replay" in self.settings,
            "has no validation set": bool(spec.folds),
        }

    @abstractmethod
    def work(self, task: Task, device: str) -> Work: ...

    def model_blobs(self, task: Task, snapshot: Snapshot) -> list[Digest]:
        """Those that the work reads."""
        held = self.spec.held_parts(task.assignment.cuts, task.assignment.stage)
        return snapshot.digests_of(held, with_state=False)

    def max_update_blobs(self, task: Task) -> int:
        return len(self.spec.owned_parts(task.assignment.cuts, task.assignment.stage))

    def blob_limit_bytes(self) -> int:
        """No honest blob is larger: a checkpoint of the whole model, a boundary, or some rows."""
        spec = self.spec
        boundary = max(block.crossing_bytes for block in spec.blocks)
        row = sum(column.spec.size_bytes for column in spec.program.columns)
        rows = max(chunk.rows for shard in (*spec.shards, *spec.folds) for chunk in shard.chunks)
        return max(4 * spec.state_bytes, 2 * boundary, row * rows) + 2**20

    def trace_flaw(self, delivery: Delivery) -> str | None:
        """What no honest trace of this mode shows, if anyone can see it without a replay."""
        return None
