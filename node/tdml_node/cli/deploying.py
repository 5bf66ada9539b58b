"""`tdml-node deploy` and `upgrade`: putting the contracts on a chain, and moving stake to them."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tdml.cli.options import (
    ADDRESS,
    SECONDS,
    contract_option,
    json_option,
    max_fee_option,
    option,
    rpc_url_option,
)
from tdml.cli.passwords import password_option
from tdml.core import StorageError, TdmlError
from tdml.core.units import ETHER
from tdml_node.cli.keys import open_wallet, owner_wallet
from tdml_node.cli.running import FILE, default_home, home_option
from tdml_node.cli.transactions import parse_money

if TYPE_CHECKING:
    from tdml.chain.connection import Connection
    from tdml.chain.contracts import Contracts
    from tdml.chain.sender import Sender


def _parameter_options(command: Callable[..., None]) -> Callable[..., None]:
    for each in (
        option(
            "--panel-bond",
            metavar="AMOUNT",
            help="What a validator locks to sit on panels; by default 0.1 ether or token.",
        ),
        option("--min-timeout", type=SECONDS, help="The floor of deadlines; by default 25 blocks."),
        option("--block-time", type=SECONDS, help="The chain's; by default it is measured."),
    ):
        command = each(command)
    return command


def _parameters(
    connection: "Connection",
    token: str | None,
    block_time: float | None,
    min_timeout: float | None,
    panel_bond: str | None,
) -> dict[str, Any]:
    """Those that were given, as `deploy` takes them and `Contracts` has them."""
    from tdml.chain.contracts import floor_seconds
    from tdml.chain.token import Token

    if block_time is not None and min_timeout is not None:
        raise click.UsageError("Give --block-time or --min-timeout. One follows from the other.")
    given: dict[str, Any] = {"token": token} if token else {}
    if block_time is not None:
        given["min_timeout"] = floor_seconds(connection, block_time)
    elif min_timeout is not None:
        given["min_timeout"] = math.ceil(min_timeout)
        if min_timeout < (safe := floor_seconds(connection)):
            _tell(f"A floor under {safe} s may leave honest nodes too few blocks to answer in.")
    if panel_bond is not None:
        currency = Token(connection, token).currency() if token else ETHER
        given["panel_bond"] = parse_money(currency, panel_bond, "--panel-bond")
    return given


@click.command()
@rpc_url_option
@max_fee_option
@option("--keystore", type=FILE, help="The owner's key. A dev chain has one by default.")
@password_option
@option("--token", type=ADDRESS, help="The ERC-20 token to pay in; by default ether.")
@_parameter_options
@json_option
def deploy(
    rpc_url: str,
    max_fee_wei: int | None,
    keystore: Path | None,
    password_file: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Put the contracts on a chain.

    With a dev chain's own key it does so only once. There it deploys both versions, so that clients
    of the first release find theirs, and it upgrades what that release deployed.
    """
    from tdml.chain import contracts, upgrades
    from tdml.chain.connection import Connection
    from tdml.chain.discovery import find_dev_deployment
    from tdml.chain.sender import Sender

    connection = Connection(rpc_url, max_fee_wei=max_fee_wei)
    given = _parameters(connection, **options)
    owner = Sender(connection, owner_wallet(connection, keystore, password_file))
    first = None if keystore else find_dev_deployment(connection)
    if first is None and not keystore and "token" not in given:
        first = contracts.deploy(owner, version=1)
    found = upgrades.find_deployments(connection, first, owner) if first else ()
    new = True
    if found and found[-1].version == 1 and "token" not in given:
        found = found[0], upgrades.upgrade(found[0], **given)
    elif found and all(getattr(found[-1], name) == value for name, value in given.items()):
        new = False
    else:
        if found:
            _tell(f"Commands without --contract will still find the earlier contracts at {first}.")
        found = (contracts.Contracts(connection, contracts.deploy(owner, **given)),)
    if as_json:
        facts = {"chain_id": connection.chain_id, "owner": owner.address, "new": new}
        click.echo(json.dumps({"contract": found[0].address} | facts | _described(found[-1])))
    else:
        done = "are now" if new else "were already"
        _tell(f"The contracts {done} on chain {connection.chain_id}. {_in_words(found[-1])}")
        click.echo(f"TDML_CONTRACT={found[0].address}")


