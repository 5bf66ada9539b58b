"""Joining the network: funds, stake, and a listing that says how to reach the node."""

import logging
from contextlib import closing

from tdml.chain.contracts import Contracts
from tdml.chain.dev import dev_wallet, fund, has_play_money
from tdml.chain.sender import InsufficientFundsError, Sender
from tdml.chain.watch import Watch
from tdml.core import encode
from tdml.core.units import format_wei
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.crypto.keys import Identity
from tdml.proof.profile import detect_profile
from tdml.protocol.metadata import Hardware, ListedProfile, Listing
from tdml.protocol.terms import Role
from tdml_node.runtime.endpoints import advertised_endpoint
from tdml_node.runtime.volunteering import volunteering_call
from tdml_node.settings import ETHER, NodeSettings
from tdml_node.workers.forkserver import ForkServer
from tdml_node.workers.pool import Worker

_GAS_MONEY = ETHER // 100
_CORE_GFLOPS, _CARD_GFLOPS = 50.0, 10_000.0

_log = logging.getLogger(__name__)


def register(
    settings: NodeSettings,
    identity: Identity,
    contracts: Contracts,
    watch: Watch,
    port: int | None,
    forks: ForkServer | None = None,
) -> None:
    """Bring the registry in line with the settings. A node that is there already sends nothing."""
    address, connection = identity.wallet.address, contracts.connection
    listing = encode(_listing(settings, identity, port, _profile(settings, forks)))
    node = watch.ledger.nodes.get(address)
    top_up = max(0, settings.stake - (node.stake if node else 0))
    play_money = has_play_money(connection)
    if node is None or node.listing != listing or top_up:
        if play_money:
            fund(connection, address, top_up + 100 * ETHER)
        if (held := connection.balance(address)) <= top_up:
            raise InsufficientFundsError(
                f"Send {format_wei(top_up + _GAS_MONEY - held)} to {address} and start again: "
                f"it holds {format_wei(held)}, and needs {format_wei(top_up)} of stake, and gas."
            )
        watch.catch_up(contracts.register(settings.role, listing, top_up).block)
        _log.info("Registered %s as a %s.", address, settings.role)
    if settings.role is Role.VALIDATOR and not watch.ledger.nodes[address].admitted:
        owner = dev_wallet(0)
        if play_money and contracts.read("owner") == owner.address:
            as_owner = Contracts(connection, contracts.address, Sender(connection, owner))
            watch.catch_up(as_owner.admit(address).block)
        else:
            _log.warning("No job can name %s until the network's owner admits it.", address)
    if call := volunteering_call(settings, contracts, watch.ledger.nodes[address]):
        watch.catch_up(call().block)


def _profile(settings: NodeSettings, forks: ForkServer | None) -> ListedProfile:
    if settings.device == "cpu" or forks is None:
        found = detect_profile(settings.device, settings.threads)
    else:
        with closing(Worker(forks, settings)) as worker:
            found = worker.call(detect_profile, settings.device, settings.threads)
    return ListedProfile(found.build, found.device, found.instructions)


def _listing(
    settings: NodeSettings, identity: Identity, port: int | None, profile: ListedProfile
) -> Listing:
    nominal = _CORE_GFLOPS * settings.threads if settings.device == "cpu" else _CARD_GFLOPS
    hardware = Hardware(
        settings.device,
        settings.memory_bytes,
        settings.threads,
        settings.gflops or nominal * settings.ranks,
    )
    return Listing(
        identity.sealing_key,
        hardware,
        "" if port is None else advertised_endpoint(settings.bind, settings.advertise, port),
        b"" if port is None else identity.certificate,
        tuple(sorted(settings.datasets)),
        EXECUTION_VERSIONS,
        (profile,),
    )
