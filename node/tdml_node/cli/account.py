"""`tdml-node account`: a key and its money. These commands are safe beside a running daemon."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tdml.cli.options import ADDRESS, WEI, contract_option, json_option, option, rpc_url_option
from tdml.cli.passwords import ask_password, given_password, password_option
from tdml.core import TdmlError
from tdml.core.units import format_wei
from tdml_node.cli.running import FILE, default_home, home_option

if TYPE_CHECKING:
    from tdml.chain.connection import Connection, TransactionReceipt
    from tdml.chain.contracts import Contracts
    from tdml.wallet import Wallet

_PLAY_GAS_MONEY = 10**18
_Done = tuple[str, "TransactionReceipt"]


class _ShowsByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith(("-", "0x")) and args[0] not in ctx.help_option_names):
            args = ["show", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_ShowsByDefault)
def account() -> None:
    """Make a key, see what it has earned, and move its money. Alone, it runs `show`."""


def _keyed(command: Callable[..., None]) -> Callable[..., None]:
    """Three ways to name a key, which reach the command as one `keystore`."""

    @rpc_url_option
    @option(
        "--role",
        type=click.Choice(["trainer", "server", "validator"]),
        default="trainer",
        help="Whose default folder holds the key.",
    )
    @home_option
    @option("--keystore", type=FILE, help="A key file, in place of a node's folder.")
    @json_option
    @functools.wraps(command)
    def run(
        rpc_url: str, role: str, home: Path | None, keystore: Path | None, **options: Any
    ) -> None:
        from tdml.chain.connection import Connection
        from tdml_node.runtime.folder import NodeFolder

        connection = Connection(rpc_url)
        keystore = keystore or NodeFolder(home or default_home(role, connection.chain_id)).keystore
        command(connection=connection, keystore=keystore, **options)

    return run


@account.command()
@_keyed
@password_option
def new(
    connection: "Connection", keystore: Path, password_file: Path | None, as_json: bool
) -> None:
    """Make a key. With --keystore or --home, this needs no chain."""
    from tdml.crypto.keys import save_keystore
    from tdml.wallet import Wallet

    if keystore.exists():
        raise TdmlError(f"{keystore} exists, and may hold money. Give another --keystore.")
    wallet = Wallet()
    save_keystore(keystore, wallet, password_for(keystore, password_file, play_money=False))
    if as_json:
        click.echo(json.dumps({"address": wallet.address, "keystore": str(keystore)}))
    else:
        click.echo(f"Made {wallet.address} in {keystore}. Back up that file and its password.")


@account.command()
@click.argument("address", type=ADDRESS, required=False)
@_keyed
@contract_option
def show(
    connection: "Connection", keystore: Path, contract: str, address: str | None, as_json: bool
) -> None:
    """Stake, earnings and record, of the key or of any ADDRESS. It takes no password."""
    from tdml.chain.contracts import Contracts
    from tdml.chain.watch import Watch
    from tdml.crypto.keys import keystore_address
    from tdml_node.observability.earnings import earnings_of

    address = address or keystore_address(_existing(keystore))
    with Watch(connection, Contracts(connection, contract)) as watch:
        own = earnings_of([watch.ledger], address)
    amounts = [
        ("wallet", connection.balance(address), "for gas and stake"),
        ("stake", own.stake, ""),
        ("locked", own.locked, "of the stake, as bonds"),
        ("balance", own.balance, "ready to withdraw"),
        ("earned", own.earned, "in settled jobs"),
        ("pending", own.pending, "until its jobs are settled"),
        ("slashed", own.slashed, ""),
    ]
    if as_json:
        who = {"address": address, "role": own.role, "admitted": own.admitted}
        record = {"running_jobs": own.running_jobs, "verdicts": own.verdicts}
        click.echo(json.dumps(who | {name: str(wei) for name, wei, _ in amounts} | record))
        return
    waiting = ", not admitted yet" if own.role == "validator" and not own.admitted else ""
    click.echo(f"{address}: {own.role or 'not registered'}{waiting}")
    width = max(len(format_wei(wei)) for _, wei, _ in amounts)
    for name, wei, note in amounts:
        click.echo(f"  {name:9}{format_wei(wei):{width}}  {note}".rstrip())
    record_text = ", ".join(f"{count} {name}" for name, count in own.verdicts.items() if count)
    click.echo(f"  {'jobs':9}{own.running_jobs} running\n  {'verdicts':9}{record_text or 'none'}")


def _transacting(command: Callable[..., _Done]) -> Callable[..., None]:
    """The command gets the contracts and the key's address, and says what it did."""

    @_keyed
    @contract_option
    @password_option
    @functools.wraps(command)
    def run(
        connection: "Connection",
        keystore: Path,
        contract: str,
        password_file: Path | None,
        as_json: bool,
        **options: Any,
    ) -> None:
        wallet = _open(connection, keystore, password_file)
        _report(*command(_signed(connection, contract, wallet), wallet.address, **options), as_json)

    return run


