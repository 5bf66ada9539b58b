"""How much work a job is, and whose. It follows from the spec, so every node can check it."""

import math
from dataclasses import dataclass

from tdml.modes import mode_of
from tdml.privacy.costs import extra_row_work, noise_flops
from tdml.proof.schemes import scheme_named
from tdml.protocol.metadata import Disks, Notice, ServiceNotice, Workload, Workloads
from tdml.protocol.state import Seat
from tdml.scheduling.asks import REPAYING_WINDOWS
from tdml.scheduling.footprints import Footprint, Footprints
from tdml.serving.signature import Signature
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
_ONE_ROW_SLOWDOWN = 2
"""Kernels reach less of their speed on a batch of one."""
_REBUILT_ROUNDS = 2
"""A hearing replays so many rounds, beyond those that rebuild the carried state."""
_SIGNING_CALLS = 50
"""Checking and signing a batch takes as long as so many calls of an operator."""
_KEPT_SAMPLES = 64
_PEAK, _PEAK_BYTES_PER_SECOND, _LEAST_BATCH_SECONDS = 4, 500e6, 5e-4
"""A replica does no better than so many times its declared speed, this link, or this time."""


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
    if notice.service:
        return _service_workloads(spec, notice, notice.service, pipelines)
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
    passes = passes * recipe.micro_batches * shards
    step = (_private(spec, passes) if recipe.privacy else passes) + update + _Sum(calls=_STEP_CALLS)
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


def rows_per_second(spec: JobSpec, stages: int, gflops: float) -> float:
    """The most that a replica of such trainers might answer, in full batches."""
    batch, size_bytes = _batch(spec), max(_hops_bytes(spec, stages))
    computing = batch.flops / (_PEAK * gflops * 1e9 * stages)
    seconds = max(computing, size_bytes / _PEAK_BYTES_PER_SECOND, _LEAST_BATCH_SECONDS)
    return spec.recipe.batch_size / seconds


def _service_workloads(
    spec: JobSpec, notice: Notice, service: ServiceNotice, pipelines: int
) -> Workloads:
    """For a window in which every replica answers all the rows that it can be paid for."""
    recipe, sizes = spec.recipe, Footprints(spec, notice, pipelines)
    batches = math.ceil(service.rows_per_window / recipe.batch_size)
    hops = _hops_bytes(spec, len(sizes.stages))
    signing = _Sum(calls=_SIGNING_CALLS * len(sizes.stages))
    batch, relayed = _batch(spec), _Sum(bytes=2 * sum(hops))
    answered = batch + signing + _Sum(bytes=2 * sum(hops) - hops[0] - hops[-1])
    replayed = batch + signing + _Sum(bytes=hops[0])
    probe = (batch + _Sum(calls=batch.calls)) * ((recipe.batch_size + 1) / 2)
    setup = probe + _Sum(bytes=sum(each.first_bytes for each in sizes.trainers))
    once = (_Sum(bytes=sizes.upload_bytes) + setup * pipelines) * (
        1 / min(recipe.rounds, REPAYING_WINDOWS)
    )
    samples_bytes = _KEPT_SAMPLES * pipelines * hops[0]
    disks = (
        *(max(each.disk_bytes for each in sizes.trainers), 0, 0),
        *(sizes.validator().disk_bytes + samples_bytes, sizes.bucket_bytes + samples_bytes),
    )
    return Workloads(
        setup=setup.stated(),
        trainers=(answered * batches).stated(),
        server=((relayed + signing) * batches).stated(),
        validator=(replayed * (pipelines * (1 + notice.audit_rate * batches)) + once).stated(),
        standby=Workload(),
        hearing=(setup + replayed * 2).stated(),
        whole_memory_bytes=sizes.whole_memory_bytes,
        disks=Disks(*(min(n, _MOST) for n in disks)),
    )


def _batch(spec: JobSpec) -> _Sum:
    passes = _Sum(sum(block.flops for block in spec.blocks), 0, len(spec.graph.nodes))
    return passes.computed_in(spec.recipe.arithmetic)


def _hops_bytes(spec: JobSpec, stages: int) -> list[int]:
    """A full batch as it enters each stage, at the widest cut, and as it leaves the last."""
    signature, widest = Signature.of(spec), max(block.crossing_bytes for block in spec.blocks)
    first, last = signature.input_row_bytes, signature.output_row_bytes
    rows = signature.batch_rows
    return [rows * first, *[widest + rows * first] * (stages - 1), rows * last]


def _private(spec: JobSpec, passes: _Sum) -> _Sum:
    """A step of DP-SGD, priced row by row: only a member can tell whether it has a faster way."""
    recipe, (flops, calls) = spec.recipe, extra_row_work(spec)
    row = _Sum(flops, 0, calls + passes.calls / recipe.micro_batches)
    return _Sum(passes.flops * _ONE_ROW_SLOWDOWN + noise_flops(spec)) + row * recipe.batch_size


def _moved(node: Footprint) -> _Sum:
    return _Sum(bytes=node.up_bytes + node.down_bytes)


def _scoring(spec: JobSpec, pipelines: int) -> _Sum:
    """The starting model and each pipeline's on one fold, and then the aggregate."""
    if not spec.folds:
        return _Sum()
    rows = [fold.rows for fold in spec.folds]
    models = 2 * pipelines if spec.recipe.privacy else pipelines  # with a control for the noise
    scored = (models + 1) * max(rows) + (sum(rows) if spec.recipe.scores_all else max(rows))
    batch_rows = max(shape.rows for shape in shapes_in(spec.recipe, spec.folds))
    flops, calls = sum(block.flops for block in spec.eval_blocks), len(spec.program.eval.nodes)
    batch = _Sum(flops, 0, calls).computed_in(spec.recipe.arithmetic)
    return batch * math.ceil(scored / batch_rows)
