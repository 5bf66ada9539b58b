"""`tdml-node up`, `chain` and `api`."""

import contextlib
import json
import logging
import math
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import psutil

from tdml.cli.options import (
    confirmations_option,
    contract_option,
    json_option,
    option,
    rpc_url_option,
)
from tdml.core import TdmlError
from tdml_node.cli.running import default_home, home_option, service

if TYPE_CHECKING:
    from tdml_node.localnet.network import Network

_PORT = click.IntRange(0, 65535)
_COUNT = click.IntRange(min=0)

_host_option = option("--host", default="127.0.0.1", help="The address to listen on.")
_chain_port_option = option("--chain-port", type=_PORT, default=8545, help="0 for any free one.")
_api_port_option = option("--api-port", type=_PORT, default=8000, help="0 for any free one.")

_log = logging.getLogger(__name__)


@click.command()
@option("--servers", type=_COUNT, default=4)
@option("--trainers", type=_COUNT, default=4)
@option("--validators", type=_COUNT, default=1)
@option("--adversary", "adversaries", metavar="NAME", multiple=True, help="Turn a node hostile.")
@option("--device", default="cpu", help="Where validators and trainers compute: cpu or cuda.")
@home_option
@_chain_port_option
@_api_port_option
@json_option
@service
def up(home: Path | None, as_json: bool, **options: Any) -> None:
    """Run a whole test network on this machine, until Ctrl-C."""
    from tdml_node.localnet.network import Network

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        # TDML_DEVICE is also the daemons', for which it can be auto.
        device = options.pop("device").strip().lower().replace("auto", "cpu")
        network = Network(home=home or default_home("network"), device=device, **options)
        stack.callback(network.close)
        from tdml_node.runtime.endpoints import require_free  # beside the fork servers' imports

        require_free(f"127.0.0.1:{options['chain_port']}", "--chain-port")
        require_free(f"127.0.0.1:{options['api_port']}", "--api-port")
        count = options["servers"] + options["trainers"] + options["validators"]
        _log.info("Starting a chain, %d nodes and the API.", count)
        stack.enter_context(network)
        click.echo(_as_json(network) if as_json else _directions(network))
        _watch_over(network)


def _directions(network: "Network") -> str:
    return (
        "The network is up. To use it from another terminal:\n\n"
        f"  export TDML_RPC_URL={network.rpc_url}\n"
        f"  export TDML_CONTRACT={network._first_contract}\n"
        "  tdml submit job.py\n\n"
        f"Dashboard: {network.api_url}\n"
        f"Keys, logs and the chain: {network.home}\n"
        "Ctrl-C stops it."
    )


def _as_json(network: "Network") -> str:
    nodes = [
        {"role": node.role, "address": node.address, "pid": node.pid, "adversary": node.adversary}
        for node in network.nodes
    ]
    urls = {"rpc_url": network.rpc_url, "api_url": network.api_url}
    facts = {"contract": network._first_contract, "home": str(network.home), "nodes": nodes}
    return json.dumps(urls | facts)


def _watch_over(network: "Network") -> None:
    """A lost node is the protocol's business, and may be an experiment. A lost chain is the end."""
    running = list(network.nodes)
    while True:
        time.sleep(0.5)
        for node in [node for node in running if not psutil.pid_exists(node.pid)]:
            news = f"The {node.home.name} process has ended. Its log is {node.home / 'log'}."
            if node.role == "chain":
                raise TdmlError(news)
            _log.warning("%s", news)
            running.remove(node)


@click.command()
@home_option
@_host_option
@_chain_port_option
@service
def chain(home: Path | None, host: str, chain_port: int) -> None:
    """Run a dev chain: durable, on one machine, with play money for whoever can reach it."""
    from tdml_node import devchain
    from tdml_node.runtime.folder import NodeFolder

    folder = NodeFolder(home or default_home("devchain"))
    folder.claim("chain")

    def ready(url: str) -> None:
        _log.info("The dev chain is at %s and is kept in %s", url, folder.path)

    devchain.serve(folder.path, host, chain_port, ready)


@click.command()
@rpc_url_option
@contract_option
@home_option
@_host_option
@_api_port_option
@confirmations_option
@service
def api(
    rpc_url: str,
    contract: str,
    home: Path | None,
    host: str,
    api_port: int,
    confirmations: int | None,
) -> None:
    """Serve the read-only REST API and the dashboard. It holds no key."""
    from tdml.chain.connection import Connection
    from tdml.chain.jsonrpc.provider import waiting_out_rate_limits
    from tdml_node.api import serve

    def ready(url: str) -> None:
        _log.info("The dashboard is at %s and the API under /v1.", url)

    with waiting_out_rate_limits(math.inf):
        home = home or default_home("api", Connection(rpc_url).chain_id)
    serve(rpc_url, contract, home, host, api_port, ready, confirmations=confirmations)
