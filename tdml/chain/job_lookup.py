"""Which job a number means, where a network has two deployments.

Version 2 continues the numbers of version 1, which can later give out one of them again.
"""

import logging
from collections.abc import Mapping

from tdml.chain.ledger import Ledger
from tdml.core import TdmlError
from tdml.protocol.state import JobState
from tdml.wallet import Address

_log = logging.getLogger("tdml")


def find_job(
    number: int, ledgers: Mapping[Address, Ledger], given: Address, account: Address | None = None
) -> tuple[Address, JobState]:
    """The job, and its jobs contract. `ledgers` are by jobs contract, oldest first.

    Of two with this number it takes the `account`'s own, or else that of the contract `given`.
    """
    found = {where: each.jobs[number] for where, each in ledgers.items() if number in each.jobs}
    if not found:
        numbers = [known for ledger in ledgers.values() for known in ledger.jobs]
        known = f"Its jobs run from 1 to {max(numbers)}." if numbers else "It has none yet."
        raise TdmlError(f"There is no job {number!r} on this network. {known}")
    chosen = max(found, key=lambda where: (found[where].client == account, where == given))
    for other in found.keys() - {chosen}:
        client = found[other].client
        account_too = (
            f" and the account {client}" if found[chosen].client == account != client else ""
        )
        _log.warning(
            "Two jobs have the number %d. This is the one on version %d of the contracts. "
            "For the other, give the contract %s%s.",
            *(number, found[chosen].contracts_version, other, account_too),
        )
    return chosen, found[chosen]
