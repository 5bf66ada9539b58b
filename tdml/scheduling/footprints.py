"""The traffic, disk and memory that a job takes of each role, if no round is run twice."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tdml.core.units import UNLIMITED_BYTES
from tdml.graph.planning.plan import Machine, Plan, PlannedStage
from tdml.modes import mode_of
from tdml.modes.placement import plan_for
from tdml.modes.volumes import Volumes, bytes_of
from tdml.proof.schemes import scheme_named
from tdml.protocol.metadata import Notice
from tdml.protocol.state import Seat
from tdml.training.data import Shard
from tdml.training.spec import JobSpec

_COPIES = 2
"""A folder holds twice what could not be computed again."""
_RECORD_BYTES = 2**14
"""About what a seat's trace and its finding take in a round, without messages."""


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """One node's, in bytes."""

    first_bytes: int
    """Downloaded once, before the first round."""
    up_bytes: int
    """In a round, on average, with its audits."""
    down_bytes: int
    disk_bytes: int
    """The most that it holds of the job at any time."""
    memory_bytes: int
    """For one worker, above its idle size."""


class Footprints:
    """For a job whose pipelines are cut as in `plan`; by default, evenly or not at all."""

    def __init__(
        self, spec: JobSpec, notice: Notice, pipelines: int, plan: Plan | None = None
    ) -> None:
        self._spec, self._notice, self._pipelines = spec, notice, pipelines
        self._mode, self._scheme = mode_of(spec), scheme_named(spec.recipe.audit)
        self._whole = _even_plan(spec, 1)
        self._plan = plan or (_even_plan(spec, n) if (n := notice.stages or 1) > 1 else self._whole)
        self._cuts = tuple(stage.stop for stage in self._plan.stages)
        self._replicas = self._mode.placement.replicas(pipelines)
        self.stages = [
            self._mode.trainer_volumes(self._cuts, stage, notice, pipelines)
            for stage in range(len(self._cuts))
        ]
        self._server = self._mode.server_volumes()

    @property
    def replayed_share(self) -> float:
        recipe, rate = self._spec.recipe, self._notice.audit_rate
        if self._mode.private_rows:
            return 0
        return self._scheme.replayed_share(rate, recipe.segments, recipe.state_interval)

    @property
    def whole_memory_bytes(self) -> int:
        return self._whole.stages[0].memory_bytes

    @property
    def rows_bytes(self) -> int:
        """What a trainer that reads rows holds of them."""
        shards = len(self._mode.placement.shards(Seat("", 0, 0), ())) or 1
        return shards * max((self._stored([each]) for each in self._spec.shards), default=0)

    @property
    def upload_bytes(self) -> int:
        """The client's."""
        return self._stored((*self._spec.shards, *self._spec.folds)) + self._spec.state_bytes

    @property
    def trainers(self) -> list[Footprint]:
        """By stage."""
        return [self._trainer(number, stage) for number, stage in enumerate(self._plan.stages)]

    @property
    def server(self) -> Footprint:
        if self._server:
            return self._seat(self._server, 0, self.whole_memory_bytes)
        relayed = sum(each.sent for each in self.stages)
        waiting = 2 * relayed // self._spec.recipe.steps_per_round
        return Footprint(
            first_bytes=0,
            up_bytes=relayed,
            down_bytes=relayed,
            disk_bytes=0,
            memory_bytes=waiting,
        )

    def validator(self, *, has_standby: bool = False) -> Footprint:
        downloads = sum(count * each.download for each, count in self._seats)
        return Footprint(
            first_bytes=self.upload_bytes,
            up_bytes=downloads + has_standby * self.standby.down_bytes,
            down_bytes=math.ceil(sum(count * self.handed_in(each) for each, count in self._seats)),
            disk_bytes=self._holder_bytes(_COPIES),
            memory_bytes=self._replay_memory_bytes,
        )

    @property
    def standby(self) -> Footprint:
        kept = sum(count * self._kept(each) for each, count in self._seats)
        return Footprint(
            first_bytes=self.upload_bytes,
            up_bytes=0,
            down_bytes=math.ceil(kept + self._mode.round_model_bytes(self._notice)),
            disk_bytes=self._holder_bytes(_COPIES),
            memory_bytes=self._replay_memory_bytes,
        )

    @property
    def bucket_bytes(self) -> int:
        """What the validator or its standby stores, if that is in a bucket and not on its disk."""
        return self._holder_bytes(copies=1)

    def handed_in(self, seat: Volumes) -> float:
        """What the validator gets from a seat in a round, on average."""
        if not self._scheme.checkpoints:
            return self._kept(seat)
        recipe = self._spec.recipe
        readers = sum(recipe.reads_state([segment]) for segment in range(recipe.segments))
        opened = (recipe.segments - 1) * seat.checkpoint + readers * seat.state + seat.received
        return self._kept(seat) + self.replayed_share * opened

    def _kept(self, seat: Volumes) -> float:
        """What of that stays among the job's evidence."""
        recipe = self._spec.recipe
        if not (interval := recipe.state_interval):
            return seat.update + _RECORD_BYTES
        if self._scheme.checkpoints:
            states = float(math.ceil(recipe.rounds / interval))
        else:
            states = 1 + (recipe.rounds - 1) * self.replayed_share
        return seat.update + _RECORD_BYTES + seat.state * states / recipe.rounds

    @property
    def _seats(self) -> list[tuple[Volumes, int]]:
        """Each kind that computes, and how many there are of it."""
        trainers = [(each, self._replicas) for each in self.stages]
        return trainers + ([(self._server, self._pipelines)] if self._server else [])

    @property
    def _replay_memory_bytes(self) -> int:
        """Without checkpoints, a pipeline's stages are replayed together."""
        stages = self._plan.stages if self._scheme.checkpoints else self._whole.stages
        return max(stage.memory_bytes for stage in stages)

    def _holder_bytes(self, copies: int) -> int:
        """It keeps every round, and `copies` of the latest and of what no replay has shown."""
        model, rounds = self._mode.round_model_bytes(self._notice), self._spec.recipe.rounds
        replayed = self._scheme.checkpoints and self._notice.promises_replay
        kept_copies = 1 if replayed and self._notice.audit_rate else copies
        kept = sum(count * self._kept(each) for each, count in self._seats)
        judged = sum(count * (self.handed_in(e) + e.state) for e, count in self._seats)
        latest = copies * (self.upload_bytes + judged) + model
        return math.ceil(rounds * (model + kept_copies * kept) + latest)

    def _trainer(self, number: int, stage: PlannedStage) -> Footprint:
        spec, place = self._spec, Seat("", 0, number)
        reads = bool(self._mode.placement.readable_shards(place, self._cuts, ()))
        frozen = bytes_of(spec, spec.held_parts(self._cuts, number), "frozen")
        return self._seat(self.stages[number], frozen + reads * self.rows_bytes, stage.memory_bytes)

    def _seat(self, seat: Volumes, constant_bytes: int, memory_bytes: int) -> Footprint:
        """While a round is judged, a seat may hold the next one's model and work too."""
        checkpoints = (self._spec.recipe.segments - 1) * self._scheme.checkpoints
        work = checkpoints * seat.checkpoint + seat.update + seat.state + seat.sent + seat.received
        states = _COPIES * min(self._scheme.kept_states + 1, self._spec.recipe.rounds) * seat.state
        return Footprint(
            first_bytes=constant_bytes + seat.model,
            up_bytes=math.ceil(self.handed_in(seat)) + seat.sent,
            down_bytes=seat.download + seat.received,
            disk_bytes=constant_bytes + 2 * (seat.model + work + _RECORD_BYTES) + states,
            memory_bytes=memory_bytes,
        )

    def _stored(self, shards: Iterable[Shard]) -> int:
        row_bytes = sum(column.spec.size_bytes for column in self._spec.program.columns)
        return row_bytes * sum(shard.rows for shard in shards)


def _even_plan(spec: JobSpec, stages: int) -> Plan:
    return plan_for(spec, stages, [Machine(UNLIMITED_BYTES, 1)] * stages)
