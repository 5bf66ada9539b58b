"""Keeping a validator on the list that panels are drawn from, or off it."""

from collections.abc import Callable
from functools import partial

from tdml.chain.connection import TransactionReceipt
from tdml.chain.contracts import Contracts
from tdml.chain.ledger import Ledger
from tdml.chain.v2.calls import Contracts as ContractsV2
from tdml.protocol.metadata import listing_of
from tdml.protocol.terms import Role
from tdml.scheduling.panels import pools_of
from tdml.wallet import Address
from tdml_node.settings import NodeSettings


def volunteering_call(
    settings: NodeSettings, contracts: Contracts, ledger: Ledger, address: Address
) -> Callable[[], TransactionReceipt] | None:
    """The call that would bring the list in line with the settings, if one is due.

    The contracts take a volunteer off the list when it misses a vote, and may burn its bond. So it
    stays off while it could be drawn for a job that it cannot read.
    """
    if (node := ledger.nodes.get(address)) is None or settings.role is not Role.VALIDATOR:
        return None
    if not isinstance(contracts, ContractsV2):
        return None
    able = settings.panels and node.admitted and not ledger.unread_under_way
    pools = pools_of(listing_of(node)) if able else ()
    if pools == node.pools:
        return None
    if not pools:
        return contracts.leave_panels
    can_bond = node.pools or node.free_stake >= contracts.panel_bond
    return partial(contracts.volunteer, pools) if can_bond else None
