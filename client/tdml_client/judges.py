"""Choosing a job's validator, its standby and its panel."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

from tdml.chain.v2.series import read_counters
from tdml.core import Digest, JobError, TdmlError
from tdml.protocol.metadata import listing_of, runs_portable
from tdml.protocol.state import JobStatus, NodeState
from tdml.protocol.terms import DRAWN_PANEL
from tdml.rpc.errors import PeerUnreachableError
from tdml.scheduling.asks import default_price, usual_ask
from tdml.scheduling.panels import drawable_pools, pools_for_jobs, validators
from tdml.scheduling.timing import RECALLED_JOBS
from tdml.services import messages
from tdml.wallet import Address
from tdml_client.session import Session

_ANSWER_SECONDS = 10


@dataclass(frozen=True)
class Named:
    """Those that the client chose itself. A `panel` of None leaves the choice."""

    validator: Address | None = None
    standby: Address | bool = False
    panel: tuple[Address, ...] | None = None


@dataclass(frozen=True)
class Judges:
    validator: Address = ""
    standby: Address | None = None
    panel: tuple[Address, ...] = ()
    pool: Digest | None = None


def check_named(named: Named, admitted: Sequence[Address]) -> None:
    if not admitted:
        raise JobError(
            "This network has no admitted validator. Start one with `tdml-node validator`."
        )
    panel, standby = named.panel or (), named.standby if isinstance(named.standby, str) else None
    free = [address for address in admitted if address not in (*panel, standby)]
    validator = named.validator or (free or admitted)[0]
    if validator in panel:
        raise JobError(f"{validator} is the job's validator, so it cannot sit on its panel.")
    if standby and standby not in admitted:
        raise JobError(
            f"standby is {standby}, which is not an admitted validator. Give True to have one "
            f"chosen, or choose from: {', '.join(admitted)}."
        )
    for address in filter(None, (validator, *panel)):
        if address not in admitted:
            raise JobError(
                f"{address} is not an admitted validator. Choose from: {', '.join(admitted)}."
            )
    if standby in (validator, *panel) or (named.standby is True and free in ([], [validator])):
        raise JobError(
            "The standby must be a second admitted validator, and not on the panel. Leave "
            "standby out, or start another with `tdml-node validator`."
        )


def possible_judges(
    session: Session, named: Named, execution_version: int, *, portable: bool = False
) -> Iterator[Judges]:
    """The best first. A validator that is down comes up only if no other can."""
    if named.standby and session.contracts.version == 1:
        raise JobError(
            "standby needs version 2 of the contracts, and this network has version 1. Leave it "
            "out, or ask the network's owner for `tdml-node upgrade`. Nothing was paid."
        )
    nodes, is_up = session.watch.ledger.nodes, cache(partial(_is_up, session))
    able = [
        node
        for node in validators(nodes)
        if node.stake and (listing := listing_of(node))
        if execution_version in listing.execution_versions and node.address != session.address
    ]
    if portable and not (able := list(filter(runs_portable, able))):
        raise JobError(
            "No validator on this network has passed the known-answer tests of portable "
            'arithmetic. Their logs say why. Use arithmetic="native". Nothing was paid.'
        )
    taken = (*(named.panel or ()), named.standby)
    free = [each for each in _by_price_and_use(session, able) if each not in taken]
    for validator in [named.validator] if named.validator else _those_up(free, is_up):
        standby = named.standby if isinstance(named.standby, str) else None
        if named.standby is True:
            others = [each for each in free if each != validator]
            standby = _standby_for(session, validator, others, execution_version, portable, is_up)
        parties = (validator, standby, session.address)
        if named.panel is not None:
            yield Judges(validator, standby, named.panel)
        elif pools := drawable_pools(
            nodes, validator, execution_version, parties, portable=portable
        ):
            yield from (Judges(validator, standby, pool=pool) for pool in pools)
        else:
            others = [node.address for node in able if node.address not in parties]
            if len(others) > DRAWN_PANEL:
                others = list(islice(_those_up(others, is_up), DRAWN_PANEL))
            yield Judges(validator, standby, tuple(others))


def _by_price_and_use(session: Session, able: list[NodeState]) -> list[Address]:
    usual, (running, recent) = (
        default_price(session.contracts.currency),
        _use_of_validators(session),
    )

    def rank(node: NodeState) -> tuple[int, int, int]:
        price = listing.price if (listing := listing_of(node)) else None
        return usual_ask(price or usual), running[node.address], recent[node.address]

    return [node.address for node in sorted(able, key=rank)]


def _use_of_validators(session: Session) -> tuple[Counter[Address], Counter[Address]]:
    """How many jobs each runs, and how many of the latest named it. No job's logs are needed."""
    ledger = session.watch.ledger
    running = Counter(job.validator for job in ledger.jobs.values() if job.running)
    named = {number: job.terms.validator for number, job in ledger.jobs.items()}
    if ledger.unread:
        for job in read_counters(session.contracts, ledger.unread, None).outlines.values():
            named[job.id] = job.first_validator
            running[job.validator] += job.status not in (JobStatus.ENDED, JobStatus.SETTLED)
    return running, Counter(named[number] for number in sorted(named)[-RECALLED_JOBS:])


def _standby_for(
    session: Session,
    validator: Address,
    others: list[Address],
    execution_version: int,
    portable: bool,
    is_up: Callable[[Address], bool],
) -> Address:
    """One that can replay what the validator does, and that leaves a panel to draw."""
    nodes = session.watch.ledger.nodes

    def pools(address: Address) -> set[Digest]:
        return set(pools_for_jobs(listing_of(nodes[address]), execution_version, portable=portable))

    def drawbacks(other: Address) -> tuple[int, bool]:
        parties = other, session.address
        left = drawable_pools(nodes, validator, execution_version, parties, portable=portable)
        return len(pools(validator) - pools(other)), not left

    if not others:
        raise JobError("No second validator can be the standby. Leave standby out.")
    return next(_those_up(sorted(others, key=drawbacks), is_up))


def _those_up(addresses: list[Address], is_up: Callable[[Address], bool]) -> Iterator[Address]:
    """If none is, the first, so that the upload says what is wrong with it."""
    found = False
    for address in addresses if len(addresses) > 1 else ():
        if is_up(address):
            found = True
            yield address
    if not found:
        yield from addresses[:1]


def _is_up(session: Session, validator: Address) -> bool:
    """Every release refuses this call, and a refusal is an answer."""
    request = messages.KeyRequest(0, session.identity.sealing_key)
    try:
        session.directory.peer(validator).call(messages.GET_KEYS, request, timeout=_ANSWER_SECONDS)
    except TdmlError as error:
        return not isinstance(error, PeerUnreachableError)
    return True
