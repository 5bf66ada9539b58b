"""A pipeline on the chain is a server and the trainers that it hired.

Trainers are dealt to the servers in turn. Each runs the whole model, and talks to every server.
"""

from collections.abc import Mapping

from tdml.core import Digest
from tdml.graph.planning.plan import Machine
from tdml.modes.parameter_server.config import ParameterServerConfig
from tdml.modes.placement import Lineup, Pipelines, Placement
from tdml.proof.probe import Probe
from tdml.protocol.state import PipelineState, Seat
from tdml.protocol.terms import BPS, Role
from tdml.training.parts import Snapshot
from tdml.training.spec import Assignment, Cuts, JobSpec
from tdml.wallet import Address


class ParameterServerPlacement(Placement):
    servers_compute = True

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        self._config = spec.read_config(ParameterServerConfig)

    def rank(self, seat: Seat) -> int:
        if seat.role is Role.SERVER:
            return self._config.trainers + seat.pipeline
        return seat.pipeline + self._config.servers * seat.stage

    def group(self, pipeline: int) -> str:
        return "all"

    def replicas(self, pipelines: int) -> int:
        return self._config.trainers

    def shard_count(self, pipelines: int) -> int:
        return self._config.shard_count

    def shards(self, seat: Seat, present: Pipelines) -> tuple[int, ...]:
        return self._config.shards_of(self.rank(seat)) if seat.role is Role.TRAINER else ()

    def readable_shards(self, seat: Seat, cuts: Cuts, present: Pipelines) -> tuple[int, ...]:
        return self.shards(seat, present)

    def disputed_shards(self, seat: Seat, present: Pipelines) -> tuple[int, ...]:
        """Rebuilding any seat's inputs takes every shard."""
        return tuple(range(len(self.spec.shards)))

    def readable_model(self, seat: Seat, cuts: Cuts, snapshot: Snapshot) -> list[Digest]:
        return snapshot.digests

    def assignment(
        self, seat: Seat, cuts: Cuts, present: Pipelines, round: int, model: Digest
    ) -> Assignment:
        peers = tuple(sorted(self.rank(each) for pipeline in present for each in pipeline.seats))
        shards = self.shards(seat, present)
        return Assignment(round, seat.pipeline, self.rank(seat), cuts[:1], model, shards, peers)

    def probe(self, seat: Seat, cuts: Cuts) -> Probe:
        return self._probe(cuts[:1], 0, range(len(self.spec.shards)))

    def trainers_due(self, stages: int | None, pipeline: int) -> int:
        return len(range(pipeline, self._config.trainers, self._config.servers))

    def line_up(
        self, pipeline: PipelineState, stages: int | None, offered: Mapping[Address, Machine]
    ) -> Lineup | str:
        """A trainer keeps its rank, and so its rows. The rest go on without one that is lost."""
        due = self.trainers_due(stages, pipeline.index)
        if pipeline.trainers and offered:
            due = min(due, len(offered))
        if len(offered) < due:
            return f"it has {len(offered)} of the {due} trainers that it needs."
        newcomers = iter(list(offered)[sum(map(bool, pipeline.trainers)) : due])
        seats = [*pipeline.trainers, *[None] * due]
        trainers = tuple(filter(None, (each or next(newcomers, None) for each in seats)))
        cuts = (self.spec.blocks[-1].stop,) * due
        return Lineup(trainers, (self.least_share_bps(cuts, 0),) * due, cuts)

    def check_cuts(self, cuts: Cuts) -> None:
        super().check_cuts(tuple(set(cuts)))

    def accepts_count(self, trainers: int, stages: int | None, pipeline: int) -> bool:
        return trainers <= self.trainers_due(stages, pipeline)

    def least_share_bps(self, cuts: Cuts, stage: int) -> int:
        """All trainers earn alike, so a server with fewer leaves shares unspent."""
        return BPS // self.trainers_due(1, 0)
