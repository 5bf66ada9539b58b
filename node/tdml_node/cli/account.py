"""`tdml-node account`: a key and its money. These commands are safe beside a running daemon."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tdml.cli.options import (
    ADDRESS,
    contract_option,
    json_option,
    max_fee_option,
    option,
    rpc_url_option,
)
from tdml.cli.passwords import password_option
from tdml.core import TdmlError
from tdml.core.units import format_wei
from tdml_node.cli.admission import admit, revoke
from tdml_node.cli.keys import PLAY_GAS_MONEY, existing, fund_if_play, open_wallet, password_for
from tdml_node.cli.running import FILE, default_home, home_option
from tdml_node.cli.transactions import (
    Deployments,
    Step,
    parse_money,
    report,
    signed_deployments,
    version_option,
)

if TYPE_CHECKING:
    from tdml.chain.connection import Connection


class _ShowsByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith(("-", "0x")) and args[0] not in ctx.help_option_names):
            args = ["show", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_ShowsByDefault, commands=[admit, revoke])
def account() -> None:
    """Make a key, see what it has earned, and move its money. Alone, it runs `show`."""


def _keyed(command: Callable[..., None]) -> Callable[..., None]:
    """Three ways to name a key, which reach the command as one `keystore`."""

    @rpc_url_option
    @max_fee_option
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
        rpc_url: str,
        max_fee_wei: int | None,
        role: str,
        home: Path | None,
        keystore: Path | None,
        **options: Any,
    ) -> None:
        from tdml.chain.connection import Connection
        from tdml_node.runtime.folder import NodeFolder

        connection = Connection(rpc_url, max_fee_wei=max_fee_wei)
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
    from tdml.chain.disk.known_deployments import read_ledgers
    from tdml.chain.errors import MissingLogsError
    from tdml.crypto.keys import keystore_address
    from tdml_node.observability.earnings import earnings_of

    address = address or keystore_address(existing(keystore))
    try:
        read = read_ledgers(connection, contract)
    except MissingLogsError as error:
        given = Contracts(connection, contract)
        staked, locked, balance = map(given.currency.format, given.funds(address))
        raise MissingLogsError(
            f"Earnings and verdicts are known only from logs. {error} In {given.address}, "
            f"{address} has {staked} staked, {locked} of it locked, and {balance} withdrawable."
        ) from None
    deployments, ledgers = list(read), list(read.values())
    newest = deployments[-1]
    own, money = earnings_of(ledgers, address), newest.currency.format
    parts = [earnings_of([ledger], address) for ledger in ledgers]
    amounts = [
        ("wallet", newest.holdings(address), "for stake" if newest.token else "for gas and stake"),
        ("staked", own.stake, ""),
        ("locked", own.locked, "of the stake, as bonds"),
        ("withdrawable", own.balance, ""),
        ("earned", own.earned, "paid so far, withdrawn or not"),
        ("pending", own.pending, "until its jobs are settled"),
        ("slashed", own.slashed, ""),
    ]
    gas_wei = connection.balance(address)
    if as_json:
        facts: dict[str, object] = {"address": address, "role": own.role, "admitted": own.admitted}
        facts |= {name: str(amount) for name, amount, _ in amounts}
        facts |= {"stake": facts["staked"], "balance": facts["withdrawable"]}  # released names
        facts |= {"running_jobs": own.running_jobs, "verdicts": own.verdicts, "gas": str(gas_wei)}
        facts["lost_appeal_bonds"] = str(own.lost_appeal_bonds)
        facts["currency"] = {"token": newest.token} | dataclasses.asdict(newest.currency)
        facts["deployments"] = [
            {"contract": each.address, "version": each.version, "admitted": part.admitted}
            | {name: str(getattr(part, name)) for name in ("stake", "locked", "balance")}
            for each, part in zip(deployments, parts, strict=True)
        ]
        click.echo(json.dumps(facts))
        return
    waiting = ", not admitted yet" if own.role == "validator" and not own.admitted else ""
    click.echo(f"{address}: {own.role or 'not registered'}{waiting}")
    rows = [("gas", format_wei(gas_wei), "")] if newest.token else []
    rows += [(name, money(amount), note) for name, amount, note in amounts]
    if own.lost_appeal_bonds:
        rows.append(("appeals", money(own.lost_appeal_bonds), "in the bonds of lost appeals"))
    width = max(len(amount) for _, amount, _ in rows)
    for name, amount, note in rows:
        click.echo(f"  {name:14}{amount:{width}}  {note}".rstrip())
    record_text = ", ".join(f"{count} {name}" for name, count in own.verdicts.items() if count)
    click.echo(f"  {'jobs':14}{own.running_jobs} running\n  {'verdicts':14}{record_text or 'none'}")
    for each, part in zip(deployments, parts, strict=True) if len(parts) > 1 else ():
        click.echo(
            f"On version {each.version} of the contracts: {money(part.stake)} staked, "
            f"{money(part.locked)} of it locked, and {money(part.balance)} withdrawable."
        )


def transacting(command: Callable[..., Iterable[Step]]) -> Callable[..., None]:
    """It gets the deployments, oldest first, and the key's address. It yields its steps."""

    @_keyed
    @contract_option
    @version_option
    @password_option
    @functools.wraps(command)
    def run(
        connection: "Connection",
        keystore: Path,
        contract: str,
        contracts_version: int | None,
        password_file: Path | None,
        as_json: bool,
        **options: Any,
    ) -> None:
        wallet = open_wallet(connection, keystore, password_file)
        deployments = signed_deployments(connection, contract, wallet, contracts_version)
        report(command(deployments, wallet.address, **options), as_json)

    return run


