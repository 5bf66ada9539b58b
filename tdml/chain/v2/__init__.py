"""Version 2 of the contracts."""

from collections.abc import Mapping

from eth_abi.abi import encode

from tdml.chain import v1
from tdml.chain.abi import NOBODY, Artifacts
from tdml.chain.deployment import Deployment, Parameters
from tdml.chain.v2 import calls, errors, events, tally, transitions
from tdml.wallet import Address

# Each links to some before it.
_LIBRARIES = ("Panels", "Settlement", "Lifecycle", "Hiring", "Rounds", "Judging", "Remedies")
_DEPLOY_ORDER = (*_LIBRARIES, "Appeals", "Registry", "Jobs")


def _constructor_arguments(name: str, deployed: Mapping[str, Address], chosen: Parameters) -> bytes:
    if name == "Registry":
        return encode(["address", "uint256"], [chosen.token or NOBODY, chosen.first_block])
    if name == "Jobs":
        links = deployed["Registry"], chosen.previous or NOBODY
        types = ["address", "address", "uint32", "uint96"]
        return encode(types, [*links, chosen.min_timeout, chosen.panel_bond])
    return b""


DEPLOYMENT = Deployment(
    Artifacts(__name__, v1.DEPLOYMENT.artifacts.enums),
    _DEPLOY_ORDER,
    calls.Contracts,
    events,
    errors.MESSAGES,
    transitions.apply,
    _constructor_arguments,
    tally.NumberTally,
)
