"""Joining the network: funds, stake, and a listing that says how to reach the node."""

import logging
from collections.abc import Sequence
from contextlib import closing
from fractions import Fraction
from functools import partial

from msgspec.structs import replace

from tdml.chain.contracts import Contracts
from tdml.chain.dev import dev_wallet, fund, has_play_money
from tdml.chain.sender import InsufficientFundsError, Sender
from tdml.chain.sending.confirming import send_confirmed
from tdml.chain.watch import Watch
from tdml.core import encode, units
from tdml.core.units import Currency, format_wei
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.crypto.keys import Identity
from tdml.proof.executor import MAX_THREADS
from tdml.proof.profile import Profile, detect_profile
from tdml.protocol.metadata import Hardware, ListedProfile, Listing, Price, PrivacyOffer
from tdml.protocol.terms import Role
from tdml.scheduling.asks import default_price
from tdml.scheduling.timing import CARD_GFLOPS, CORE_GFLOPS
from tdml.storage.locations import is_bucket
from tdml.wallet import Address
from tdml_node.runtime.endpoints import advertised_endpoint
from tdml_node.runtime.volunteering import volunteering_call
from tdml_node.settings import ETHER, NodeSettings
from tdml_node.workers.distributed import MAX_AUDITED_RANKS
from tdml_node.workers.forkserver import ForkServer
from tdml_node.workers.pool import Worker

_GAS_MONEY = ETHER // 100
_MAX_LISTED_MEMBERS = 32

_log = logging.getLogger(__name__)


def register(
    settings: NodeSettings,
    identity: Identity,
    contracts: Contracts,
    watch: Watch,
    port: int | None,
    forks: ForkServer,
    *,
    portable: bool = False,
    machines: Sequence[Profile] = (),
    privacy: PrivacyOffer | None = None,
) -> None:
    """Bring the registry in line with the settings. A node that is there already sends nothing.

    `machines` are the profiles of its workers, if those are not on this machine.
    """
    address, connection = identity.wallet.address, contracts.connection
    profiles = listed_profiles(settings, forks, machines)
    offer = offer_of(settings, contracts.currency, profiles, portable=portable, privacy=privacy)
    listing = encode(_with_contact(offer, settings, identity, port))
    node = watch.ledger.nodes.get(address)
    top_up = max(0, settings.stake - (node.stake if node else 0))
    if node is None or node.listing != listing or top_up:
        if has_play_money(connection):
            fund(connection, address, (0 if contracts.token else top_up) + 100 * ETHER)
        check_funds(contracts, address, top_up)
        enter = partial(contracts.register, settings.role, listing, top_up)
        send_confirmed(watch, contracts.sender, enter)
        _log.info("Registered %s as a %s.", address, settings.role)
    if settings.role is Role.VALIDATOR and not watch.ledger.nodes[address].admitted:
        _seek_admission(contracts, watch, address)
    if call := volunteering_call(settings, contracts, watch.ledger, address):
        send_confirmed(watch, contracts.sender, call)


def _seek_admission(contracts: Contracts, watch: Watch, address: Address) -> None:
    """With play money a validator admits itself, but never over a revocation or a conviction."""
    connection, owner = contracts.connection, dev_wallet(0)
    if address in watch.ledger.revoked:
        _log.warning(
            "The admission of %s was revoked. No job can name it until the network's owner runs "
            "`tdml-node account admit`.",
            address,
        )
    elif has_play_money(connection) and contracts.read("owner") == owner.address:
        as_owner = Contracts(connection, contracts.address, Sender(connection, owner))
        send_confirmed(watch, as_owner.sender, partial(as_owner.admit, address))
    else:
        _log.warning("No job can name %s until the network's owner admits it.", address)


def check_funds(contracts: Contracts, address: Address, top_up: int) -> None:
    ether, money = contracts.connection.balance(address), contracts.currency.format
    if contracts.token is None and ether <= top_up:
        raise InsufficientFundsError(
            f"Send {money(top_up + _GAS_MONEY - ether)} to {address} and start again: "
            f"it holds {money(ether)}, and needs {money(top_up)} of stake, and gas."
        )
    if (held := contracts.holdings(address)) < top_up or not ether:
        due = [money(top_up - held)] * (held < top_up) + [format_wei(_GAS_MONEY)] * (not ether)
        raise InsufficientFundsError(
            f"Send {' and '.join(due)} to {address} and start again: it holds {money(held)}, and "
            f"needs {money(top_up)} of stake, and ether for gas."
        )


def _own_profile(settings: NodeSettings, forks: ForkServer) -> Profile:
    if settings.device == "cpu":
        return detect_profile("cpu", settings.threads)
    with closing(Worker(forks, settings)) as worker:
        return worker.call(detect_profile, settings.device, settings.threads)


def listed_profiles(
    settings: NodeSettings, forks: ForkServer, machines: Sequence[Profile] = ()
) -> tuple[ListedProfile, ...]:
    """A validator with a card also replays on its CPU."""
    machines = machines or [_own_profile(settings, forks)]
    found = [ListedProfile(each.build, each.device, each.instructions) for each in machines]
    if settings.role is Role.VALIDATOR:
        found += [ListedProfile(each.build, "cpu", each.instructions) for each in machines]
    return tuple(dict.fromkeys(found))


def _with_contact(
    offer: Listing, settings: NodeSettings, identity: Identity, port: int | None
) -> Listing:
    listing = replace(offer, sealing_key=identity.sealing_key)
    if port is None:
        return listing
    endpoint = advertised_endpoint(settings.bind, settings.advertise, port)
    return replace(listing, endpoint=endpoint, certificate=identity.certificate)


def offer_of(
    settings: NodeSettings,
    currency: Currency,
    profiles: tuple[ListedProfile, ...],
    *,
    portable: bool,
    privacy: PrivacyOffer | None,
) -> Listing:
    """Its listing, less the parts that take its key."""
    nominal = CORE_GFLOPS * settings.threads if settings.device == "cpu" else CARD_GFLOPS
    hardware = Hardware(
        settings.device,
        settings.memory_bytes,
        settings.threads,
        settings.gflops or nominal * settings.ranks,
    )
    # With more than a listing can hold, only the node itself can tell which panels it takes.
    unlisted = len(settings.trusted_panel) > _MAX_LISTED_MEMBERS
    validates = settings.role is Role.VALIDATOR
    return Listing(
        b"",
        hardware,
        "",
        b"",
        tuple(sorted(settings.datasets)),
        EXECUTION_VERSIONS,
        profiles,
        price_of(settings, currency),
        None if validates else settings.max_jobs,
        () if unlisted else tuple(sorted(settings.trusted_panel)),
        settings.any_panel or unlisted,
        portable,
        settings.ranks,
        MAX_THREADS if validates else None,
        MAX_AUDITED_RANKS if validates else None,
        settings.disk_bytes,
        is_bucket(settings.store or ""),
        serves=settings.ranks == 1,
        privacy=privacy,
    )


def price_of(settings: NodeSettings, currency: Currency) -> Price:
    usual, scale = default_price(currency), Fraction(str(settings.price_scale))
    per_petaflop = usual.per_petaflop if settings.price is None else settings.price
    given = settings.gas_rate if currency is not units.ETHER else None
    per_ether = usual.per_ether if given is None else given
    return Price(
        int(per_petaflop * scale), int(per_ether * scale), settings.min_wage, settings.any_budget
    )
