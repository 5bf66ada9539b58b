"""`tdml-node trainer`, `server` and `validator`."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from tdml.commandline import ADDRESSES, BYTES, SECONDS, WEI, contract_option, option, rpc_url_option
from tdml.errors import TdmlError
from tdml.units import format_bytes, format_wei
from tdml_node.cli.passwords import password_for, password_option
from tdml_node.cli.running import (
    confirmations_option,
    default_home,
    home_option,
    service,
    take_replica,
)

if TYPE_CHECKING:
    from tdml_node.node import Node
    from tdml_node.settings import NodeSettings

_MAX_DEFAULT_THREADS = 8
"""A validator replays with the trainer's thread count, on whatever cores it has itself."""
_LEAST_MEMORY_BYTES = 2**20

_log = logging.getLogger(__name__)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _together(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_node_options = _together(
    rpc_url_option,
    contract_option,
    home_option,
    option("--replica", is_flag=True, help="Use the first free numbered folder inside --home."),
    password_option,
    option(
        "--stake",
        type=WEI,
        help="Restored at each start; by default 1 ether, or plenty of play money.",
    ),
    option("--min-wage", type=WEI, default="0", help="The least that a round must pay."),
    option("--disk", "disk_bytes", type=BYTES, default="100 GiB", help="The most that it stores."),
    option("--store", help="A folder or s3://bucket/prefix for blobs; by default in --home."),
    confirmations_option,
    option("--metrics", metavar="HOST:PORT", help="Serve /metrics and /healthz there."),
    option("--adversary", metavar="NAME", help="Misbehave on purpose. For dev chains only."),
)
_seat_options = _together(
    option("--max-jobs", type=click.IntRange(min=1), default=1, help="Seats held at once."),
    option(
        "--trusted-panel",
        type=ADDRESSES,
        default="",
        help="Take only jobs whose panel has a majority of these validators, comma-separated.",
    ),
)
_compute_options = _together(
    option("--device", default="auto", help="cpu, cuda or cuda:N; auto takes CUDA if present."),
    option("--memory", type=BYTES, help="For each worker; by default a share of what there is."),
    option("--threads", type=click.IntRange(1, 256), help="For each worker; by default a share."),
)
_listener_options = _together(
    option("--bind", metavar="HOST[:PORT]", help="Where to listen; by default as advertised."),
    option("--advertise", metavar="HOST[:PORT]", help="What others dial; by default loopback."),
)


@click.command()
@_node_options
@_seat_options
@_compute_options
@option(
    "--gflops",
    type=click.FloatRange(0, 1e9, min_open=True),
    help="The speed that it declares; by default a figure for its kind of device.",
)
@option(
    "--dataset",
    "datasets",
    metavar="NAME=FILE",
    multiple=True,
    help="Offer a safetensors file to federated jobs.",
)
@option(
    "--dataset-clients",
    type=ADDRESSES,
    default="",
    help="Who may train on those files, comma-separated; by default anyone.",
)
@option(
    "--parallelism",
    type=click.Choice(["data", "tensor"]),
    default="data",
    help="How to spread a stage over the ranks, under torchrun.",
)
@service
def trainer(datasets: tuple[str, ...], **options: Any) -> None:
    """Train stages of other people's models for a wage. It needs no open port.

    Under torchrun, all the ranks together are one trainer.
    """
    offered = {
        name: Path(file).expanduser() for name, _, file in (d.partition("=") for d in datasets)
    }
    if not all(offered) or not all(path.name for path in offered.values()):
        raise TdmlError("Write --dataset as NAME=FILE, such as scans=/data/scans.safetensors.")
    launched = "TORCHELASTIC_RUN_ID" in os.environ
    ranks, rank = (int(os.environ[name]) for name in ("WORLD_SIZE", "RANK")) if launched else (1, 0)
    if ranks > 1 and options["max_jobs"] > 1:
        raise TdmlError("A trainer under torchrun takes one seat at a time. Leave out --max-jobs.")
    if rank == 0:
        return _run("trainer", datasets=offered, ranks=ranks, **options)
    settings = _rank_settings(ranks, **options)
    from tdml_node.daemons import run_rank

    return run_rank(settings, rank)


@click.command()
@_node_options
@_seat_options
@option(
    "--memory", type=BYTES, help="For a job in gradient mode; by default half of what there is."
)
@_listener_options
@service
def server(**options: Any) -> None:
    """Run pipelines for a wage: hire their trainers, and relay between them."""
    _run("server", device="cpu", threads=1, **options)


@click.command()
@_node_options
@_compute_options
@option("--workers", type=click.IntRange(min=1), help="Scores and replays computed at once.")
@option(
    "--retention",
    "retention_seconds",
    type=SECONDS,
    default="7d",
    help="How long a settled job's model stays available.",
)
@_listener_options
@service
def validator(workers: int | None, **options: Any) -> None:
    """Hold jobs, audit their rounds and hear appeals, for a fee."""
    from tdml_node import hardware

    _run("validator", workers=workers or min(4, hardware.cores()), **options)


def _run(role: str, adversary: str | None, **options: Any) -> None:
    settings = settings_for(role, adversary, **options)
    from tdml_node.daemons import run_daemon

    run_daemon(settings, _announce, adversary)


def settings_for(
    role: str,
    adversary: str | None,
    *,
    rpc_url: str,
    home: Path | None,
    replica: bool,
    password_file: Path | None,
    stake: int | None,
    device: str,
    memory: int | None,
    threads: int | None,
    **options: Any,
) -> "NodeSettings":
    """Fill in the defaults, and refuse what cannot work before any money moves."""
    from tdml.chain.connection import Connection
    from tdml.chain.contracts import Contracts
    from tdml.chain.discovery import has_play_money
    from tdml.protocol.terms import Role
    from tdml_node.endpoints import choose_bind, require_free
    from tdml_node.folder import NodeFolder
    from tdml_node.settings import DEV_STAKE, ETHER, NodeSettings

    connection = Connection(rpc_url)
    play_money = has_play_money(connection)
    Contracts(connection, options["contract"])  # a wrong address should not wait for PyTorch
    if adversary and not play_money:
        raise TdmlError(f"An adversary would lose real stake on chain {connection.chain_id}.")
    if "bind" in options:
        if not (play_money or options["bind"] or options["advertise"]):
            raise TdmlError(f"Others must dial a {role}. Give --advertise with its host and port.")
        options["bind"] = choose_bind(options["bind"], options["advertise"])
        require_free(options["bind"], "--bind")
    home = home or default_home(connection.chain_id, role)
    home = take_replica(home) if replica else home
    password = password_for(NodeFolder(home).keystore, password_file, play_money=play_money)
    share = _share(device, options.get("workers") or options["max_jobs"])
    if memory is not None and not _LEAST_MEMORY_BYTES <= memory <= share.most_bytes:
        raise TdmlError(
            f"--memory is {format_bytes(memory)}, and must be from 1 MiB to the "
            f"{format_bytes(share.most_bytes)} that {share.device} has here. Write it like '2 GiB'."
        )
    return NodeSettings(
        role=Role(role),
        home=home,
        rpc_url=rpc_url,
        password=password,
        stake=(DEV_STAKE if play_money else ETHER) if stake is None else stake,
        device=share.device,
        memory_bytes=memory or share.memory_bytes,
        threads=threads or share.threads,
        **options,
    )


def _rank_settings(
    ranks: int, *, device: str, memory: int | None, parallelism: Any, **_: Any
) -> "NodeSettings":
    """A rank above 0 only computes: it has no folder, no key and no chain."""
    from tdml.protocol.terms import Role
    from tdml_node.settings import NodeSettings

    share = _share(device, 1)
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


def _share(device: str, workers: int) -> _Share:
    """One worker's part of the machine."""
    from tdml_node import hardware

    device = device.strip().lower()
    if device not in ("auto", "cpu", "cuda") and not device.removeprefix("cuda:").isdecimal():
        raise TdmlError(f"--device cannot be {device!r}. Give auto, cpu, cuda or cuda:N.")
    if device != "cpu":
        card = "cuda" if device in ("auto", "cuda") else f"cuda:{device.removeprefix('cuda:')}"
        if free_bytes := hardware.free_card_bytes(card):
            return _Share(card, free_bytes, free_bytes * 9 // 10 // workers, 1)
        if device != "auto":
            raise TdmlError(f"PyTorch finds no {card} device here. Use --device cpu.")
    total_bytes = hardware.memory_bytes()
    workers *= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = min(max(1, hardware.cores() // workers), _MAX_DEFAULT_THREADS)
    return _Share("cpu", total_bytes, total_bytes // 2 // workers, threads)


def _announce(node: "Node") -> None:
    from tdml.protocol.notices import listing_of

    settings, state = node.settings, node.watch.ledger.nodes[node.address]
    facts = [f"stake {format_wei(state.stake)}", f"folder {settings.home}"]
    if settings.role != "server":
        memory = format_bytes(settings.memory_bytes)
        facts.append(f"{settings.device} with {memory} and {settings.threads} thread(s) a worker")
    if (listing := listing_of(state)) and listing.endpoint:
        facts.append(f"dialled at {listing.endpoint}")
    _log.info("The %s %s is ready: %s.", settings.role, node.address, "; ".join(facts))
