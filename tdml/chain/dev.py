"""Keys and play money for chains that hold nothing of value."""

import secrets
from functools import cache
from typing import TYPE_CHECKING

from eth_utils.crypto import keccak

from tdml.chain.errors import ChainError
from tdml.wallet import Address, Wallet

if TYPE_CHECKING:  # The dev chain reads these constants, and has no need of web3.
    from tdml.chain.connection import Connection

DEV_CHAIN_CLIENT = "tdml-devchain/1"
"""The dev chain's `web3_clientVersion`. Its number is the version of the `tdml_` methods."""
DEV_CHAIN_ID = 1337
ANVIL_CHAIN_ID = 31337
DEV_GAS_LIMIT = 30_000_000
DEV_GAS_PRICE_WEI = 10**9
DEV_WALLETS = 1024


def dev_wallet(index: int) -> Wallet:
    """A key that everyone knows. 0 owns the dev network, and 1 is its default client."""
    return Wallet(_dev_secret(index))


def has_play_money(connection: "Connection") -> bool:
    return connection.is_dev_chain or connection.chain_id == ANVIL_CHAIN_ID


def refuse_dev_key(wallet: Wallet, connection: "Connection") -> None:
    """Raise if a key that everyone knows is about to be used where money may be real."""
    if not has_play_money(connection) and wallet.secret in _dev_secrets():
        raise ChainError(
            f"{wallet.address} is a development account whose key is public, and chain "
            f"{connection.chain_id} is no development chain. Make a key with `tdml-node account`."
        )


def fund(connection: "Connection", address: Address, wei: int) -> None:
    """Add `wei` to an account, out of nothing. Only the dev chain and anvil can."""
    if connection.is_dev_chain:
        # The chain honours a ticket once, so a retry adds nothing.
        connection.request("tdml_fund", [address, hex(wei), "0x" + secrets.token_hex(32)])
    elif connection.chain_id == ANVIL_CHAIN_ID:
        connection.request("anvil_setBalance", [address, hex(connection.balance(address) + wei)])
    else:
        raise ChainError(
            f"Chain {connection.chain_id} has no play money. Send ether to {address} yourself."
        )


def _dev_secret(index: int) -> bytes:
    if not 0 <= index < DEV_WALLETS:
        raise ChainError(f"There is no dev wallet {index}: they run from 0 to {DEV_WALLETS - 1}.")
    return keccak(b"TDML dev wallet %d" % index)


@cache
def _dev_secrets() -> frozenset[bytes]:
    return frozenset(map(_dev_secret, range(DEV_WALLETS)))
