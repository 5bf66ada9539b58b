"""Finding out before payment whether members' privacy limits let a federated job run."""

from collections.abc import Collection, Iterable

from tdml.core import JobError, warn
from tdml.protocol.metadata import Notice, listing_of
from tdml.protocol.state import NodeState
from tdml.protocol.terms import Role
from tdml.scheduling.privacy import why_privacy_refused
from tdml.wallet import Address


def check_members(
    notice: Notice, pipelines: int, nodes: Iterable[NodeState], allow: Collection[Address]
) -> None:
    """Raise if their limits keep every member out, and warn if they leave pipelines empty."""
    reasons = {
        node.address: why_privacy_refused(listing, notice)
        for node in nodes
        if node.role is Role.TRAINER and node.stake and (not allow or node.address in allow)
        if (listing := listing_of(node)) and notice.dataset in listing.datasets
    }
    refusing = [address for address, reason in reasons.items() if reason]
    if not refusing or (willing := len(reasons) - len(refusing)) >= pipelines:
        return
    way_out = "Give the job an epsilon." if notice.epsilon is None else "Lower epsilon or delta."
    cause = f"As for {refusing[0]}, {reasons[refusing[0]]}. {way_out}"
    if not willing:
        raise JobError(f"No member would take the job. {cause} Nothing was paid.")
    warn(f"The job has {pipelines} pipelines, and {willing} member(s) would take it. {cause}")
