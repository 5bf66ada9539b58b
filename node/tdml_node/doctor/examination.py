"""Runs the checks in order. One that fails stops only those that need its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from tdml.chain.connection import Connection
from tdml.chain.dev import has_play_money
from tdml.chain.discovery import default_contract
from tdml.chain.jsonrpc.provider import waiting_out_rate_limits
from tdml.cli.passwords import given_password
from tdml.privacy.accounting import has_accountant
from tdml.protocol.metadata import Listing, PrivacyOffer
from tdml.protocol.terms import Role
from tdml_node.cli import defaults
from tdml_node.cli.roles import check_privacy
from tdml_node.cli.running import default_home
from tdml_node.doctor import folder as folder_checks
from tdml_node.doctor import funds, hiring, reachability, rpc
from tdml_node.doctor.profile import Machine, check_machine, check_replay
from tdml_node.doctor.report import Report
from tdml_node.doctor.subject import Ledgers, Subject, listing_in, read_ledgers
from tdml_node.runtime.folder import NodeFolder
from tdml_node.runtime.registration import offer_of
from tdml_node.settings import NodeSettings
from tdml_node.workers.forkserver import ForkServer

_RATE_LIMIT_SECONDS = 10.0
_PARSED_LATER = ("stake", "price", "gas_rate", "min_wage", "device", "threads", "bind", "datasets")


@dataclass(frozen=True)
class Request:
    role: Role
    options: dict[str, Any]
    """Those of the role's own command."""
    given: set[str]
    """The names of those that are not left to their defaults."""
    recent_jobs: int


@dataclass(frozen=True)
class _Network:
    ledgers: Ledgers
    now: float


def examine(report: Report, request: Request, forks: ForkServer) -> None:
    options = request.options
    with waiting_out_rate_limits(_RATE_LIMIT_SECONDS):
        nodes, contract = rpc.find_rpc_nodes(report, options["rpc_url"]), options["contract"]
        if nodes and contract is None:
            with report.checking("rpc.contract"):
                contract = default_contract(nodes[0].connection)
        rpc.check_rpc_nodes(report, nodes, contract)
        homes = _homes(report, request, nodes)
        network = _read_network(report, request, nodes, contract, homes)
        settings, password = _checked_options(report, request), None
        with report.checking("key"):
            password = given_password(options["password_file"])
        machine = Machine(settings, (), portable=False)
        with report.checking("profile.build"):
            in_use = any(folder_checks.is_running(NodeFolder(home)) for home in homes)
            machine = check_machine(report, settings, options, forks, in_use=in_use)
        real_money = bool(nodes) and not has_play_money(nodes[0].connection)
        for home in homes:
            own, folder = report.about(str(home)), NodeFolder(home)
            address = folder_checks.check_key(own, folder, password, real_money=real_money)
            _examine_node(own, request, machine, network, folder, address)


def _homes(report: Report, request: Request, nodes: Sequence[rpc.RpcNode]) -> list[Path]:
    home: Path | None = request.options["home"]
    if home is None and not nodes:
        report.skip("files", "the default folder depends on the chain. Give --home")
        return []
    home = home or default_home(request.role, nodes[0].connection.chain_id)
    if not request.options["replica"]:
        return [home]
    numbers = sorted(int(each.name) for each in home.glob("[0-9]*") if each.name.isdecimal())
    return [home / str(number) for number in numbers or [1]]


def _read_network(
    report: Report,
    request: Request,
    nodes: Sequence[rpc.RpcNode],
    contract: str | None,
    homes: Sequence[Path],
) -> _Network | None:
    if not nodes:
        report.skip("clock", "no RPC node answers")
        return None
    urls, fee_wei, ledgers = [each.url for each in nodes], request.options["max_fee_wei"], None
    connection = Connection(urls, answer_seconds=3 * rpc.ANSWER_SECONDS, max_fee_wei=fee_wei)
    if contract and report.passed("rpc.contract"):
        with report.checking("rpc.history"):
            ledgers = read_ledgers(connection, contract, NodeFolder(homes[0]))
    for node in nodes:
        with (own := report.about(node.name)).checking("rpc.pruning"):
            if ledgers:
                rpc.check_pruning(own, node, *next(iter(ledgers.items())))
    now = float(nodes[0].head.timestamp)
    with report.checking("clock"):
        now = rpc.check_clock(report, connection)
    return _Network(ledgers, now) if ledgers else None


