"""A node's own check of a job's terms: what the chain shows, and then what only it can know."""

from msgspec.structs import replace

from tdml.protocol.metadata import Notice, listing_of, notice_of
from tdml.protocol.state import JobState
from tdml.scheduling.admission import Admission
from tdml.scheduling.asks import Position
from tdml.scheduling.floors import Floors
from tdml.scheduling.privacy import why_privacy_refused
from tdml.scheduling.workload import workloads_of
from tdml.training.spec import JobSpec
from tdml_node.runtime.disk import why_no_room
from tdml_node.runtime.node import Node

_GAS_TOLERANCE = 1.5
"""Gas may have risen so much since the job was posted."""
_GAS_FALL = 4
"""The client writes the notice's gas price. Beyond so many times today's, it justifies no wage."""
UNREADABLE = "it cannot read the job's notice, and may need an upgrade"


def why_refuse(node: Node, job: JobState) -> str | None:
    """Before it puts up a bond. This asks the chain for the price of gas."""
    if (notice := notice_of(job)) is None:
        return UNREADABLE
    listed = _admission(node, job, notice).why_not(node.watch.ledger.nodes[node.address])
    listed = listed or _why_privacy_spent(node, notice)
    return listed or _why_not_now(node, job, _at_present_gas(node, notice))


def why_work_differs(node: Node, job: JobState, spec: JobSpec) -> str | None:
    """Once it has the spec, and before it works. A notice without work is priced only now."""
    if (notice := notice_of(job)) is None:
        return UNREADABLE
    work = workloads_of(spec, notice, job.terms.pipelines)
    if notice.work is None:
        return _why_not_now(node, job, replace(_at_present_gas(node, notice), work=work))
    if notice.work == work:
        return None
    stated, found = notice.work.trainers, work.trainers
    return (
        f"the job's work is not as its notice states. For a pipeline's round that is "
        f"{stated.flops:,} FLOPs and {stated.bytes:,} bytes, and the spec has {found.flops:,} "
        f"and {found.bytes:,}"
    )


def why_panel_unpaid(node: Node, job: JobState) -> str | None:
    """For a member that was named, and so never agreed to sit."""
    if (notice := notice_of(job)) is None:
        return UNREADABLE
    notice, nodes = _at_present_gas(node, notice), node.watch.ledger.nodes
    admission = _admission(node, job, notice)
    least = admission.asks.least(admission.price(nodes[node.address]), Position.HEARING)
    if job.terms.panel_fee >= least:
        return None
    fee, due = map(job.currency.format, (job.terms.panel_fee, least))
    return f"the panel's fee is {fee}, and it asks {due} for a replay (--price and gas)"


def _at_present_gas(node: Node, notice: Notice) -> Notice:
    present = node.contracts.connection.gas_price()
    near = present <= _GAS_TOLERANCE * (notice.gas_price or 0)
    return notice if near else replace(notice, gas_price=present)


def _why_privacy_spent(node: Node, notice: Notice) -> str | None:
    """By its accounts, which its listing may lag behind."""
    listing = listing_of(node.watch.ledger.nodes[node.address])
    if not (listing and notice.dataset and node.settings.datasets):
        return None
    return why_privacy_refused(replace(listing, privacy=node.host.privacy.offer()), notice)


def _why_not_now(node: Node, job: JobState, notice: Notice) -> str | None:
    return _why_not_worth_it(node, job, notice) or why_no_room(node, job, notice)


def _why_not_worth_it(node: Node, job: JobState, notice: Notice) -> str | None:
    nodes, settings = node.watch.ledger.nodes, node.settings
    admission, own = _admission(node, job, notice), nodes[node.address]
    risk = admission.why_too_risky(own, settings.trusted_panel, settings.any_panel)
    if reason := risk or admission.why_underpaid(own):
        return reason
    credible = min(notice.gas_price or 0, _GAS_FALL * node.contracts.connection.gas_price())
    return _admission(node, job, replace(notice, gas_price=credible)).why_overexposed(own)


def _admission(node: Node, job: JobState, notice: Notice) -> Admission:
    return Admission(job, notice, node.watch.ledger.nodes, Floors.of(node.contracts))
