"""A node's settings, from its options and from the machine that it finds itself on."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tdml.core import TdmlError
from tdml.core.units import format_bytes
from tdml_node.cli.keys import password_for
from tdml_node.cli.running import default_home, take_replica
from tdml_node.cli.transactions import parse_money
from tdml_node.workers import hardware
from tdml_node.workers.forkserver import ForkServer

if TYPE_CHECKING:
    from tdml.chain.contracts import Contracts
    from tdml_node.runtime.known_chain import KnownChain
    from tdml_node.settings import NodeSettings

_MAX_DEFAULT_THREADS = 8
"""A validator replays with the trainer's thread count, on whatever cores it has itself."""
_LEAST_MEMORY_BYTES = 2**20
_ADVERSARY_PRICE_SCALE = 0.1
"""It is there to be hired, so it asks less."""


def settings_for(
    forks: ForkServer,
    role: str,
    adversary: str | None,
    *,
    rpc_url: str,
    home: Path | None,
    replica: bool,
    password_file: Path | None,
    device: str,
    memory: int | None,
    threads: int | None,
    **options: Any,
) -> tuple["NodeSettings", "KnownChain"]:
    """Fill in the defaults, and refuse what cannot work before any money moves."""
    from tdml.chain.connection import Connection
    from tdml.chain.contracts import Contracts
    from tdml.chain.dev import has_play_money
    from tdml.chain.disk.known_deployments import recall_deployments
    from tdml.protocol.terms import Role
    from tdml_node.runtime.endpoints import require_free
    from tdml_node.runtime.folder import NodeFolder
    from tdml_node.runtime.known_chain import KnownChain
    from tdml_node.settings import NodeSettings
    from tdml_node.workers.ray.connection import parse_address

    if options.get("executor"):
        parse_address(options["executor"])
    connection = Connection(rpc_url, max_fee_wei=options["max_fee_wei"])
    play_money = has_play_money(connection)
    home = home or default_home(role, connection.chain_id)
    home = take_replica(home) if replica else home
    # A wrong contract should not wait for PyTorch.
    known = recall_deployments(connection, options["contract"], NodeFolder(home).chain)
    contracts = known[-1] if known else Contracts(connection, options["contract"])
    options |= money_settings(contracts, options, play_money=play_money)
    check_panel_options(options)
    if adversary and not play_money:
        raise TdmlError(f"An adversary would lose real stake on chain {connection.chain_id}.")
    if "bind" in options:
        options["bind"] = bind_for(role, options, play_money=play_money)
        require_free(options["bind"], "--bind")
    password = password_for(NodeFolder(home).keystore, password_file, play_money=play_money)
    settings = NodeSettings(
        role=Role(role),
        home=home,
        rpc_url=rpc_url,
        password=password,
        price_scale=_ADVERSARY_PRICE_SCALE if adversary else 1.0,
        **machine_settings(forks, device, memory, threads, options),
        **options,
    )
    return settings, KnownChain(connection, known)


def check_panel_options(options: dict[str, Any]) -> None:
    if options["any_panel"] and options["trusted_panel"]:
        raise TdmlError("Give --any-panel or --trusted-panel, and not both.")


def bind_for(role: str, options: dict[str, Any], *, play_money: bool) -> str:
    from tdml_node.runtime.endpoints import choose_bind

    if not (play_money or options["bind"] or options["advertise"]):
        raise TdmlError(f"Others must dial a {role}. Give --advertise with its host and port.")
    return choose_bind(options["bind"], options["advertise"])


def machine_settings(
    forks: ForkServer, device: str, memory: int | None, threads: int | None, options: dict[str, Any]
) -> dict[str, Any]:
    workers = options.get("workers") or options["max_jobs"]
    if options.get("executor"):
        share = _share_on_ray(forks, device, workers, memory)
    else:
        share = _share(forks, device, workers)
    if memory is not None and not _LEAST_MEMORY_BYTES <= memory <= share.most_bytes:
        raise TdmlError(
            f"--memory is {format_bytes(memory)}, and must be from 1 MiB to the "
            f"{format_bytes(share.most_bytes)} that {share.device} has here. Write it like '2 GiB'."
        )
    return {
        "device": share.device,
        "memory_bytes": memory or share.memory_bytes,
        "threads": threads or share.threads,
    }


def parse_datasets(datasets: Iterable[str]) -> dict[str, Path]:
    offered = {
        name: Path(file).expanduser() for name, _, file in (d.partition("=") for d in datasets)
    }
    if not all(offered) or not all(path.name for path in offered.values()):
        raise TdmlError("Write --dataset as NAME=FILE, such as scans=/data/scans.safetensors.")
    return offered


