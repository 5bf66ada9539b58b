"""Finding blocks by what a contract recorded of them.

On Arbitrum a contract's `block.number` is that of the parent chain, and not what RPC nodes count.
"""

import contextlib
from bisect import bisect_left
from collections.abc import Callable

from tdml.chain.connection import BlockHeader, Connection, expecting_answers
from tdml.chain.errors import RpcRefusedError, UnreachableError
from tdml.wallet import Address


def first_block_where(holds: Callable[[int], bool], first: int, last: int) -> int:
    """It must hold of every block after that one too. `last + 1` if it holds of none."""
    return first + bisect_left(range(first, last + 1), True, key=holds)


def header_of(connection: Connection, number: int) -> BlockHeader:
    if (header := connection.block(number)) is None:
        raise UnreachableError(f"{connection.origin} lacks block {number} for now.")
    return header


def blocks_recorded(connection: Connection, number: int, timestamp: int, last: int) -> range:
    """Where a contract saw this number and time: that block, or else all of that second."""
    if number <= last and header_of(connection, number).timestamp == timestamp:
        return range(number, number + 1)
    first = first_block_where(lambda n: header_of(connection, n).timestamp >= timestamp, 0, last)
    end, step = first + 1, 4
    while end <= last and header_of(connection, end).timestamp == timestamp:
        end, step = min(end + step, last + 1), 2 * step
    return range(first, end)


@expecting_answers()
def creation_block(connection: Connection, address: Address, recorded: int) -> int:
    """No later than the block that created a contract, in which it saw the number `recorded`."""

    def parent_reached(number: int) -> bool:
        header = connection.request("eth_getBlockByNumber", [hex(number), False])
        return int(header.get("l1BlockNumber") or "0x0", 16) >= recorded

    def exists(number: int) -> bool:
        return number >= 0 and bool(connection.code(address, number))

    head = connection.request("eth_getBlockByNumber", ["latest", False])
    height = int(head["number"], 16)
    if int(head.get("l1BlockNumber") or "-0x1", 16) >= recorded:
        return first_block_where(parent_reached, 0, height)
    with contextlib.suppress(RpcRefusedError):  # Only an archive node has the old state.
        if recorded > height or not exists(recorded) or exists(recorded - 1):
            return min(first_block_where(exists, 0, height), height)
    return recorded if recorded <= height else 0
