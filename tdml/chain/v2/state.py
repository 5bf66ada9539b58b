"""The nodes and the list of jobs, from the contracts' state after one block. No log is read."""

from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Any

from tdml.chain.v2.baseline import RegistryState
from tdml.core import Digest
from tdml.protocol.state import NodeState, Stamp
from tdml.wallet import Address

if TYPE_CHECKING:
    from tdml.chain.contracts import Contracts

# So that a call stays far below the gas and the size that providers allow.
_MEMBERS_PER_CALL, _JOBS_PER_CALL = 128, 1024
_UNSETTLED, _SETTLED = 1, 2


def members(contracts: "Contracts", block: int) -> Iterator[dict[str, Any]]:
    for first in count(0, _MEMBERS_PER_CALL):
        yield from (page := contracts.read("members", first, _MEMBERS_PER_CALL, block=block))
        if len(page) < _MEMBERS_PER_CALL:
            return


def read_registry(contracts: "Contracts", block: int) -> RegistryState:
    """A node's `registered` names no transaction."""
    found, pools = list(members(contracts, block)), _pools(contracts, block)
    nodes = [
        NodeState(
            address=each["node"],
            listing=each["listing_code"][1:],
            registered=Stamp(each["entry"]["registered_block"], each["entry"]["registered_at"], ""),
            pools=pools.get(each["node"], ()),
            **{name: value for name, value in each["account"].items() if name != "registered"},
        )
        for each in found
        if each["account"]["registered"]
    ]
    return RegistryState(
        tuple(sorted(nodes, key=lambda node: (node.registered.timestamp, node.registered.block))),
        frozenset(each["node"] for each in found if each["account"]["admitted"]),
        frozenset(each["node"] for each in found if each["entry"]["revoked"]),
        contracts.read("burnt", block=block),
    )


def read_standings(contracts: "Contracts", block: int) -> dict[int, bool]:
    """Every job's number, in order, with whether it is settled."""
    last, found = contracts.read("jobCount", block=block), {}
    for first in range(1, last + 1, _JOBS_PER_CALL):
        ends = first, min(last, first + _JOBS_PER_CALL - 1)
        standings = contracts.read("standings", contracts.address, *ends, block=block)
        for number, standing in enumerate(standings, first):
            if standing in (_UNSETTLED, _SETTLED):
                found[number] = standing == _SETTLED
    return found


def _pools(contracts: "Contracts", block: int) -> dict[Address, tuple[Digest, ...]]:
    if not (listed := contracts.read("settings", block=block)["listed"]):
        return {}
    getter = contracts.deployment.artifacts.function("poolsOf")
    answers = contracts.read("multicall", [getter.encode([node]) for node in listed], block=block)
    return dict(zip(listed, map(getter.decode, answers), strict=True))
