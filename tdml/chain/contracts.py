"""Deploys the contracts, and finds out which version of them is at an address."""

from eth_utils.abi import function_signature_to_4byte_selector

from tdml.chain import v1
from tdml.chain.connection import ChainError, Connection, RevertError
from tdml.chain.deployment import Deployment
from tdml.chain.sender import Sender
from tdml.chain.v1.calls import Calls
from tdml.wallet import Address, parse_address

DEPLOYMENTS = {1: v1.DEPLOYMENT}
"""By the answer of the jobs contract's `VERSION()`."""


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


class Contracts(Calls):
    """The deployment whose jobs contract is at `address`. Without a sender it can only read."""

    def __init__(self, connection: Connection, address: Address, sender: Sender | None = None):
        address = parse_address(address)
        deployment = _deployment_at(connection, address)
        if not isinstance(self, deployment.calls):  # A later version's calls extend the first's.
            self.__class__ = type("Contracts", (type(self), deployment.calls), {})
        super().__init__(deployment, connection, address, sender)


def _deployment_at(connection: Connection, address: Address) -> Deployment:
    try:
        answer = connection.call(address, function_signature_to_4byte_selector("VERSION()"))
    except RevertError:
        answer = b""
    if len(answer) != 32:
        raise ChainError(
            f"There is no TDML jobs contract at {address} on chain {connection.chain_id}. "
            "Check the address, or run `tdml-node deploy`."
        )
    if (version := int.from_bytes(answer)) not in DEPLOYMENTS:
        raise ChainError(
            f"The contracts at {address} are version {version}, and this release of TDML knows "
            f"only version {' and '.join(map(str, DEPLOYMENTS))}. Upgrade TDML."
        )
    return DEPLOYMENTS[version]
