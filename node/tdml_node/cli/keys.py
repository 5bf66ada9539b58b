"""Opening the key that a command acts with."""

from pathlib import Path
from typing import TYPE_CHECKING

from tdml.cli.passwords import ask_password, given_password
from tdml.core import TdmlError

if TYPE_CHECKING:
    from tdml.chain.connection import Connection
    from tdml.wallet import Wallet

PLAY_GAS_MONEY = 10**18


def owner_wallet(
    connection: "Connection", keystore: Path | None, password_file: Path | None
) -> "Wallet":
    from tdml.chain.dev import dev_wallet, has_play_money

    if keystore:
        return open_wallet(connection, keystore, password_file)
    if not has_play_money(connection):
        raise TdmlError(
            f"Chain {connection.chain_id} is no dev chain, so give the owner's --keystore. "
            "`tdml-node account new --keystore FILE` makes one."
        )
    owner = dev_wallet(0)
    fund_if_play(connection, owner.address, PLAY_GAS_MONEY)
    return owner


def open_wallet(connection: "Connection", keystore: Path, password_file: Path | None) -> "Wallet":
    from tdml.chain.dev import has_play_money, refuse_dev_key
    from tdml.crypto.keys import load_keystore

    play_money = has_play_money(connection)
    password = password_for(existing(keystore), password_file, play_money=play_money)
    wallet = load_keystore(keystore, password)
    refuse_dev_key(wallet, connection)
    fund_if_play(connection, wallet.address, PLAY_GAS_MONEY)
    return wallet


def password_for(keystore: Path, password_file: Path | None, *, play_money: bool) -> str:
    """The password that opens `keystore`, or that will protect it if it does not exist yet."""
    from tdml.crypto.keys import is_throwaway
    from tdml_node.settings import DEV_PASSWORD

    new = not keystore.exists()
    throwaway = not new and is_throwaway(keystore)
    if not (new or play_money):
        refuse_throwaway(keystore)
    if (password := given_password(password_file)) is None:
        password = DEV_PASSWORD if play_money and (new or throwaway) else ask_password(keystore)
    if not password and new:
        raise TdmlError(f"The first line of {password_file} is empty. Put the password there.")
    if password == DEV_PASSWORD and not play_money:
        raise TdmlError("That is the dev chain's password, which everyone knows. Choose another.")
    return password


def refuse_throwaway(keystore: Path) -> None:
    """Where money is real."""
    from tdml.crypto.keys import is_throwaway

    if is_throwaway(keystore):
        raise TdmlError(
            f"{keystore} is a dev key: it was made for play money, and its password protects "
            "nothing. Give another --home, where a new key will be made."
        )


def existing(keystore: Path) -> Path:
    if not keystore.exists():
        raise TdmlError(
            f"There is no key at {keystore}. Give the node's --role or --home, "
            "or make a key with `tdml-node account new`."
        )
    return keystore


def fund_if_play(connection: "Connection", address: str, wei: int) -> None:
    from tdml.chain.dev import fund, has_play_money

    if has_play_money(connection) and connection.balance(address) < wei:
        fund(connection, address, 10 * PLAY_GAS_MONEY + wei)
