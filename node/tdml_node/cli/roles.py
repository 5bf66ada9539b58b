"""`tdml-node trainer`, `server` and `validator`."""

import logging
import math
import os
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from tdml.cli.options import (
    ADDRESSES,
    AMOUNT,
    BYTES,
    HOSTS,
    SECONDS,
    confirmations_option,
    contract_option,
    max_fee_option,
    option,
    rpc_url_option,
)
from tdml.cli.passwords import password_option
from tdml.core import TdmlError
from tdml.core.units import format_bytes
from tdml_node.cli.defaults import (
    default_workers,
    idle_dataset_options,
    parse_datasets,
    rank_settings,
    settings_for,
)
from tdml_node.cli.privacy import delta_option, folder_option
from tdml_node.cli.running import home_option, service, spawn_fork_server

if TYPE_CHECKING:
    from tdml_node.runtime.node import Node

_log = logging.getLogger(__name__)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, each: each(inner), reversed(decorators), command)


_node_options = _together(
    rpc_url_option,
    contract_option,
    max_fee_option,
    home_option,
    option("--replica", is_flag=True, help="Use the first free numbered folder inside --home."),
    password_option,
    option(
        "--stake",
        type=AMOUNT,
        help="Restored at each start; by default 1 ether, or plenty of play money.",
    ),
    option(
        "--price",
        type=AMOUNT,
        help="For a petaFLOP of work, beside gas; by default 0.001 ether, or 1 token.",
    ),
    option(
        "--gas-rate", type=AMOUNT, help="Where pay is in a token: what an ether is worth in it."
    ),
    option("--min-wage", type=AMOUNT, default="0", help="The least that a round must pay."),
    option(
        "--trusted-panel",
        type=ADDRESSES,
        default="",
        help="Take only a panel, or a pool, with a majority of these, comma-separated.",
    ),
    option("--any-panel", is_flag=True, help="Take any panel that a client names, or none."),
    option("--disk", "disk_bytes", type=BYTES, default="100 GiB", help="The most that it stores."),
    option("--store", help="A folder or s3://bucket/prefix for blobs; by default in --home."),
    option(
        "--presigned-urls/--no-presigned-urls",
        default=True,
        help="Move blobs straight to and from a validator's bucket.",
    ),
    option(
        "--trusted-buckets",
        type=HOSTS,
        default="",
        help="Buckets to use although they are private or lack TLS, as HOST:PORT,...",
    ),
    confirmations_option,
    option("--metrics", metavar="HOST:PORT", help="Serve /metrics and /healthz there."),
    option("--adversary", metavar="NAME", help="Misbehave on purpose. For dev chains only."),
)
_seat_options = _together(
    option("--max-jobs", type=click.IntRange(min=1), default=1, help="Seats held at once."),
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
    "--max-epsilon",
    type=float,
    help="Take only private jobs on those files, up to this epsilon for each over all jobs.",
)
@delta_option
@folder_option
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
    offered = parse_datasets(datasets)
    launched = "TORCHELASTIC_RUN_ID" in os.environ
    ranks, rank = (int(os.environ[name]) for name in ("WORLD_SIZE", "RANK")) if launched else (1, 0)
    if ranks > 1 and options["max_jobs"] > 1:
        raise TdmlError("A trainer under torchrun takes one seat at a time. Leave out --max-jobs.")
    check_privacy(options["max_epsilon"], options["delta"], ranks)
    if rank == 0:
        if warning := idle_dataset_options(options | {"datasets": offered}):
            _log.warning("%s", warning)
        return _run("trainer", datasets=offered, ranks=ranks, **options)
    forks = spawn_fork_server()
    settings = rank_settings(forks, ranks, **options)
    from tdml_node.workers.distributed import serve_rank

    return serve_rank(forks, settings, rank)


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
    "--executor",
    metavar="ray://HOST:PORT",
    help="Compute on a Ray cluster of your own, with up to --workers on each node or card.",
)
@option(
    "--retention",
    "retention_seconds",
    type=SECONDS,
    default="7d",
    help="How long a settled job's model stays available.",
)
@option("--panels/--no-panels", default=True, help="Offer to be drawn for panels, for a bond.")
@_listener_options
@service
def validator(workers: int | None, **options: Any) -> None:
    """Hold jobs, audit their rounds and hear appeals, for a fee."""
    _run("validator", workers=workers or default_workers(), **options)


def check_privacy(max_epsilon: float | None, delta: float, ranks: int) -> None:
    from tdml.privacy.accounting import require_accountant
    from tdml_node.settings import check_privacy_limit

    check_privacy_limit(max_epsilon, delta, ranks)
    if max_epsilon is not None:
        require_accountant()


def _run(role: str, adversary: str | None, **options: Any) -> None:
    # A server computes in gradient mode only, and a validator with a cluster never does.
    forks = spawn_fork_server(lazy=role == "server" or bool(options.get("executor")))
    from tdml.chain.jsonrpc.provider import waiting_out_rate_limits

    with waiting_out_rate_limits(math.inf):
        settings, known = settings_for(forks, role, adversary, **options)
    from tdml_node.daemons import run_daemon
    from tdml_node.localnet.entrypoints import hostile

    run_daemon(settings, forks, _announce, hostile(adversary) if adversary else None, known)


def _announce(node: "Node") -> None:
    from tdml.protocol.metadata import listing_of

    settings, state = node.settings, node.watch.ledger.nodes[node.address]
    facts = [f"stake {node.contracts.currency.format(state.stake)}", f"folder {settings.home}"]
    if settings.executor:
        facts.append(f"{node.host.executor.workers} worker(s) on {settings.executor}")
    if settings.role != "server":
        memory = format_bytes(settings.memory_bytes)
        facts.append(f"{settings.device} with {memory} and {settings.threads} thread(s) a worker")
    if (listing := listing_of(state)) and listing.price:
        facts.append(f"{node.contracts.currency.format(listing.price.per_petaflop)} a petaFLOP")
    if listing and listing.endpoint:
        facts.append(f"dialled at {listing.endpoint}")
    _log.info("The %s %s is ready: %s.", settings.role, node.address, "; ".join(facts))
