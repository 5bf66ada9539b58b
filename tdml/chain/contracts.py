"""The versions of the contracts that this release knows, and deploying the newest."""

import math

from tdml.chain import v1, v2
from tdml.chain.connection import Connection, Log
from tdml.chain.deployment import DEPLOYMENTS as DEPLOYMENTS
from tdml.chain.deployment import Event, Parameters
from tdml.chain.dev import has_play_money
from tdml.chain.errors import ChainError
from tdml.chain.sender import Sender
from tdml.chain.token import Token
from tdml.chain.v1.calls import Contracts as Contracts
from tdml.core.units import ETHER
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
    deployment, connection = DEPLOYMENTS[version or max(DEPLOYMENTS)], sender.connection
    decimals = (Token(connection, token).currency() if token else ETHER).decimals
    bond = 10**decimals // 10 if panel_bond is None else panel_bond
    deployed: dict[str, Address] = {}
    blocks: list[int] = []
    for name in deployment.deploy_order:
        code = deployment.artifacts.linked_bytecode(name, deployed)
        if deployment.constructor_arguments and blocks:
            floor = min_timeout or (_floor_seconds(connection) if name == "Jobs" else 0)
            chosen = Parameters(token, blocks[0], previous, floor, bond)
            code += deployment.constructor_arguments(name, deployed, chosen)
        receipt = sender.send(None, code)
        blocks.append(receipt.block)
        if receipt.contract_address is None:
            raise ChainError(f"Deploying {name} created no contract. The chain must run Cancun.")
        deployed[name] = receipt.contract_address
    return deployed["Jobs"]


def _floor_seconds(connection: Connection) -> int:
    """From the latest blocks, which a chain that mines on demand has just made."""
    if connection.is_dev_chain:
        return 1
    head = connection.head()
    start = connection.block(max(0, head.number - _MEASURED_BLOCKS)) or head
    block_seconds = (head.timestamp - start.timestamp) / max(1, head.number - start.number)
    least = 1 if has_play_money(connection) else _LEAST_FLOOR_SECONDS
    return max(least, math.ceil(FLOOR_BLOCKS * block_seconds))


def decode_event(log: Log) -> Event | None:
    """By the oldest version that defines the event, or None if none does."""
    return next(filter(None, (each.decode_event(log) for each in DEPLOYMENTS.values())), None)