def idle_dataset_options(options: dict[str, Any]) -> str | None:
    """A warning, if an option guards datasets and the trainer offers none."""
    guards = {"--max-epsilon": "max_epsilon", "--dataset-clients": "dataset_clients"}
    given = [flag for flag, name in guards.items() if options.get(name)]
    if not given or options.get("datasets"):
        return None
    return (
        f"Without --dataset, {' and '.join(given)} {'has' if len(given) == 1 else 'have'} no "
        "effect: the trainer offers no rows of its own, and takes ordinary jobs. "
        "Give --dataset NAME=FILE."
    )


def default_workers() -> int:
    return min(4, hardware.cores())


def money_settings(
    contracts: "Contracts", options: dict[str, Any], *, play_money: bool
) -> dict[str, int | None]:
    from tdml_node.settings import DEV_STAKE, ETHER

    currency, amounts = contracts.currency, dict[str, int | None]()
    for name in ("stake", "price", "gas_rate", "min_wage"):
        flag, text = f"--{name.replace('_', '-')}", options[name]
        amounts[name] = None if text is None else parse_money(currency, text, flag)
    if contracts.token is None:
        if amounts["gas_rate"] is not None:
            raise TdmlError(
                "This network pays in ether, so gas needs no rate. Leave --gas-rate out."
            )
        if amounts["stake"] is None:
            amounts["stake"] = DEV_STAKE if play_money else ETHER
    elif amounts["stake"] is None:
        raise TdmlError(
            f"This network pays in {currency.symbol}. "
            f"Give --stake, such as '500 {currency.symbol}'."
        )
    elif amounts["gas_rate"] is None and not play_money:
        raise TdmlError(
            f"This network pays in {currency.symbol}, and gas costs ether. Give --gas-rate with "
            f"what an ether is worth, such as '3000 {currency.symbol}', or 0 to leave gas out."
        )
    return amounts


def rank_settings(
    forks: ForkServer, ranks: int, *, device: str, memory: int | None, parallelism: Any, **_: Any
) -> "NodeSettings":
    """A rank above 0 only computes: it has no folder, no key and no chain."""
    from tdml.protocol.terms import Role
    from tdml_node.settings import NodeSettings

    share = _share(forks, device, 1)
    return NodeSettings(
        role=Role.TRAINER,
        home=Path(),
        rpc_url="",
        contract="",
        password="",
        device=share.device,
        memory_bytes=memory or share.memory_bytes,
        ranks=ranks,
        parallelism=parallelism,
    )


class _Share(NamedTuple):
    device: str
    most_bytes: int
    memory_bytes: int
    threads: int


def _share_on_ray(forks: ForkServer, device: str, workers: int, memory: int | None) -> _Share:
    """By default a node is taken to be like this machine. One that is too small says so later."""
    device = device.strip().lower()
    if device not in ("auto", "cpu", "cuda"):
        raise TdmlError("With --executor, Ray chooses the cards. Give --device cpu or cuda.")
    if device == "cuda" and memory is None:
        raise TdmlError("With --executor and --device cuda, give --memory for each worker.")
    share = _share(forks, "cpu", workers)
    share = share._replace(most_bytes=max(share.most_bytes, memory or 0))
    return share._replace(device="cuda", threads=1) if device == "cuda" else share


def _share(forks: ForkServer, device: str, workers: int) -> _Share:
    """One worker's part of the machine."""
    device = device.strip().lower()
    if device not in ("auto", "cpu", "cuda") and not device.removeprefix("cuda:").isdecimal():
        raise TdmlError(f"--device cannot be {device!r}. Give auto, cpu, cuda or cuda:N.")
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device != "cpu":
        card = "cuda" if device in ("auto", "cuda") else f"cuda:{device.removeprefix('cuda:')}"
        if ranks > 1 and card != "cuda":
            raise TdmlError(
                f"--device {card} would put {ranks} ranks on one card, and each needs its own. "
                "Give --device cuda, and choose the cards with CUDA_VISIBLE_DEVICES."
            )
        # All ranks ask about the last card, so that all choose the same kind of device.
        asked = card if ranks == 1 else f"cuda:{ranks - 1}"
        if free_bytes := hardware.free_card_bytes(forks, asked):
            return _Share(card, free_bytes, free_bytes * 9 // 10 // workers, 1)
        if device != "auto":
            need = f", and {ranks} ranks need a card each" if ranks > 1 else ""
            raise TdmlError(
                f"PyTorch finds no {asked} device here that it can use{need}. Use --device cpu."
            )
    total_bytes = hardware.memory_bytes()
    workers *= ranks
    threads = min(max(1, hardware.cores() // workers), _MAX_DEFAULT_THREADS)
    return _Share("cpu", total_bytes, total_bytes // 2 // workers, threads)
