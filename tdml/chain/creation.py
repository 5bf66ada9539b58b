"""Creating one version's contracts, and proving later what code they were created from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from web3.utils import get_create_address

from tdml.chain.connection import ChainError, Connection
from tdml.chain.deployment import Deployment, Parameters
from tdml.chain.sender import Sender
from tdml.core import Record
from tdml.storage.records import RecordFile
from tdml.wallet import Address


class Creation(Record, frozen=True):
    """Where to find the transaction that created a contract."""

    transaction: str
    block: int


class Created(Record, frozen=True):
    address: Address
    code: bytes
    """The creation code, with the constructor's arguments."""


def look_up(connection: Connection, creation: Creation) -> Created | None:
    """None unless the chain has that transaction, and it did create a contract."""
    sent = connection.transaction(creation.transaction, creation.block)
    if sent is None or sent.to is not None:
        return None
    address = get_create_address(sent.sender, sent.nonce)  # type: ignore[arg-type]
    return Created(address, sent.data) if connection.code(address) else None


def creation_journal(path: Path) -> RecordFile[list[Creation]]:
    return RecordFile(
        path,
        list[Creation],
        "It listed the contracts that an interrupted try had deployed. Delete it and run the "
        "command again: they are deployed afresh, which costs their gas once more.",
    )


def create(
    sender: Sender, deployment: Deployment, chosen: Parameters, journal: Path | None = None
) -> tuple[Address, Sequence[Creation]]:
    """Returns the jobs contract, and each creation in order. `first_block` is filled in here.

    A contract that `journal` lists from an interrupted try is kept, if it has the same code.
    """
    file = creation_journal(journal) if journal else None
    earlier = (file.read() if file else None) or []
    deployed: dict[str, Address] = {}
    creations: list[Creation] = []
    for name in deployment.deploy_order:
        chosen = replace(chosen, first_block=creations[0].block if creations else 0)
        code = deployment.creation_code(name, deployed, chosen)
        found = look_up(sender.connection, creation := earlier.pop(0)) if earlier else None
        if found and found.code == code:
            deployed[name] = found.address
        else:
            receipt = sender.send(None, code)
            if receipt.contract_address is None:
                raise ChainError(
                    f"Deploying {name} created no contract. The chain must run Cancun."
                )
            deployed[name] = receipt.contract_address
            creation, earlier = Creation(receipt.transaction, receipt.block), []
        creations.append(creation)
        if file and not earlier:
            file.write(creations)
    return deployed["Jobs"], creations
