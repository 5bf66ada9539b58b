"""A job in one process: the product's rounds, scoring and aggregation, with no network or audits.

Honest seats give these same models over a network, since a round is a pure function of the job.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from msgspec import structs
from torch import Tensor

from tdml.core import encode
from tdml.core.blobs import JoinedBlobs, MemoryBlobs
from tdml.graph.planning.plan import Machine
from tdml.judging.context import RoundContext, Stores
from tdml.judging.update_bound import UpdateBound
from tdml.modes.placement import plan_for
from tdml.proof.executor import InlineExecutor
from tdml.proof.pipeline import rerun_pipeline
from tdml.proof.profile import detect_profile
from tdml.proof.trace import Numerics
from tdml.protocol.commitment import Domain
from tdml.protocol.metadata import StagePlan
from tdml.protocol.state import AttemptState, PipelineState, Stamp
from tdml.services.job_vaults import FOLDS, MODELS, shard_name
from tdml.training.parts import Snapshot, read_parts
from tdml.training.sizes import update_bytes
from tdml_client import Job
from tdml_client.preparation import Target, prepare


@dataclass(frozen=True)
class Closed:
    state_dict: dict[str, Tensor]
    steps: int
    left_out: int
    """How many pipelines' updates are not in the model."""
    suspects: int
    """How many pipelines a validator would replay in full, for their statistics or their norm."""
    update_models: float
    """The size of one pipeline's update, over that of the trained weights."""


def simulate(job: Job, device: str = "cpu") -> Iterator[Closed]:
    """Each round as it closes."""
    vaults: dict[str, MemoryBlobs] = defaultdict(MemoryBlobs)
    prepared = prepare(job, Target(job.pipelines or 1), vaults.__getitem__)
    notice, model, models = prepared.notice, prepared.model_digest, vaults.pop(MODELS)
    # Segments change no bit, and their checkpoints would fill the memory.
    spec = structs.replace(prepared.spec, recipe=structs.replace(prepared.spec.recipe, segments=1))
    plan = plan_for(spec, notice.stages, [Machine(2**60, 1)] * (notice.stages or 1))
    cuts = tuple(stage.stop for stage in plan.stages)
    pipelines = tuple(
        PipelineState(
            number,
            trainers=tuple(f"{number}/{stage}" for stage in range(len(cuts))),
            plan=encode(StagePlan(cuts)),
        )
        for number in range(prepared.pipelines)
    )
    shards = {each.index: vaults[shard_name(each.index)] for each in pipelines}
    numerics = Numerics(detect_profile(device, torch.get_num_threads()), "")
    carried: dict[int, MemoryBlobs] = defaultdict(MemoryBlobs)
    hashes: dict[str, str] = {}
    median = None
    update_models = update_bytes(spec) / sum(part.size_bytes for part in spec.parts if part.mutable)
    for number in range(1, spec.recipe.rounds + 1):
        opened = Stamp(0, 0, "")
        attempt = AttemptState(
            number, 1, pipelines, model, "", 0, 0, opened, previous_updates=hashes
        )
        stores = Stores(models, MemoryBlobs(), shards, vaults[FOLDS])
        context = RoundContext(Domain(1, ""), 1, notice, spec, attempt, stores)
        combiner, deliveries = context.mode.combiner_type(context, InlineExecutor()), {}
        for index in shards:
            seats, scratch, ending = context.group(index), MemoryBlobs(), MemoryBlobs()
            states = JoinedBlobs(ending, carried[index])
            tasks = [replace(context.task(s), artifacts=scratch, carried=states) for s in seats]
            for seat, delivery in zip(seats, rerun_pipeline(tasks, numerics, device), strict=True):
                deliveries[seat.address] = delivery
                for digest in delivery.update.digests:
                    stores.artifacts.put(scratch.get(digest))
            carried[index] = ending
        inspections = {index: combiner.inspect(deliveries, index, number) for index in shards}
        found = combiner.assess(deliveries, inspections, combiner.score(model, [context.fold]))
        losses = {n: score.loss for n, score in found.scores.items() if score.loss is not None}
        suspects, bound = (
            {each.pipeline for each in found.suspicions},
            UpdateBound(combiner, median),
        )
        if norms := bound.apply(found.norms):
            suspects, median = suspects | set(norms.oversized), bound.median(norms, losses, {})
        following = MemoryBlobs()
        built = combiner.combine(deliveries, losses, following)
        snapshot = Snapshot.read(built.model, following)
        for digest in snapshot.parts:
            if digest not in following:  # a frozen part
                following.put(models.get(digest))
        model, models = built.model, following
        hashes = {address: delivery.gradient_hash for address, delivery in deliveries.items()}
        tensors = read_parts(spec.parts, snapshot, models)
        state_dict = {key: tensors[each.name] for each in spec.program.tensors for key in each.keys}
        steps, left_out = len(spec.recipe.steps_in(number)), len(shards) - len(built.pipelines)
        yield Closed(state_dict, steps, left_out, len(suspects), update_models)
