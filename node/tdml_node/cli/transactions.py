"""What the commands that send transactions share."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from tdml.cli.options import option
from tdml.core import TdmlError
from tdml.core.units import Currency

if TYPE_CHECKING:
    from tdml.chain.connection import Connection, TransactionReceipt
    from tdml.chain.contracts import Contracts
    from tdml.wallet import Wallet

Step = tuple[str, "TransactionReceipt"]
Deployments = Sequence["Contracts"]

version_option = option(
    "--contracts-version",
    type=click.IntRange(min=1),
    help="On a network that was upgraded, act on this deployment alone.",
)


def parse_money(currency: Currency, text: str, name: str) -> int:
    """An amount that could not be read until the deployment's currency was known."""
    try:
        return currency.parse(text)
    except TdmlError as error:
        raise click.BadParameter(str(error), param_hint=name) from None


def signed_deployments(
    connection: "Connection", contract: str, wallet: "Wallet", version: int | None
) -> Deployments:
    from tdml.chain.sender import Sender
    from tdml.chain.upgrades import find_deployments

    found = find_deployments(connection, contract, Sender(connection, wallet))
    if chosen := [each for each in found if version in (None, each.version)]:
        return chosen
    versions = " and ".join(str(each.version) for each in found)
    raise TdmlError(f"This network has no version {version} of the contracts, only {versions}.")


def report(steps: Iterable[Step], as_json: bool) -> None:
    """Each step as it is done. JSON has all the messages, and the last transaction."""
    said = []
    for news, receipt in steps:
        said.append(news)
        if not as_json:
            click.echo(f"{news}\nTransaction {receipt.transaction}")
    if as_json:
        last = {"transaction": receipt.transaction, "block": receipt.block}
        click.echo(json.dumps({"message": " ".join(said)} | last))