@account.command()
@option("--to", type=ADDRESS, help="Who gets it; by default the key's own wallet.")
@_transacting
def withdraw(contracts: "Contracts", address: str, to: str | None) -> _Done:
    """Take out the whole balance: earnings, refunds and released stake."""
    from tdml.chain.contracts import decode_event
    from tdml.chain.v1.events import Withdrawn

    if not contracts.funds(address).balance:
        raise TdmlError(f"{address} has nothing to withdraw. Wages come when a job is settled.")
    receipt = contracts.withdraw(to)
    paid = next(each for each in map(decode_event, receipt.logs) if isinstance(each, Withdrawn))
    return f"Sent {format_wei(paid.amount)} to {to or address}.", receipt


@account.command()
@click.argument("amount", type=WEI)
@_transacting
def stake(contracts: "Contracts", address: str, amount: int) -> _Done:
    """Add AMOUNT, such as '0.5 ether', from the wallet to a registered node's stake."""
    _fund_if_play(contracts.connection, address, amount + _PLAY_GAS_MONEY)
    return f"Staked {format_wei(amount)}.", contracts.stake(amount)


@account.command()
@click.argument("amount", type=WEI, required=False)
@_transacting
def unstake(contracts: "Contracts", address: str, amount: int | None) -> _Done:
    """Move AMOUNT of free stake, by default all of it, to the balance."""
    funds = contracts.funds(address)
    free = funds.stake - funds.locked
    amount = free if amount is None else amount
    if not 0 < amount <= free:
        raise TdmlError(
            f"Cannot unstake {format_wei(amount)}: {address} has {format_wei(free)} of free stake, "
            f"and {format_wei(funds.locked)} locked until its jobs are settled."
        )
    news = f"Unstaked {format_wei(amount)}. `tdml-node account withdraw` takes it out."
    return news, contracts.unstake(amount)


@account.command()
@click.argument("validator", type=ADDRESS)
@rpc_url_option
@contract_option
@option("--keystore", type=FILE, help="The owner's key. A dev chain has one by default.")
@password_option
@json_option
def admit(validator: str, rpc_url: str, contract: str, as_json: bool, **key: Path | None) -> None:
    """As the network's owner, let jobs name VALIDATOR. This cannot be undone."""
    from tdml.chain.connection import Connection

    connection = Connection(rpc_url)
    contracts = _signed(connection, contract, owner_wallet(connection, **key))
    _report(f"Admitted {validator}.", contracts.admit(validator), as_json)


def owner_wallet(
    connection: "Connection", keystore: Path | None, password_file: Path | None
) -> "Wallet":
    from tdml.chain.dev import dev_wallet, has_play_money

    if keystore:
        return _open(connection, keystore, password_file)
    if not has_play_money(connection):
        raise TdmlError(
            f"Chain {connection.chain_id} is no dev chain, so give the owner's --keystore. "
            "`tdml-node account new --keystore FILE` makes one."
        )
    owner = dev_wallet(0)
    _fund_if_play(connection, owner.address, _PLAY_GAS_MONEY)
    return owner


def _open(connection: "Connection", keystore: Path, password_file: Path | None) -> "Wallet":
    from tdml.chain.dev import has_play_money, refuse_dev_key
    from tdml.crypto.keys import load_keystore

    play_money = has_play_money(connection)
    password = password_for(_existing(keystore), password_file, play_money=play_money)
    wallet = load_keystore(keystore, password)
    refuse_dev_key(wallet, connection)
    _fund_if_play(connection, wallet.address, _PLAY_GAS_MONEY)
    return wallet


def password_for(keystore: Path, password_file: Path | None, *, play_money: bool) -> str:
    """The password that opens `keystore`, or that will protect it if it does not exist yet."""
    from tdml.crypto.keys import is_throwaway
    from tdml_node.settings import DEV_PASSWORD

    new = not keystore.exists()
    throwaway = not new and is_throwaway(keystore)
    if throwaway and not play_money:
        raise TdmlError(
            f"{keystore} is a dev key: it was made for play money, and its password protects "
            "nothing. Give another --home, where a new key will be made."
        )
    if (password := given_password(password_file)) is None:
        password = DEV_PASSWORD if play_money and (new or throwaway) else ask_password(keystore)
    if not password and new:
        raise TdmlError(f"The first line of {password_file} is empty. Put the password there.")
    if password == DEV_PASSWORD and not play_money:
        raise TdmlError("That is the dev chain's password, which everyone knows. Choose another.")
    return password


def _existing(keystore: Path) -> Path:
    if not keystore.exists():
        raise TdmlError(
            f"There is no key at {keystore}. Give the node's --role or --home, "
            "or make a key with `tdml-node account new`."
        )
    return keystore


def _fund_if_play(connection: "Connection", address: str, wei: int) -> None:
    from tdml.chain.dev import fund, has_play_money

    if has_play_money(connection) and connection.balance(address) < wei:
        fund(connection, address, 10 * _PLAY_GAS_MONEY + wei)


def _signed(connection: "Connection", contract: str, wallet: "Wallet") -> "Contracts":
    from tdml.chain.contracts import Contracts
    from tdml.chain.sender import Sender

    return Contracts(connection, contract, Sender(connection, wallet))


def _report(news: str, receipt: "TransactionReceipt", as_json: bool) -> None:
    facts = {"message": news, "transaction": receipt.transaction, "block": receipt.block}
    click.echo(json.dumps(facts) if as_json else f"{news}\nTransaction {receipt.transaction}")