def _checked_options(report: Report, request: Request) -> NodeSettings:
    """The settings that need neither the chain nor the machine. A bad one is left out."""
    options = request.options
    names = {each.name for each in fields(NodeSettings)} & options.keys()
    plain = {name: options[name] for name in names.difference(_PARSED_LATER, ["max_epsilon"])}
    plain |= {"home": Path(), "contract": "", "password": "", "memory_bytes": 0}
    settings = NodeSettings(role=request.role, **plain)
    with report.checking("options"):
        defaults.check_panel_options(options)
    if request.role is Role.TRAINER:
        with report.checking("options"):
            settings = replace(settings, datasets=defaults.parse_datasets(options["datasets"]))
        with report.checking("options"):
            check_privacy(options["max_epsilon"], options["delta"], 1)
            settings = replace(settings, max_epsilon=options["max_epsilon"])
        if warning := defaults.idle_dataset_options(options):
            cause, _, way_out = warning.partition(". ")
            report.warn("options", f"{cause}.", way_out)
    return settings


def _examine_node(
    report: Report,
    request: Request,
    machine: Machine,
    network: _Network | None,
    folder: NodeFolder,
    address: str | None,
) -> None:
    listed = listing_in(network.ledgers, address) if network else None
    settings = _as_listed(replace(machine.settings, home=folder.path), listed, request.given)
    folder_checks.check_files(report, folder, settings)
    with report.checking("disk.free"):
        folder_checks.check_disk(report, settings)
    if network is None:
        for name in ("funds", "reach", "hiring"):
            report.skip(name, "the contracts cannot be read")
        return
    contracts = list(network.ledgers)[-1]
    # A registered node's stake and rate are on the chain, so it need not be given them again.
    unset = [name for name in ("stake", *["gas_rate"] * bool(contracts.token)) if listed]
    options = request.options | {name: "0" for name in unset if name not in request.given}
    with report.checking("options"):
        amounts: Any = defaults.money_settings(
            contracts, options, play_money=contracts.has_play_money
        )
        settings = replace(settings, **amounts)
    offer = offer_of(
        settings,
        contracts.currency,
        machine.profiles,
        portable=machine.portable,
        privacy=_unspent_privacy(settings),
    )
    running = folder_checks.is_running(folder)
    subject = Subject(address, running, settings, offer, network.ledgers, network.now)
    checks: dict[str, Callable[[Report, Subject], None]] = {
        "profile.replay": check_replay,
        "funds.gas": funds.check_gas,
        "funds.ceiling": funds.check_fee_ceiling,
        "funds.stake": funds.check_stake,
        "reach.address": partial(reachability.check_own_address, options=options),
        "reach.peers": reachability.check_peers,
        "hiring.registered": hiring.check_standing,
        "hiring.listing": partial(hiring.check_listing, given=request.given),
        "hiring.jobs": partial(hiring.check_jobs, recent=request.recent_jobs),
    }
    for name, check in checks.items():
        with report.checking(name):
            check(report, subject)


def _as_listed(settings: NodeSettings, listed: Listing | None, given: set[str]) -> NodeSettings:
    """An option that was left out is taken to be what the daemon last started with."""
    if listed is None:
        return settings
    known: dict[str, Any] = {
        "max_jobs": listed.max_jobs,
        "disk_bytes": listed.disk_bytes,
        "trusted_panel": frozenset(listed.trusted_panel),
        "any_panel": listed.any_panel,
    }
    taken = {name: each for name, each in known.items() if name not in given and each is not None}
    if "memory" not in given:
        taken["memory_bytes"] = listed.hardware.memory_bytes
    return replace(settings, **taken)


def _unspent_privacy(settings: NodeSettings) -> PrivacyOffer | None:
    """For a node that has listed none yet. Finding what its files have spent would write."""
    if not (settings.datasets and has_accountant()):
        return None
    if (limit := settings.max_epsilon) is None:
        return PrivacyOffer()
    return PrivacyOffer(limit, settings.delta, dict.fromkeys(settings.datasets, limit))
