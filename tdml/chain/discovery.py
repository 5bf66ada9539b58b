"""Finding the contracts on a chain of play money, so that nobody has to copy their address."""

from web3.utils import get_create_address

from tdml.chain.connection import ChainError, Connection, UnreachableError
from tdml.chain.contracts import DEPLOYMENTS, Contracts
from tdml.chain.dev import dev_wallet, has_play_money
from tdml.wallet import Address

_MAX_NONCES = 64


def find_dev_deployment(connection: Connection) -> Address | None:
    """The first jobs contract that the dev owner deployed. An interrupted try moves it along."""
    owner = dev_wallet(0).address
    sent = int(connection.request("eth_getTransactionCount", [owner, "latest"]), 16)
    earliest = min(len(each.deploy_order) for each in DEPLOYMENTS.values()) - 1
    for nonce in range(earliest, min(sent, _MAX_NONCES)):
        try:
            return Contracts(connection, get_create_address(owner, nonce)).address  # type: ignore[arg-type]
        except UnreachableError:
            raise
        except ChainError:
            continue
    return None


def default_contract(connection: Connection) -> Address:
    if not has_play_money(connection):
        raise ChainError(
            f"Give --contract, the address of the jobs contract on chain {connection.chain_id}, "
            "or `contract` in Python. Only a dev chain has a default."
        )
    if (found := find_dev_deployment(connection)) is None:
        raise ChainError(
            f"The dev chain at {connection.origin} has no contracts yet. "
            "Run `tdml-node deploy`, or give --contract."
        )
    return found
