"""A node's own check of a job's terms: what the chain shows, and then what only it can know."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from msgspec.structs import replace

from tdml.chain.sending.fees import DEFAULT_MAX_FEE_WEI, ceiling_of
from tdml.core.units import format_wei
from tdml.protocol.metadata import Notice, PrivacyOffer, listing_of, notice_of
from tdml.protocol.state import JobState
from tdml.scheduling.admission import Admission
from tdml.scheduling.asks import Position
from tdml.scheduling.floors import Floors
from tdml.scheduling.panels import Nodes
from tdml.scheduling.privacy import why_privacy_refused
from tdml.scheduling.workload import workloads_of
from tdml.training.spec import JobSpec
from tdml.wallet import Address
from tdml_node.runtime.disk import why_no_room
from tdml_node.runtime.node import Node
from tdml_node.settings import NodeSettings

_GAS_TOLERANCE = 1.5
"""Gas may have risen so much since the job was posted."""
_GAS_FALL = 4
"""The client writes the notice's gas price. Beyond so many times today's, it justifies no wage."""
_GAS_HEADROOM = 2
"""Its ceiling on fees must leave gas room to rise so much, since a missed deadline costs a bond."""
UNREADABLE = "it cannot read the job's notice, and may need an upgrade"


def why_gas_too_dear(gas_price: int, max_fee_wei: int) -> str | None:
    if _GAS_HEADROOM * gas_price > max_fee_wei:
        return (
            f"gas costs over half of its --max-fee of {format_wei(max_fee_wei)}, so a rise "
            "could make it miss a deadline"
        )
    return None


@dataclass(frozen=True)
class NodeTerms:
    """It needs no daemon, so `tdml-node doctor` gives the reasons that the daemon has."""

    address: Address
    settings: NodeSettings
    nodes: Nodes
    floors: Floors
    gas_price: Callable[[], int]
    privacy_offer: Callable[[], PrivacyOffer | None]
    """By its accounts, which its listing may lag behind."""
    why_no_room: Callable[[JobState, Notice], str | None]
    max_fee_wei: int = DEFAULT_MAX_FEE_WEI

    @classmethod
    def of(cls, node: Node) -> "NodeTerms":
        return cls(
            node.address,
            node.settings,
            node.watch.ledger.nodes,
            Floors.of(node.contracts, node.settings.confirmations),
            cache(node.contracts.connection.gas_price),
            node.host.privacy.offer,
            partial(why_no_room, node),
            ceiling_of(node.contracts.connection),
        )

    def why_refuse(self, job: JobState) -> str | None:
        """Before it puts up a bond. This asks the chain for the price of gas."""
        if (notice := notice_of(job)) is None:
            return UNREADABLE
        listed = self._admission(job, notice).why_not(self.nodes[self.address])
        listed = listed or self._why_privacy_spent(notice)
        listed = listed or why_gas_too_dear(self.gas_price(), self.max_fee_wei)
        return listed or self._why_not_now(job, self._at_present_gas(notice))

    def why_work_differs(self, job: JobState, spec: JobSpec) -> str | None:
        """Once it has the spec, and before it works. A notice without work is priced only now."""
        if (notice := notice_of(job)) is None:
            return UNREADABLE
        work = workloads_of(spec, notice, job.terms.pipelines)
        if notice.work is None:
            return self._why_not_now(job, replace(self._at_present_gas(notice), work=work))
        if notice.work == work:
            return None
        stated, found = notice.work.trainers, work.trainers
        return (
            f"the job's work is not as its notice states. For a pipeline's round that is "
            f"{stated.flops:,} FLOPs and {stated.bytes:,} bytes, and the spec has {found.flops:,} "
            f"and {found.bytes:,}"
        )

    def why_panel_unpaid(self, job: JobState) -> str | None:
        """For a member that was named, and so never agreed to sit."""
        if (notice := notice_of(job)) is None:
            return UNREADABLE
        admission = self._admission(job, self._at_present_gas(notice))
        least = admission.asks.least(admission.price(self.nodes[self.address]), Position.HEARING)
        if job.terms.panel_fee >= least:
            return None
        fee, due = map(job.currency.format, (job.terms.panel_fee, least))
        return f"the panel's fee is {fee}, and it asks {due} for a replay (--price and gas)"

    def _at_present_gas(self, notice: Notice) -> Notice:
        present = self.gas_price()
        near = present <= _GAS_TOLERANCE * (notice.gas_price or 0)
        return notice if near else replace(notice, gas_price=present)

    def _why_privacy_spent(self, notice: Notice) -> str | None:
        listing = listing_of(self.nodes[self.address])
        if not (listing and notice.dataset and self.settings.datasets):
            return None
        return why_privacy_refused(replace(listing, privacy=self.privacy_offer()), notice)

    def _why_not_now(self, job: JobState, notice: Notice) -> str | None:
        return self._why_not_worth_it(job, notice) or self.why_no_room(job, notice)

    def _why_not_worth_it(self, job: JobState, notice: Notice) -> str | None:
        admission, own = self._admission(job, notice), self.nodes[self.address]
        risk = admission.why_too_risky(own, self.settings.trusted_panel, self.settings.any_panel)
        if reason := risk or admission.why_underpaid(own):
            return reason
        credible = min(notice.gas_price or 0, _GAS_FALL * self.gas_price())
        return self._admission(job, replace(notice, gas_price=credible)).why_overexposed(own)

    def _admission(self, job: JobState, notice: Notice) -> Admission:
        return Admission(job, notice, self.nodes, self.floors)
