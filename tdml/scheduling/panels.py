"""Which validators a job's panel can be drawn from."""

from collections import Counter
from collections.abc import Collection, Mapping

from tdml.core import Digest
from tdml.protocol.metadata import Listing, listing_of, pool_of
from tdml.protocol.state import NodeState
from tdml.protocol.terms import DRAWN_PANEL, MAX_POOLS, Role
from tdml.wallet import Address

Nodes = Mapping[Address, NodeState]


def pools_of(listing: Listing | None, execution_version: int | None = None) -> tuple[Digest, ...]:
    """Those that a node could be in, the newest version's first."""
    if listing is None:
        return ()
    versions = [v for v in listing.execution_versions if execution_version in (None, v)]
    pools = (pool_of(v, each) for v in sorted(versions, reverse=True) for each in listing.profiles)
    return tuple(dict.fromkeys(pools))[:MAX_POOLS]


def validators(nodes: Nodes) -> list[NodeState]:
    return [node for node in nodes.values() if node.role is Role.VALIDATOR and node.admitted]


def volunteers(nodes: Nodes, pool: Digest, but: Collection[Address | None] = ()) -> list[NodeState]:
    return [node for node in validators(nodes) if pool in node.pools and node.address not in but]


def pool_for(
    nodes: Nodes, validator: Address, execution_version: int, but: Collection[Address | None] = ()
) -> Digest | None:
    """The validator's own pool, if that has enough other volunteers for a panel."""
    for pool in pools_of(listing_of(nodes[validator]), execution_version):
        if len(volunteers(nodes, pool, (validator, *but))) >= DRAWN_PANEL:
            return pool
    return None


def can_draw(nodes: Nodes) -> bool:
    """Whether any job at all could have a drawn panel, so that no choice of a client's matters."""
    sizes = Counter(pool for node in validators(nodes) for pool in set(node.pools))
    return any(
        sizes[pool] - (pool in node.pools) >= DRAWN_PANEL
        for node in validators(nodes)
        for pool in (*node.pools, *pools_of(listing_of(node)))
    )