@click.command()
@rpc_url_option
@max_fee_option
@contract_option
@option(
    "--role",
    type=click.Choice(["trainer", "server", "validator"]),
    default="trainer",
    help="Whose default folder holds the key.",
)
@home_option
@option("--keystore", type=FILE, help="A key file, such as the owner's, in place of --home.")
@password_option
@option("--keep", metavar="AMOUNT", default="0", help="Stake to leave for version 1 jobs.")
@_parameter_options
@json_option
def upgrade(
    rpc_url: str,
    max_fee_wei: int | None,
    contract: str,
    role: str,
    home: Path | None,
    keystore: Path | None,
    password_file: Path | None,
    keep: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Bring a network, or a node's stake, from version 1 of the contracts to version 2.

    With the owner's key, it deploys version 2 beside version 1. With a node's, it moves that node's
    free stake there. It is safe to interrupt, to repeat, and to run beside the daemon.
    """
    from tdml.chain import upgrades
    from tdml.chain.connection import Connection
    from tdml.chain.contracts import Contracts
    from tdml.chain.dev import dev_wallet, has_play_money
    from tdml.chain.sender import Sender
    from tdml_node.runtime.folder import NodeFolder

    connection, kept = (
        Connection(rpc_url, max_fee_wei=max_fee_wei),
        parse_money(ETHER, keep, "--keep"),
    )
    given = _parameters(connection, None, **options)
    old, *later = upgrades.find_deployments(connection, contract)
    if old.version != 1:
        raise TdmlError(f"The contracts at {contract} are version 2, and follow no older ones.")
    folder = NodeFolder(home or default_home(role, connection.chain_id))
    sender = journals = None
    dev_owned = has_play_money(connection) and old.read("owner") == dev_wallet(0).address
    if keystore or folder.keystore.exists() or not dev_owned:
        wallet = open_wallet(connection, keystore or folder.keystore, password_file)
        apart = default_home("upgrade", connection.chain_id) / wallet.address
        journals = _claim(apart if keystore else folder.path / "upgrade")
        (sender := Sender(connection, wallet, journals / "transaction.json")).recover()
    if later:
        new = later[0]
    elif dev_owned and not keystore:
        owner = Sender(connection, owner_wallet(connection, None, None))
        new = upgrades.upgrade(Contracts(connection, old.address, owner), **given)
    else:
        journal = journals and journals / "contracts.json"
        new = upgrades.upgrade(Contracts(connection, old.address, sender), **given, journal=journal)
    _tell_of_upgrade(old, new, given, deployed_now=not later)
    moved: dict[str, str] = {}
    if sender and journals:
        moved = _move(old, new, sender, kept, journals / "stake.json")
    else:
        _tell(f"There is no key in {folder.path}, so no stake was moved.")
    if as_json:
        links = {"contract": new.address, "previous": old.address, "new": not later}
        click.echo(json.dumps(links | _described(new) | moved))


def _claim(folder: Path) -> Path:
    """For the journals of one key, until the command ends."""
    from filelock import FileLock, Timeout

    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        click.get_current_context().with_resource(FileLock(folder / "lock", timeout=0))
    except Timeout:
        raise TdmlError("Another `tdml-node upgrade` is using this key. Wait for it.") from None
    except OSError as error:
        raise StorageError(f"Cannot note the progress in {folder}: {error.strerror}.") from None
    return folder


def _tell_of_upgrade(
    old: "Contracts", new: "Contracts", given: dict[str, Any], *, deployed_now: bool
) -> None:
    from tdml.chain.upgrades import convicted_validators, read_ledger

    when = "is now" if deployed_now else "was already"
    _tell(f"Version 2 of the contracts {when} at {new.address}. {old.address} leads to it too.")
    if differing := [name for name, value in given.items() if getattr(new, name) != value]:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in differing)
        _tell(f"{flags} cannot be changed after deployment. {_in_words(new)}")
    if deployed_now:
        _tell(f"{_in_words(new)} Each operator now runs `tdml-node upgrade` with their node's key.")
        for validator in sorted(convicted_validators(read_ledger(old))):
            _tell(f"{validator} was convicted on version 1, and is not admitted to version 2.")


def _move(
    old: "Contracts", new: "Contracts", sender: "Sender", keep: int, journal: Path
) -> dict[str, str]:
    from tdml.chain.contracts import Contracts
    from tdml.chain.upgrades import read_ledger
    from tdml_node.runtime.moving_stake import move_stake

    if not (node := old.read("account", sender.address))["registered"]:
        _tell(f"{sender.address} is no node of version 1, so it has no stake to move.")
        return {}
    old, new = (Contracts(sender.connection, each.address, sender) for each in (old, new))
    moved = move_stake(old, new, sender.address, keep, journal)
    left, money = old.funds(sender.address), ETHER.format
    free = left.stake - left.locked
    _tell(f"Moved {money(moved)} of stake. Version 2 has {money(new.funds(sender.address).stake)}.")
    if (listed := read_ledger(new).nodes.get(sender.address)) and not listed.listing:
        _tell("Start the daemon from this release. An older one would top version 1 up again.")
    if left.locked:
        _tell(f"{money(left.locked)} is locked in version 1 jobs. Run this again once they settle.")
    if free:
        _tell(f"{money(free)} stays free for version 1 jobs.")
    else:
        default = ", though such clients may still name it" if node["role"] == "validator" else ""
        _tell(
            f"The node can take no new job from clients that know only version 1{default}. To "
            "leave stake for them, give --keep, or run "
            "`tdml-node account stake AMOUNT --contracts-version 1`."
        )
    return {"moved": str(moved), "locked": str(left.locked), "kept": str(free)}


def _described(contracts: "Contracts") -> dict[str, object]:
    return {
        "newest": contracts.address,
        "token": contracts.token,
        "min_timeout": contracts.min_timeout,
        "panel_bond": str(contracts.panel_bond),
    }


def _in_words(contracts: "Contracts") -> str:
    currency = contracts.currency
    return (
        f"Jobs pay in {currency.symbol}, no deadline is under {contracts.min_timeout} s, and the "
        f"panel bond is {currency.format(contracts.panel_bond)}."
    )


def _tell(news: str) -> None:
    click.echo(news, err=True)
