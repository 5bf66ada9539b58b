"""A job's split, size and cost, worked out locally by the rules that the network applies."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from functools import partial

from tdml.core.blobs import DiscardedBlobs
from tdml.core.units import UNLIMITED_BYTES, currency_named_in, format_bytes
from tdml.graph.planning.plan import Machine, Plan
from tdml.modes import mode_of
from tdml.modes.placement import plan_for
from tdml.protocol.terms import BPS, MAX_TRAINERS
from tdml.scheduling.asks import Position
from tdml.scheduling.footprints import Footprint, Footprints
from tdml_client.cli.screen import Screen, count, table
from tdml_client.cli.screen import money as rounded
from tdml_client.job import Job
from tdml_client.posting_records import Posting
from tdml_client.preparation import Prepared, Target, prepare
from tdml_client.terms import pipelines_for, usual_posting

_STAGE_FIELDS = ("first_layer", "last_layer", "memory_bytes", "flops", "share_bps")


@dataclass(frozen=True)
class Estimate:
    job: Job
    prepared: Prepared
    plan: Plan
    posting: Posting


def estimate(job: Job, memory_bytes: Sequence[int]) -> Estimate:
    """One size stands for every trainer; several are the trainers of one pipeline."""
    prepared = prepare(job, Target(pipelines_for(job)), lambda _: DiscardedBlobs())
    stages, sizes = prepared.notice.stages, list(memory_bytes) or [UNLIMITED_BYTES]
    if len(sizes) == 1:
        sizes *= stages or MAX_TRAINERS
    plan = plan_for(prepared.spec, stages, [Machine(size, 1) for size in sizes])
    return Estimate(job, prepared, plan, usual_posting(job, prepared))


def footprints_in(found: Estimate) -> dict[str, Footprint]:
    """By role, and for trainers by stage."""
    prepared, has_standby = found.prepared, bool(found.job.standby)
    sizes = Footprints(prepared.spec, prepared.notice, prepared.pipelines, found.plan)
    stages = sizes.trainers
    trainers = {f"trainer {n}" if len(stages) > 1 else "trainer": e for n, e in enumerate(stages)}
    roles = {"server": sizes.server, "validator": sizes.validator(has_standby=has_standby)}
    return trainers | roles | ({"standby": sizes.standby} if has_standby else {})


def show(screen: Screen, found: Estimate) -> None:
    spec, notice, terms = found.prepared.spec, found.prepared.notice, found.posting.terms
    pipelines = mode_of(spec).placement.replicas(terms.pipelines)
    recipe, budget = spec.recipe, found.posting.budget
    costs, money = (
        found.posting.costs,
        partial(rounded, currency=currency_named_in(found.job.budget)),
    )
    rows = sum(shard.rows for shard in spec.shards)
    each = costs[Position.TRAINERS] // (recipe.rounds * pipelines)
    wages = [each * stage.share_bps // BPS for stage in found.plan.stages]
    screen.say(
        (notice.name, "bold"),
        f"  {count(pipelines, 'pipeline')} of {count(len(wages), 'stage')}, "
        f"{count(recipe.rounds, 'round')} of {count(recipe.steps_per_round, 'step')}, "
        f"{count(rows, 'stored row')} in batches of {recipe.batch_size}"
        + (f", in {notice.arithmetic} arithmetic" if notice.portable else ""),
    )
    split = table(">stage", "layers", ">memory", ">work", ">wage a round")
    stages = []
    for number, (stage, wage) in enumerate(zip(found.plan.stages, wages, strict=True)):
        layers = " to ".join(dict.fromkeys(filter(None, [stage.first_layer, stage.last_layer])))
        memory, share = format_bytes(stage.memory_bytes), f"{stage.share_bps / BPS:.1%}"
        split.add_row(str(number), layers, memory, share, money(wage))
        stages.append({name: getattr(stage, name) for name in _STAGE_FIELDS} | {"wage": str(wage)})
    totals = {
        "trainers": recipe.rounds * pipelines * sum(wages),
        "servers": costs[Position.SERVER],
        "validator": costs[Position.VALIDATOR],
    }
    totals |= {"reserve": budget - sum(totals.values()), "budget": budget, "bond": terms.bond}
    remarks = {
        "trainers": "at the default price; `tdml quote` asks a network",
        "reserve": "for retries and dearer nodes; refunded if unused",
        "budget": "plus gas",
        "bond": "what each hired node stands to lose",
    }
    sums = table("cost", ">in all", "")
    for name, wei in totals.items():
        sums.add_row(name, money(wei), remarks.get(name, ""))
    footprints = footprints_in(found)
    sizes = table("each", ">down once", ">up a round", ">down a round", ">disk", ">memory")
    for role, footprint in footprints.items():
        sizes.add_row(role, *map(format_bytes, astuple(footprint)))
    bucket_bytes = found.posting.work.disks.bucket
    sizes.add_row("validator on S3", "", "", "", format_bytes(bucket_bytes), "")
    for block in (split, sizes, sums):
        screen.say()
        screen.show(block)
    screen.answer(
        {
            "name": notice.name,
            "arithmetic": found.job.arithmetic,
            "pipelines": pipelines,
            "rounds": recipe.rounds,
            "steps_per_round": recipe.steps_per_round,
            "rows": rows,
            "stages": stages,
            "sizes": {role: asdict(footprint) for role, footprint in footprints.items()},
            "bucket_bytes": bucket_bytes,
            "cost": {name: str(wei) for name, wei in totals.items()},
        }
    )
