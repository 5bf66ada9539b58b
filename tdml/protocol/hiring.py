"""Who may sit where. Servers staff by these rules, and the validator holds them to it."""

from collections.abc import Mapping, Sequence

from tdml.errors import JobError
from tdml.model.plan import Machine, Plan, plan_stages
from tdml.protocol.notices import Notice, listing_of, notice_of
from tdml.protocol.state import JobState, NodeState, PipelineState
from tdml.protocol.terms import MAX_TRAINERS, Role
from tdml.records import Record
from tdml.training.optimizers import STATE_SLOTS
from tdml.training.spec import Cuts, JobSpec
from tdml.units import format_bytes, format_wei
from tdml.wallet import Address

Nodes = Mapping[Address, NodeState]


class Lineup(Record, frozen=True):
    trainers: tuple[Address, ...]
    shares_bps: tuple[int, ...]
    cuts: Cuts


def obstacle(job: JobState, node: NodeState) -> str | None:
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
    if node.role is Role.TRAINER and listing.hardware.memory_bytes < notice.memory_bytes:
        offered, needed = map(format_bytes, (listing.hardware.memory_bytes, notice.memory_bytes))
        return f"it offers {offered} of memory, and a stage needs at least {needed}"
    return None


def candidates(job: JobState, nodes: Nodes, role: Role) -> list[Address]:
    """The nodes that could fill a vacancy, applied or not, the longest registered first."""
    seated = {seat.address for seat in job.seats}
    return [
        address
        for address, node in nodes.items()
        if node.role is role and address not in seated and obstacle(job, node) is None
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
        optimizer_slots=STATE_SLOTS[spec.recipe.optimizer],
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


def _line_up(
    pipeline: PipelineState, pool: list[Address], nodes: Nodes, spec: JobSpec, notice: Notice
) -> Lineup | str:
    sitting = [address for address in pipeline.trainers if address]
    offered = sitting + pool
    if len(offered) < (notice.stages or 1):
        return f"it has {len(offered)} of the {notice.stages or 1} trainers that it needs."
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
