"""`tdml-node account admit` and `revoke`, which are the owner's."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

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
from tdml_node.cli.keys import owner_wallet
from tdml_node.cli.running import FILE
from tdml_node.cli.transactions import Deployments, Step, report, signed_deployments, version_option


def _owning(command: Callable[..., Iterable[Step]]) -> Callable[..., None]:
    """The command gets the deployments, with their owner's key, and a validator's address."""

    @click.argument("validator", type=ADDRESS)
    @rpc_url_option
    @max_fee_option
    @contract_option
    @version_option
    @option("--keystore", type=FILE, help="The owner's key. A dev chain has one by default.")
    @password_option
    @json_option
    @functools.wraps(command)
    def run(
        validator: str,
        rpc_url: str,
        max_fee_wei: int | None,
        contract: str,
        contracts_version: int | None,
        as_json: bool,
        **key: Path | None,
    ) -> None:
        from tdml.chain.connection import Connection

        connection = Connection(rpc_url, max_fee_wei=max_fee_wei)
        owner = owner_wallet(connection, **key)
        deployments = signed_deployments(connection, contract, owner, contracts_version)
        report(command(deployments, validator), as_json)

    return run


@click.command()
@_owning
def admit(deployments: Deployments, validator: str) -> Iterator[Step]:
    """As the network's owner, let jobs name VALIDATOR. On version 1 this cannot be undone."""
    for each in deployments:
        yield f"Admitted {validator} on version {each.version}.", each.admit(validator)


@click.command()
@_owning
def revoke(deployments: Deployments, validator: str) -> Iterator[Step]:
    """As the network's owner, stop new jobs from naming VALIDATOR, and panels from drawing it."""
    from tdml.chain.v2.calls import Contracts as ContractsV2

    if not isinstance(newest := deployments[-1], ContractsV2):
        raise TdmlError(
            "Version 1 of the contracts cannot revoke an admission. "
            "`tdml-node upgrade` deploys version 2, which can."
        )
    if not newest.read("account", validator)["admitted"]:
        raise TdmlError(f"{validator} is not admitted. Check the address.")
    stays = any(each.read("account", validator)["admitted"] for each in deployments[:-1])
    caution = " It stays admitted on version 1, which cannot revoke." if stays else ""
    yield f"Revoked {validator}.{caution}", newest.revoke(validator)
