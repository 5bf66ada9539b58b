"""How much work a job is, and whose. It follows from the spec, so every node can check it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tdml.core.units import UNLIMITED_BYTES
from tdml.graph.planning.plan import Machine
from tdml.modes import mode_of
from tdml.modes.placement import plan_for
from tdml.protocol.metadata import Notice, Workload, Workloads
from tdml.protocol.state import Seat
from tdml.training.batching import shapes_in
from tdml.training.data import Shard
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
    trains = spec.program.train is not None
    weights = [each for part in spec.parts if part.mutable and trains for each in part.tensors]
    trained_bytes = sum(each.spec.size_bytes for each in weights)
    # A pipeline's trainers share one copy of the model or, where servers compute, have one each.
    copies = math.ceil(placement.replicas(pipelines) / pipelines)
    shards = len(placement.shards(Seat("", 0, 0), ())) or 1

    passes = _Sum(sum(b.flops for b in spec.blocks), 0, len(spec.graph.nodes) * (1 + 2 * trains))
    update = _Sum(_UPDATE_FLOPS_PER_BYTE * trained_bytes, 0, _CALLS_PER_WEIGHT * len(weights))
    passes, update = (each.computed_in(recipe.arithmetic) for each in (passes, update))
    step = passes * recipe.micro_batches * shards + update + _Sum(calls=_STEP_CALLS)
    checkpoint_bytes = _STATE_COPIES * trained_bytes
    traced = _Sum(_HASH_FLOPS_PER_BYTE * checkpoint_bytes * recipe.segments)
    computed = (step * steps + traced) * copies

    drawn = math.ceil(notice.audit_rate * recipe.segments)
    results_bytes = 0 if trains else spec.blocks[-1].working_bytes * steps
    handed_bytes = 2 * trained_bytes + results_bytes + drawn * checkpoint_bytes
    handed = _Sum(bytes=handed_bytes) * copies
    if placement.servers_compute:
        relayed = _Sum(bytes=2 * trained_bytes * steps * copies)
        served = update * steps * copies + traced
    else:
        cuts = sorted(block.crossing_bytes for block in spec.blocks[:-1])
        crossing_bytes = sum(cuts[: (notice.stages or 1) - 1])
        relayed = _Sum(bytes=2 * (1 + trains) * crossing_bytes * recipe.micro_batches * steps)
        served = _Sum()

    probe = step * max(1, spec.probe_rounds * steps)
    largest = max((_stored_bytes(spec, [shard]) for shard in spec.shards), default=0)
    setup = (probe + _Sum(bytes=largest * shards + spec.state_bytes)) * copies
    upload = _Sum(bytes=_stored_bytes(spec, (*spec.shards, *spec.folds)) + spec.state_bytes)
    audits = (computed + served) * (drawn / recipe.segments)
    judged = _scoring(spec, pipelines) + (update + handed) * pipelines
    once = (upload + setup * pipelines) * (1 / recipe.rounds)
    mirrored = handed * pipelines + upload * (1 / recipe.rounds)

    replayed = pipelines if placement.servers_compute else 1
    rounds = min(recipe.rounds, _REBUILT_ROUNDS + (recipe.state_interval or 0))
    whole = plan_for(spec, 1, [Machine(UNLIMITED_BYTES, 1)]).stages[0]
    return Workloads(
        setup=setup.stated(),
        trainers=(computed + handed + relayed).stated(),
        server=(served + relayed).stated(),
        validator=(audits * pipelines + judged + once).stated(),
        standby=mirrored.stated(),
        hearing=((setup + (computed + served + handed) * rounds) * replayed + judged).stated(),
        whole_memory_bytes=whole.memory_bytes,
    )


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


def _stored_bytes(spec: JobSpec, shards: Iterable[Shard]) -> int:
    row_bytes = sum(column.spec.size_bytes for column in spec.program.columns)
    return row_bytes * sum(shard.rows for shard in shards)
