"""The versions of the contracts that this release knows, and deploying the newest."""

import math
import statistics
from itertools import pairwise

from tdml.chain import v1, v2
from tdml.chain.connection import Connection, Log
from tdml.chain.creation import create
from tdml.chain.deployment import DEPLOYMENTS as DEPLOYMENTS
from tdml.chain.deployment import Event, Parameters
from tdml.chain.dev import has_play_money
from tdml.chain.errors import ChainError
from tdml.chain.sender import Sender
from tdml.chain.token import Token
from tdml.chain.v1.calls import Contracts as Contracts
from tdml.core.units import ETHER
from tdml.protocol.terms import MAX_TIMEOUT_SECONDS
from tdml.wallet import Address

DEPLOYMENTS.update({1: v1.DEPLOYMENT, 2: v2.DEPLOYMENT})

FLOOR_BLOCKS = 25
"""No deadline is shorter than this many blocks."""
_LEAST_FLOOR_SECONDS = 60
"""Where money is real. However fast the blocks, a node needs time to notice and to answer."""
_MEASURED_BLOCKS = 8


def deploy(
    sender: Sender,
    *,
    version: int | None = None,
    token: Address | None = None,
    previous: Address | None = None,
    min_timeout: int | None = None,
    panel_bond: int | None = None,
) -> Address:
    """Deploy the newest version, with the sender as owner. Returns the jobs contract's address.

    It pays in `token`, or else in ether, and continues the job numbers of `previous`. By default
    `min_timeout` follows from the block time, and `panel_bond` is a tenth of an ether or token.
    """
    chosen = choose_parameters(sender.connection, token, previous, min_timeout, panel_bond)
    return create(sender, DEPLOYMENTS[version or max(DEPLOYMENTS)], chosen)[0]


def choose_parameters(
    connection: Connection,
    token: Address | None,
    previous: Address | None,
    min_timeout: int | None,
    panel_bond: int | None,
) -> Parameters:
    decimals = (Token(connection, token).currency() if token else ETHER).decimals
    bond = 10**decimals // 10 if panel_bond is None else panel_bond
    floor = floor_seconds(connection) if min_timeout is None else min_timeout
    if not 1 <= floor <= MAX_TIMEOUT_SECONDS:
        raise ChainError(f"The floor of deadlines is {floor} s, and must be from 1 s to a year.")
    if not 0 <= bond < 2**96:
        raise ChainError(f"The panel bond is {bond}, and must be from 0 to 2**96 - 1.")
    return Parameters(token, 0, previous, floor, bond)


def floor_seconds(connection: Connection, block_seconds: float | None = None) -> int:
    """The shortest deadline that is safe on a chain. By default its block time is measured."""
    if block_seconds is None:
        block_seconds = 0 if connection.is_dev_chain else _block_seconds(connection)
    least = 1 if has_play_money(connection) else _LEAST_FLOOR_SECONDS
    return max(least, math.ceil(FLOOR_BLOCKS * block_seconds))


def _block_seconds(connection: Connection) -> float:
    """From the latest blocks. A chain of play money may mine on demand, and have lain idle.

    The block time that paces polling is capped, which would leave a slow chain's floor too short.
    """
    last = connection.head().number
    blocks = map(connection.block, range(max(1, last - _MEASURED_BLOCKS), last + 1))
    times = [block.timestamp for block in blocks if block]
    gaps = [later - earlier for earlier, later in pairwise(times)] or [0]
    return min(gaps) if has_play_money(connection) else statistics.median(gaps)


def decode_event(log: Log) -> Event | None:
    """By the oldest version that defines the event, or None if none does."""
    return next(filter(None, (each.decode_event(log) for each in DEPLOYMENTS.values())), None)
