"""Which job a number means, where a network has two deployments.

Version 2 continues the numbers of version 1, which can later give out one of them again.
"""

import logging
from collections.abc import Sequence
from numbers import Integral

from tdml.chain.contracts import Contracts
from tdml.chain.refusals import ContractError
from tdml.core import TdmlError
from tdml.wallet import Address

_log = logging.getLogger("tdml")


def find_job(
    number: int, deployments: Sequence[Contracts], given: Address, account: Address | None = None
) -> Contracts:
    """The deployment that has the job, by the contracts' state. No log is read.

    Of two with this number it takes the `account`'s own, or else that of the contract `given`.
    """
    clients = {each: client for each in deployments if (client := client_of(each, number))}
    if not clients:
        last = max(each.read("jobCount") for each in deployments)
        known = f"Its jobs run from 1 to {last}." if last else "It has none yet."
        raise TdmlError(f"There is no job {number!r} on this network. {known}")
    chosen = max(clients, key=lambda each: (clients[each] == account, each.address == given))
    for other in clients.keys() - {chosen}:
        client = clients[other]
        account_too = f" and the account {client}" if clients[chosen] == account != client else ""
        _log.warning(
            "Two jobs have the number %d. This is the one on version %d of the contracts. "
            "For the other, give the contract %s%s.",
            *(number, chosen.version, other.address, account_too),
        )
    return chosen


def client_of(contracts: Contracts, number: int) -> Address | None:
    """None if the deployment has no such job."""
    if not (isinstance(number, Integral) and 0 < number < 2**32):
        return None
    try:
        client: Address = contracts.read("summary", int(number))["client"]
    except ContractError:
        return None
    return client