@account.command()
@option("--to", type=ADDRESS, help="Who gets it; by default the key's own wallet.")
@transacting
def withdraw(deployments: Deployments, address: str, to: str | None) -> Iterator[Step]:
    """Take out all that is withdrawable: earnings, refunds and released stake."""
    from tdml.chain.v1.events import Withdrawn

    if not (owing := [each for each in deployments if each.funds(address).balance]):
        raise TdmlError(f"{address} has nothing to withdraw. Wages come when a job is settled.")
    for contracts in owing:
        receipt = contracts.withdraw(to)
        own = (log for log in receipt.logs if log.address == contracts.registry)
        events = map(contracts.deployment.decode_event, own)
        paid = next(each for each in events if isinstance(each, Withdrawn))
        yield f"Sent {contracts.currency.format(paid.amount)} to {to or address}.", receipt


@account.command()
@click.argument("amount")
@transacting
def stake(deployments: Deployments, address: str, amount: str) -> Iterator[Step]:
    """Add AMOUNT, such as '0.5 ether', from the wallet to a registered node's stake.

    It goes to the newest deployment in which the node is registered.
    """
    joined = [each for each in deployments if each.read("account", address)["registered"]]
    contracts = (joined or deployments)[-1]
    added = parse_money(contracts.currency, amount, "AMOUNT")
    if not contracts.token:
        fund_if_play(contracts.connection, address, added + PLAY_GAS_MONEY)
    yield f"Staked {contracts.currency.format(added)}.", contracts.stake(added)


@account.command()
@click.argument("amount", required=False)
@transacting
def unstake(deployments: Deployments, address: str, amount: str | None) -> Iterator[Step]:
    """Move AMOUNT of free stake, by default all of it, to the balance.

    It is taken from the newest deployment first. A validator that takes all leaves the panels.
    """
    from tdml.chain.v2.calls import Contracts as ContractsV2

    money = deployments[-1].currency.format
    left = None if amount is None else parse_money(deployments[-1].currency, amount, "AMOUNT")
    for each in deployments if left is None else ():
        if isinstance(each, ContractsV2) and address in each.read("settings")["listed"]:
            yield "Withdrew the offer to sit on panels.", each.leave_panels()
    held = [(each, each.funds(address)) for each in reversed(deployments)]
    locked = sum(funds.locked for _, funds in held)
    free = sum(funds.stake for _, funds in held) - locked
    left = free if left is None else left
    if not 0 < left <= free:
        raise TdmlError(
            f"Cannot unstake {money(left)}: {address} has {money(free)} of free stake, "
            f"and {money(locked)} locked as bonds."
        )
    for contracts, funds in held:
        if part := min(left, funds.stake - funds.locked):
            left -= part
            advice = "" if left else " `tdml-node account withdraw` takes it out."
            yield f"Unstaked {money(part)}.{advice}", contracts.unstake(part)
