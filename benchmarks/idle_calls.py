"""Counts the RPC calls of idle daemons, and scales them to a day.

    python -m benchmarks.idle_calls [--seconds 600]

A trainer, a server, a validator and the API run as real processes, each behind a proxy of its own
that has no WebSocket. anvil's chain id is not one of play money. A busy network has two
deployments, and in every few seconds someone else's transaction in each.
"""

import argparse
import contextlib
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.rpc_calls import CHAIN_ID, Network
from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.crypto.keys import save_keystore
from tdml.protocol.terms import Role
from tdml_node.localnet.network import DAEMON_PRELOAD, LocalNode
from tdml_node.settings import NodeSettings
from tdml_node.workers.forkserver import ForkServer
from tests.chain.anvil import running_anvil
from tests.chain.counter import new_wallet
from tests.chain.proxy import Proxy

_PASSWORD = "benchmark"
_BUSY_SECONDS = 3.0
_SETTLING_SECONDS = 20.0
_DAY_SECONDS = 24 * 3600


def start(forks: ForkServer, network: Network, name: str, home: Path, url: str) -> LocalNode:
    contract = network.reader.address
    if name == "api":
        return LocalNode(forks, name, home, None, home, 0, url, contract)
    save_keystore(home / "keystore.json", wallet := new_wallet(), _PASSWORD)
    network.connection.request("anvil_setBalance", [wallet.address, hex(10**20)])
    where = {"home": home, "rpc_url": url, "contract": contract, "password": _PASSWORD}
    settings = NodeSettings(role=Role(name), memory_bytes=1 << 30, stake=10**18, **where)
    return LocalNode(forks, name, home, None, settings, None)


@contextlib.contextmanager
def hurried(url: str) -> Iterator[None]:
    """Mines whatever is pending at once, since setting a network up takes dozens of blocks."""

    def mine() -> None:
        while not done.wait(0.05):
            if int(connection.request("txpool_status")["pending"], 16):
                connection.request("evm_mine")

    connection, done = Connection(url), threading.Event()
    with ThreadPoolExecutor() as threads:
        threads.submit(mine)
        try:
            yield
        finally:
            done.set()


def keep_busy(network: Network, stopped: threading.Event) -> None:
    old = Contracts(network.connection, network.reader.previous, network.stranger.sender)
    while not stopped.wait(_BUSY_SECONDS):
        network.validator.announce(1, "Still here.")
        old.register(Role.TRAINER, b"", 1)


def measure(forks: ForkServer, block_seconds: float, busy: bool, seconds: float) -> list[str]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = "--chain-id", str(CHAIN_ID), "--accounts", "1", "--block-time", str(block_seconds)
        url = stack.enter_context(running_anvil(*options))
        with hurried(url):
            network = Network(url, "both versions" if busy else "version 2", folder / "network")
        proxies = {
            name: stack.enter_context(Proxy(url, websocket="closed"))
            for name in ("trainer", "server", "validator", "api")
        }
        nodes = [start(forks, network, n, folder / n, each.url) for n, each in proxies.items()]
        for node in nodes:
            stack.callback(node._child.stop)
        for node in nodes:
            node._ready()
        stopped = threading.Event()
        others = stack.enter_context(ThreadPoolExecutor())
        traffic = others.submit(keep_busy, network, stopped) if busy else others.submit(int)
        stack.callback(stopped.set)
        time.sleep(_SETTLING_SECONDS)
        for proxy in proxies.values():
            proxy.methods.clear()
        time.sleep(seconds)
        counts = {name: Counter(proxy.methods) for name, proxy in proxies.items()}
        stopped.set()
        traffic.result()
    case = f"{block_seconds:4g} s blocks, {'busy ' if busy else 'quiet'}"
    return [
        f"{case} {name:9} {calls.total() * _DAY_SECONDS / seconds:7,.0f} a day  {dict(calls)}"
        for name, calls in counts.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--block-seconds", type=float, nargs="+", default=[12, 2, 0.25])
    given = parser.parse_args()
    cases = [(each, busy) for each in given.block_seconds for busy in (False, True)]
    forks = ForkServer.spawn(*DAEMON_PRELOAD)
    with contextlib.closing(forks), ThreadPoolExecutor(len(cases)) as threads:
        for lines in threads.map(lambda case: measure(forks, *case, given.seconds), cases):
            print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
