"""Who sits where in a job, works on which rows, and may see which weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from tdml.core import Digest, JobError, Record
from tdml.graph.planning.plan import Machine, Plan, plan_stages
from tdml.graph.shapes import BatchShape
from tdml.privacy.costs import extra_slots
from tdml.proof.probe import Probe
from tdml.protocol.state import PipelineState, Seat
from tdml.protocol.terms import BPS, MAX_TRAINERS, Role
from tdml.training.batching import listed_shapes, micro_shapes
from tdml.training.optimizers import state_slots
from tdml.training.partition import Partition
from tdml.training.parts import Snapshot
from tdml.training.spec import Assignment, Cuts, JobSpec, span_of
from tdml.wallet import Address

Pipelines = Sequence[PipelineState]
"""Those that take part in a round."""


class Lineup(Record, frozen=True):
    trainers: tuple[Address, ...]
    shares_bps: tuple[int, ...]
    cuts: Cuts


class Placement:
    """Pipelines of stages, each on a shard of its own. A mode overrides what differs."""

    servers_compute: ClassVar[bool] = False

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec

    def rank(self, seat: Seat) -> int:
        """The number by which a seat's peers know it."""
        return seat.stage

    def group(self, pipeline: int) -> str:
        """Pipelines that give one name here exchange messages."""
        return str(pipeline)

    def replicas(self, pipelines: int) -> int:
        """How many copies of the model compute, with so many pipelines on the chain."""
        return pipelines

    def shard_count(self, pipelines: int) -> int:
        return pipelines

    def shards(self, seat: Seat, present: Pipelines) -> tuple[int, ...]:
        """Those that a seat works on."""
        return (seat.pipeline,) if seat.role is Role.TRAINER else ()

    def readable_shards(self, seat: Seat, cuts: Cuts, present: Pipelines) -> tuple[int, ...]:
        """A middle stage sees no rows."""
        return () if 0 < seat.stage < len(cuts) - 1 else self.shards(seat, present)

    def disputed_shards(self, seat: Seat, present: Pipelines) -> tuple[int, ...]:
        """What a panel must see to replay a seat."""
        return self.shards(seat, present)

    def readable_model(self, seat: Seat, cuts: Cuts, snapshot: Snapshot) -> list[Digest]:
        held = self.spec.held_parts(cuts, seat.stage)
        return snapshot.digests_of(held, snapshot.state_for(seat.pipeline))

    def assignment(
        self, seat: Seat, cuts: Cuts, present: Pipelines, round: int, model: Digest
    ) -> Assignment:
        return Assignment(round, seat.pipeline, seat.stage, cuts, model)

    def probe(self, seat: Seat, cuts: Cuts) -> Probe:
        return self._probe(cuts, seat.stage, [seat.pipeline])

    def trainers_due(self, stages: int | None, pipeline: int) -> int | None:
        """How many trainers a pipeline takes, or None for the fewest that fit."""
        return stages

    def line_up(
        self, pipeline: PipelineState, stages: int | None, offered: Mapping[Address, Machine]
    ) -> Lineup | str:
        """Or the reason for none. `offered` begins with the trainers that are seated already."""
        if len(offered) < (stages or 1):
            return f"it has {len(offered)} of the {stages or 1} trainers that it needs."
        addresses, seated = list(offered), range(sum(map(bool, pipeline.trainers)))
        try:
            planned = plan_for(self.spec, stages, list(offered.values()), seated).stages
        except JobError as error:
            return str(error)
        if len(planned) > MAX_TRAINERS:
            return f"it needs {len(planned)} stages, and a pipeline can have {MAX_TRAINERS}."
        return Lineup(
            tuple(addresses[stage.machine] for stage in planned),
            tuple(stage.share_bps for stage in planned),
            tuple(stage.stop for stage in planned),
        )

    def check_cuts(self, cuts: Cuts) -> None:
        self.spec.check_cuts(cuts)

    def accepts_count(self, trainers: int, stages: int | None, pipeline: int) -> bool:
        return stages in (None, trainers)

    def least_share_bps(self, cuts: Cuts, stage: int) -> int:
        """A trainer's part of the work, less what rounding can take from it."""
        flops = {block.stop: max(block.flops, 1) for block in self.spec.blocks}
        start, stop = span_of(cuts, stage)
        own = sum(count for end, count in flops.items() if start < end <= stop)
        return (BPS - len(cuts)) * own // sum(flops.values())

    def _probe(self, cuts: Cuts, stage: int, numbers: Iterable[int]) -> Probe:
        """It covers every shape of micro-batch that those shards give."""
        steps, shapes = set(), set[BatchShape]()
        for shard in (self.spec.shards[number] for number in numbers):
            if shard.batches:
                shapes |= listed_shapes(self.spec.recipe, shard.batches) or {
                    shard.batches.shapes[0]
                }
            else:
                steps |= {(rows, shard.lengths) for rows in self._epoch(shard.rows).sizes}
        taken = [tuple(micro_shapes(self.spec.recipe, *step)) for step in sorted(steps)]
        return Probe(cuts, stage, tuple(taken or [(min(shapes),)]), tuple(sorted(shapes)))

    def _epoch(self, rows: int) -> Partition:
        return self.spec.recipe.epoch(rows)


def plan_for(
    spec: JobSpec, stages: int | None, machines: Sequence[Machine], required: Sequence[int] = ()
) -> Plan:
    return plan_stages(
        spec.blocks,
        spec.program.tensors,
        machines,
        stages=stages,
        micro_batches=spec.recipe.micro_batches,
        optimizer_slots=state_slots(spec.recipe) + extra_slots(spec) if spec.program.train else 0,
        required=required,
    )
