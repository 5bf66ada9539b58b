"""How much work a job is, and whose. It follows from the spec, so every node can check it."""

import math
from dataclasses import dataclass

from tdml.modes import mode_of
from tdml.proof.schemes import scheme_named
from tdml.protocol.metadata import Disks, Notice, Workload, Workloads
from tdml.protocol.state import Seat
from tdml.scheduling.footprints import Footprint, Footprints
from tdml.training.batching import shapes_in
from tdml.training.spec import JobSpec

_MOST = 2**62
_STEP_CALLS, _CALLS_PER_WEIGHT = 30, 5
_STATE_COPIES = 3
"""A checkpoint has the weights and, at most, two tensors of optimizer state for each."""
# These two are bound by memory, and count as the arithmetic that would take as long.
_UPDATE_FLOPS_PER_BYTE, _HASH_FLOPS_PER_BYTE = 10, 50
_SLOWDOWNS = {None: (1, 1), "portable": (3, 8), "portable-fast": (2, 8)}
"""By arithmetic, how many native ones a FLOP and a call of an operator take as long as."""
_REBUILT_ROUNDS = 2
"""A hearing replays so many rounds, beyond those that rebuild the carried state."""


@dataclass(frozen=True)
class _Sum:
    flops: float = 0
    bytes: float = 0
    calls: float = 0

    def __add__(self, other: "_Sum") -> "_Sum":
        return _Sum(self.flops + other.flops, self.bytes + other.bytes, self.calls + other.calls)

    def __mul__(self, times: float) -> "_Sum":
        return _Sum(self.flops * times, self.bytes * times, self.calls * times)

    def computed_in(self, arithmetic: str | None) -> "_Sum":
        per_flop, per_call = _SLOWDOWNS[arithmetic]
        return _Sum(self.flops * per_flop, self.bytes, self.calls * per_call)

    def stated(self) -> Workload:
        return Workload(*(min(math.ceil(n), _MOST) for n in (self.flops, self.bytes, self.calls)))


def workloads_of(spec: JobSpec, notice: Notice, pipelines: int) -> Workloads:
    """Every round counts as the longest, and every micro-batch as the costliest."""
    recipe, placement, steps = spec.recipe, mode_of(spec).placement, spec.recipe.steps_per_round
    sizes, trains = Footprints(spec, notice, pipelines), spec.program.train is not None
    trainers, server, validator = sizes.trainers, sizes.server, sizes.validator()
    weights = [each for part in spec.parts if part.mutable and trains for each in part.tensors]
    trained_bytes = sum(each.spec.size_bytes for each in weights)
    # A pipeline's trainers share one copy of the model or, where servers compute, have one each.
    copies = math.ceil(placement.replicas(pipelines) / pipelines)
    shards = len(placement.shards(Seat("", 0, 0), ())) or 1

    passes = _Sum(sum(b.flops for b in spec.blocks), 0, len(spec.graph.nodes) * (1 + 2 * trains))
    update = _Sum(_UPDATE_FLOPS_PER_BYTE * trained_bytes, 0, _CALLS_PER_WEIGHT * len(weights))
    passes, update = (each.computed_in(recipe.arithmetic) for each in (passes, update))
    step = passes * recipe.micro_batches * shards + update + _Sum(calls=_STEP_CALLS)
    checkpoints = recipe.segments if scheme_named(recipe.audit).checkpoints else 1
    traced = _Sum(_HASH_FLOPS_PER_BYTE * _STATE_COPIES * trained_bytes * checkpoints)
    computed = (step * steps + traced) * copies
    served = update * steps * copies + traced if placement.servers_compute else _Sum()

    probe = step * max(1, spec.probe_rounds * steps)
    setup = (probe + _Sum(bytes=sum(each.first_bytes for each in trainers))) * copies
    upload = _Sum(bytes=validator.first_bytes)
    audits = (computed + served) * sizes.replayed_share
    judged = _scoring(spec, pipelines) + update * pipelines + _moved(validator)
    once = (upload + setup * pipelines) * (1 / recipe.rounds)
    moved = sum(map(_moved, trainers), _Sum()) * copies

    replayed = pipelines if placement.servers_compute else 1
    rounds = min(recipe.rounds, _REBUILT_ROUNDS + (recipe.state_interval or 0))
    past_round = (computed + served) * replayed + _moved(sizes.standby)
    seat_disks = max(each.disk_bytes for each in trainers), sizes.rows_bytes, server.disk_bytes
    disks = *seat_disks, validator.disk_bytes, sizes.bucket_bytes
    return Workloads(
        setup=setup.stated(),
        trainers=(computed + moved).stated(),
        server=(served + _moved(server)).stated(),
        validator=(audits * pipelines + judged + once).stated(),
        standby=(_moved(sizes.standby) + upload * (1 / recipe.rounds)).stated(),
        hearing=(setup * replayed + past_round * rounds + judged).stated(),
        whole_memory_bytes=sizes.whole_memory_bytes,
        disks=Disks(*(min(n, _MOST) for n in disks)),
    )


def _moved(node: Footprint) -> _Sum:
    return _Sum(bytes=node.up_bytes + node.down_bytes)


def _scoring(spec: JobSpec, pipelines: int) -> _Sum:
    """The starting model and each pipeline's on one fold, and then the aggregate."""
    if not spec.folds:
        return _Sum()
    rows = [fold.rows for fold in spec.folds]
    scored = (pipelines + 1) * max(rows) + (sum(rows) if spec.recipe.scores_all else max(rows))
    batch_rows = max(shape.rows for shape in shapes_in(spec.recipe, spec.folds))
    flops, calls = sum(block.flops for block in spec.eval_blocks), len(spec.program.eval.nodes)
    batch = _Sum(flops, 0, calls).computed_in(spec.recipe.arithmetic)
    return batch * math.ceil(scored / batch_rows)
