"""Keeping the listing's account of what privacy is left in step with the budget."""

from msgspec.structs import replace

from tdml.core import encode
from tdml.protocol.metadata import listing_of
from tdml_node.runtime.node import Node

_LOOK_SECONDS = 15.0
"""Another daemon may spend from the same budget, and a reservation may run out."""


def keep_privacy_listed(node: Node) -> None:
    """It counts what jobs have reserved, so a job that runs to its end costs one transaction."""
    budget = node.host.privacy
    seen, offer = budget.changes, budget.offer()
    listing = listing_of(node.watch.ledger.nodes[node.address])
    if listing and listing.privacy != offer:
        role, listed = node.settings.role, encode(replace(listing, privacy=offer))
        node.send(node.contracts.register, role, listed, 0)
    node.watch.wait(lambda: budget.changes != seen, _LOOK_SECONDS)
