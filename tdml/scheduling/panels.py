"""Which validators a job's panel can be drawn from."""

from collections import Counter
from collections.abc import Collection, Mapping

from tdml.core import Digest
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.protocol.metadata import Listing, listing_of, pool_of, portable_pool
from tdml.protocol.state import NodeState
from tdml.protocol.terms import DRAWN_PANEL, MAX_POOLS, Role
from tdml.wallet import Address

Nodes = Mapping[Address, NodeState]


def pools_of(listing: Listing | None) -> tuple[Digest, ...]:
    """All that a node could be in, the newest version's first."""
    versions = sorted(listing.execution_versions, reverse=True) if listing else ()
    pools = (
        pool
        for version in versions
        for portable in (False, True)
        for pool in pools_for_jobs(listing, version, portable=portable)
    )
    return tuple(dict.fromkeys(pools))[:MAX_POOLS]


def pools_for_jobs(
    listing: Listing | None, execution_version: int, *, portable: bool
) -> tuple[Digest, ...]:
    """Those of a node's pools that can hear one kind of job."""
    if listing is None or execution_version not in listing.execution_versions:
        return ()
    if portable:
        return (portable_pool(execution_version),) * (listing.portable and execution_version > 1)
    return tuple(pool_of(execution_version, each) for each in listing.profiles[:MAX_POOLS])


def validators(nodes: Nodes) -> list[NodeState]:
    return [node for node in nodes.values() if node.role is Role.VALIDATOR and node.admitted]


def volunteers(nodes: Nodes, pool: Digest, but: Collection[Address | None] = ()) -> list[NodeState]:
    return [node for node in validators(nodes) if pool in node.pools and node.address not in but]


def drawable_pools(
    nodes: Nodes,
    validator: Address,
    execution_version: int,
    but: Collection[Address | None] = (),
    *,
    portable: bool = False,
) -> list[Digest]:
    """The validator's own pools that have enough other volunteers for a panel."""
    pools = pools_for_jobs(listing_of(nodes[validator]), execution_version, portable=portable)
    return [p for p in pools if len(volunteers(nodes, p, (validator, *but))) >= DRAWN_PANEL]


def can_draw(nodes: Nodes, *, portable: bool = False) -> bool:
    """Whether any job in that arithmetic could have a drawn panel, whatever its client chooses."""
    sizes = Counter(pool for node in validators(nodes) for pool in set(node.pools))
    for_portable = set(map(portable_pool, EXECUTION_VERSIONS))
    return any(
        sizes[pool] - (pool in node.pools) >= DRAWN_PANEL
        for node in validators(nodes)
        for pool in (*node.pools, *pools_of(listing_of(node)))
        if (pool in for_portable) == portable
    )
