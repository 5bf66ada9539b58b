"""Deploying version 2 beside version 1, and finding both from either address.

Version 1 has no field for a successor, so its owner announces one by `admit(jobs contract)` on its
registry. Released nodes pass over an admitted address that never registers. The call's data goes on
with the transactions that created the new contracts, which the registry ignores. Their creation
code proves what the contracts are. Their running code would not: a constructor can write any
balance to storage, and then return honest code.
"""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from eth_abi.abi import decode, encode
from eth_abi.exceptions import DecodingError

from tdml.chain.connection import ChainError, Connection, Log, UnreachableError
from tdml.chain.contracts import DEPLOYMENTS, Contracts, choose_parameters
from tdml.chain.creation import Creation, create, look_up
from tdml.chain.deployment import Parameters
from tdml.chain.disk.cache import user_cache
from tdml.chain.ledger import Ledger
from tdml.chain.reading.holes import refusal_as_hole
from tdml.chain.sender import Sender
from tdml.chain.v1.events import Admitted
from tdml.chain.watch import Watch
from tdml.wallet import Address

VERSION_1_RISKS = (
    "On version 1 of the contracts a cheat that stalls can be paid unaudited, a forged round is "
    "never rolled back, and the client picks the panel and the deadlines."
)

_ADMIT_BYTES = 4 + 32
_CREATIONS = "(bytes32,uint64)[]"

_log = logging.getLogger(__name__)


def find_deployments(
    connection: Connection, address: Address, sender: Sender | None = None
) -> tuple[Contracts, ...]:
    """The deployment at `address`, with the one that it follows or that follows it. Oldest first.

    They all pay in the same currency.
    """
    given = Contracts(connection, address, sender)
    if given.previous and given.token is None:
        return Contracts(connection, given.previous, sender), given
    later = find_successor(given)
    return (given, later) if later else (given,)


def find_successor(old: Contracts) -> Contracts | None:
    """The first announced deployment that follows `old`, and is this release's own code."""
    if old.version != 1:
        return None
    connection, topic = old.connection, old.deployment.topic("Admitted")
    with refusal_as_hole(connection):
        logs = connection.logs([old.registry], old.first_block, connection.head().number, topic)
    for log in logs:
        event = old.deployment.decode_event(log)
        if not isinstance(event, Admitted) or not connection.code(event.node):
            continue
        if not (creations := _announced(connection, log, old)):
            continue
        earlier = all(each.block <= log.block for each in creations)
        if earlier and (found := _proven(old, event.node, creations)):
            return found
        _log.warning(
            "The owner of %s announced the contracts at %s. They are not used, since they are not "
            "this release's own code, or do not follow that deployment.",
            *(old.address, event.node),
        )
    return None


def possible_announcements(ledger: Ledger) -> frozenset[Address]:
    """The admitted addresses that never registered. Without one, there is no successor to find."""
    return ledger.admitted.difference(ledger.nodes)


def upgrade(
    old: Contracts,
    *,
    min_timeout: int | None = None,
    panel_bond: int | None = None,
    journal: Path | None = None,
) -> Contracts:
    """As the owner of version 1, deploy version 2 and announce it, unless that is done.

    It admits the same validators, but for those that were convicted. The announcement comes last,
    so an interrupted try leaves nothing that anyone uses. With `journal` the next one resumes it.
    """
    if found := find_successor(old):
        return found
    connection, sender, owner = old.connection, old.sender, old.read("owner")
    if old.version != 1:
        raise ChainError(f"The contracts at {old.address} are version {old.version} already.")
    if sender is None or sender.address != owner:
        raise ChainError(f"Only the owner of {old.address} can upgrade it, and that is {owner}.")
    chosen = choose_parameters(connection, None, old.address, min_timeout, panel_bond)
    address, creations = create(sender, DEPLOYMENTS[2], chosen, journal)
    new, ledger = Contracts(connection, address, sender), read_ledger(old)
    for validator in sorted(ledger.admitted - convicted_validators(ledger)):
        if not new.read("account", validator)["admitted"]:
            new.admit(validator)
    announce(old, sender, address, creations)
    return new


def announce(
    old: Contracts, owner: Sender, address: Address, creations: Iterable[Creation]
) -> None:
    places = [(bytes.fromhex(each.transaction[2:]), each.block) for each in creations]
    call = old.deployment.artifacts.function("admit").encode([address])
    owner.send(old.registry, call + encode([_CREATIONS], [places]))


def read_ledger(contracts: Contracts) -> Ledger:
    """As of the chain's head. It goes on from the user's cache."""
    connection = contracts.connection
    return Watch(connection, contracts, 0, user_cache(connection)).read()


def convicted_validators(ledger: Ledger) -> set[Address]:
    return {job.validator for job in ledger.jobs.values() if job.validator in job.convicted}


def _announced(connection: Connection, log: Log, old: Contracts) -> Sequence[Creation]:
    """Empty for the admission of a validator."""
    if (sent := connection.transaction(log.transaction, log.block)) is None:
        raise UnreachableError(f"{connection.origin} lacks block {log.block} for now. Try again.")
    if sent.to != old.registry:
        return ()
    try:
        (places,) = decode([_CREATIONS], sent.data[_ADMIT_BYTES:])
    except (DecodingError, OverflowError):
        return ()
    return [Creation("0x" + transaction.hex(), block) for transaction, block in places]


def _proven(old: Contracts, address: Address, creations: Sequence[Creation]) -> Contracts | None:
    deployment, connection = DEPLOYMENTS[2], old.connection
    if len(creations) != len(deployment.deploy_order):
        return None
    deployed: dict[str, Address] = {}
    codes: dict[str, bytes] = {}
    for name, creation in zip(deployment.deploy_order, creations, strict=True):
        found = look_up(connection, creation)
        if not found or not found.code.startswith(
            deployment.artifacts.linked_bytecode(name, deployed)
        ):
            return None
        deployed[name], codes[name] = found.address, found.code
    if deployed["Jobs"] != address:
        return None
    # The code is ours, so it can be asked for the arguments that are the owner's to choose.
    getter = deployment.artifacts.function("settings")
    said = getter.decode(connection.call(address, getter.encode(())))
    first_block = creations[0].block
    chosen = Parameters(None, first_block, old.address, said["min_timeout"], said["panel_bond"])
    same = all(codes[name] == deployment.creation_code(name, deployed, chosen) for name in codes)
    return Contracts(connection, address, old.sender) if same else None
