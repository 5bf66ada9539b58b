"""Who may sit where. Servers staff by these rules, and the validator holds them to it."""

from collections.abc import Mapping

from tdml.core import FormatError
from tdml.core.units import format_bytes
from tdml.graph.planning.plan import Machine
from tdml.modes import mode_of
from tdml.modes.placement import Lineup
from tdml.protocol.metadata import Notice, cuts_of, listing_of, notice_of
from tdml.protocol.state import JobState, NodeState, PipelineState
from tdml.protocol.terms import Role
from tdml.training.spec import JobSpec
from tdml.wallet import Address

Nodes = Mapping[Address, NodeState]


def why_ineligible(job: JobState, node: NodeState) -> str | None:
    """Why a node could not take a seat in a job, if it could not."""
    listing, notice = listing_of(node), notice_of(job)
    if listing is None or notice is None:
        return "its listing or the job's notice cannot be read"
    if notice.execution_version not in listing.execution_versions:
        return f"it does not run execution version {notice.execution_version}, and needs an upgrade"
    if node.address in job.barred or node.address == job.client:
        return "it is barred from the job"
    if not job.terms.allows(node.address):
        return "it is not on the job's allow list"
    if node.free_stake < job.seat_stake:
        free, bond = map(job.currency.format, (node.free_stake, job.seat_stake))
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
    if listing := listing_of(node):
        return Machine(listing.hardware.memory_bytes, listing.hardware.gflops)
    return Machine(0, 1)


def match(job: JobState, nodes: Nodes, spec: JobSpec, notice: Notice) -> dict[int, Lineup | str]:
    """A line-up for each pipeline that has a server and lacks trainers, or the reason for none.

    Pipelines choose in order, so servers that see the same chain never want the same trainer.
    """
    pool = applicants(job, nodes, Role.TRAINER)
    placement, matches = mode_of(spec).placement, dict[int, Lineup | str]()
    for pipeline in job.pipelines:
        if pipeline.server and not pipeline.staffed:
            offered = {a: machine_of(nodes[a]) for a in (*pipeline.trainers, *pool) if a}
            matches[pipeline.index] = lineup = placement.line_up(pipeline, notice.stages, offered)
            if isinstance(lineup, Lineup):
                pool = [address for address in pool if address not in lineup.trainers]
    return matches


def lineup_flaw(pipeline: PipelineState, spec: JobSpec, notice: Notice) -> str | None:
    """What is wrong with the plan or the wages that a server posted, if anything is."""
    placement = mode_of(spec).placement
    try:
        placement.check_cuts(cuts := cuts_of(pipeline))
    except FormatError as error:
        return str(error)
    if not placement.accepts_count(len(cuts), notice.stages, pipeline.index):
        return "The stage plan has another number of stages than the job."
    for stage, share in enumerate(pipeline.shares_bps):
        if share < (due := placement.least_share_bps(cuts, stage)):
            return f"Stage {stage} is paid {share} basis points for {due} of the work."
    return None
