"""Who may sit where. Servers staff by these rules, and the validator holds them to it."""

from collections.abc import Mapping, Sequence

from tdml.errors import FormatError, JobError
from tdml.graph.planning.plan import Machine, Plan, plan_stages
from tdml.modes.placement import trainers_due
from tdml.protocol.metadata import Notice, cuts_of, listing_of, notice_of
from tdml.protocol.state import JobState, NodeState, PipelineState
from tdml.protocol.terms import BPS, MAX_TRAINERS, Role
from tdml.records import Record
from tdml.training.optimizers import STATE_SLOTS
from tdml.training.spec import Cuts, JobSpec, span_of
from tdml.units import format_bytes, format_wei
from tdml.wallet import Address

Nodes = Mapping[Address, NodeState]


class Lineup(Record, frozen=True):
    trainers: tuple[Address, ...]
    shares_bps: tuple[int, ...]
    cuts: Cuts


def why_ineligible(job: JobState, node: NodeState) -> str | None:
    """Why a node could not take a seat in a job, if it could not."""
    listing, notice = listing_of(node), notice_of(job)
    if listing is None or notice is None:
        return "its listing or the job's notice cannot be read"
    if node.address in job.barred or node.address == job.client:
        return "it is barred from the job"
    if not job.terms.allows(node.address):
        return "it is not on the job's allow list"
    if node.free_stake < job.terms.bond:
        free, bond = format_wei(node.free_stake), format_wei(job.terms.bond)
        return f"it has {free} of free stake, and the bond is {bond}"
    if node.role is Role.TRAINER and notice.dataset not in (None, *listing.datasets):
        return f"it offers no dataset called {notice.dataset!r}"
    computes = node.role is Role.TRAINER or job.terms.servers_commit
    if computes and listing.hardware.memory_bytes < notice.memory_bytes:
        offered, needed = map(format_bytes, (listing.hardware.memory_bytes, notice.memory_bytes))
        return f"it offers {offered} of memory, and a stage needs at least {needed}"
    return None


def candidates(job: JobState, nodes: Nodes, role: Role) -> list[Address]:
    """The nodes that could fill a vacancy, applied or not, the longest registered first."""
    seated = {seat.address for seat in job.seats}
    return [
        address
        for address, node in nodes.items()
        if node.role is role and address not in seated and why_ineligible(job, node) is None
    ]


def applicants(job: JobState, nodes: Nodes, role: Role) -> list[Address]:
    return [address for address in candidates(job, nodes, role) if address in job.applicants]


def machine_of(node: NodeState) -> Machine:
    listing = listing_of(node)
    return (
        Machine(listing.hardware.memory_bytes, listing.hardware.gflops)
        if listing
        else Machine(0, 1)
    )


def plan_for(
    spec: JobSpec, stages: int | None, machines: Sequence[Machine], required: Sequence[int] = ()
) -> Plan:
    return plan_stages(
        spec.blocks,
        spec.program.tensors,
        machines,
        stages=stages,
        micro_batches=spec.recipe.micro_batches,
        optimizer_slots=0 if spec.maps else STATE_SLOTS[spec.recipe.optimizer],
        required=required,
    )


def match(job: JobState, nodes: Nodes, spec: JobSpec, notice: Notice) -> dict[int, Lineup | str]:
    """A line-up for each pipeline that has a server and lacks trainers, or the reason for none.

    Pipelines choose in order, so servers that see the same chain never want the same trainer.
    """
    pool = applicants(job, nodes, Role.TRAINER)
    matches: dict[int, Lineup | str] = {}
    for pipeline in job.pipelines:
        if pipeline.server and not pipeline.staffed:
            matches[pipeline.index] = lineup = _line_up(pipeline, pool, nodes, spec, notice)
            if isinstance(lineup, Lineup):
                pool = [address for address in pool if address not in lineup.trainers]
    return matches


def lineup_flaw(pipeline: PipelineState, spec: JobSpec, notice: Notice) -> str | None:
    """What is wrong with the plan or the wages that a server posted, if anything is."""
    try:
        spec.check_cuts(cuts := cuts_of(pipeline))
    except FormatError as error:
        return str(error)
    wanted = trainers_due(spec, notice.stages, pipeline.index) or len(cuts)
    if len(cuts) > wanted or (len(cuts) < wanted and not spec.sharing):
        return "The stage plan has another number of stages than the job."
    total = sum(max(block.flops, 1) for block in spec.blocks)
    for stage, share in enumerate(pipeline.shares_bps):
        start, stop = span_of(cuts, stage)
        flops = sum(max(block.flops, 1) for block in spec.blocks if start < block.stop <= stop)
        due = trainer_share_bps(spec) if spec.sharing else (BPS - len(cuts)) * flops // total
        if share < due:
            return f"Stage {stage} is paid {share} basis points for {due} of the work."
    return None


def trainer_share_bps(spec: JobSpec) -> int:
    """In gradient mode all trainers earn alike, so a server with fewer leaves shares unspent."""
    return BPS // (trainers_due(spec, 1, 0) or 1)


def _line_up(
    pipeline: PipelineState, pool: list[Address], nodes: Nodes, spec: JobSpec, notice: Notice
) -> Lineup | str:
    sitting = [address for address in pipeline.trainers if address]
    offered = sitting + pool
    due = trainers_due(spec, notice.stages, pipeline.index) or 1
    if spec.sharing and pipeline.trainers and offered:  # the rest go on without one that is lost
        due = min(due, len(offered))
    if len(offered) < due:
        return f"it has {len(offered)} of the {due} trainers that it needs."
    if spec.sharing:  # each runs the whole model, and keeps its place and so its rows
        newcomers = iter(pool[: due - len(sitting)])
        places = [*pipeline.trainers, *[None] * due]
        trainers = tuple(filter(None, (each or next(newcomers, None) for each in places)))
        return Lineup(trainers, (trainer_share_bps(spec),) * due, (spec.blocks[-1].stop,) * due)
    try:
        machines = [machine_of(nodes[address]) for address in offered]
        stages = plan_for(spec, notice.stages, machines, range(len(sitting))).stages
    except JobError as error:
        return str(error)
    if len(stages) > MAX_TRAINERS:
        return f"it needs {len(stages)} stages, and a pipeline can have {MAX_TRAINERS}."
    return Lineup(
        tuple(offered[stage.machine] for stage in stages),
        tuple(stage.share_bps for stage in stages),
        tuple(stage.stop for stage in stages),
    )
