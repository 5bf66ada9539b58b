"""The versions of the contracts that this release knows, and deploying the newest."""

from tdml.chain import v1
from tdml.chain.connection import Log
from tdml.chain.deployment import DEPLOYMENTS as DEPLOYMENTS
from tdml.chain.deployment import Event
from tdml.chain.errors import ChainError
from tdml.chain.sender import Sender
from tdml.chain.v1.calls import Contracts as Contracts
from tdml.wallet import Address

DEPLOYMENTS[1] = v1.DEPLOYMENT


def deploy(sender: Sender) -> Address:
    """Deploy the newest version, with the sender as owner. Returns the jobs contract's address."""
    deployment = DEPLOYMENTS[max(DEPLOYMENTS)]
    deployed: dict[str, Address] = {}
    for name in deployment.deploy_order:
        receipt = sender.send(None, deployment.artifacts.linked_bytecode(name, deployed))
        if receipt.contract_address is None:
            raise ChainError(f"Deploying {name} created no contract. The chain must run Cancun.")
        deployed[name] = receipt.contract_address
    return deployed["Jobs"]


def decode_event(log: Log) -> Event | None:
    """By the oldest version that defines the event, or None if none does."""
    return next(filter(None, (each.decode_event(log) for each in DEPLOYMENTS.values())), None)
