"""Counts the RPC calls of real processes: a daemon's restart, `tdml status`, and a reorg.

    python -m benchmarks.rpc_calls [--blocks 1000000]

anvil mines every block, which for a million takes many minutes and about 3 GB. Its chain id is not
one of play money, so confirmations have their default. Beyond 20,000 blocks anvil keeps only the
newest state, which allows neither confirmations nor a reorg.

A proxy without WebSocket counts each JSON-RPC call. A daemon's are counted from the start of its
process until it says that it is ready.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts, deploy
from tdml.chain.sender import Sender
from tdml.chain.upgrades import upgrade
from tdml.chain.watch import Watch
from tdml.crypto.keys import save_keystore
from tdml.protocol.terms import Role
from tdml.wallet import Wallet
from tests.chain.anvil import running_anvil
from tests.chain.counter import new_wallet
from tests.chain.proxy import Proxy
from tests.contracts.world import ADDRESS, WALLETS
from tests.node.api.live import STAKE, LiveWorld

CHAIN_ID = 11_155_111
BLOCK_SECONDS = 12
NETWORKS = ("version 2", "version 1", "both versions")
_PASSWORD = "benchmark"
_MINED_AT_ONCE = 20_000
_MOST_WITH_STATES = 20_000
"""Each state that anvil keeps has every block's hash, so mining slows as the chain grows."""


class Network(LiveWorld):
    """A deployment with a job in its first round, a trainer's folder, and a user's cache."""

    def __init__(self, rpc_url: str, kind: str, folder: Path) -> None:
        self.rpc_url, self.connection = rpc_url, Connection(rpc_url)
        self.home, self.cache, trainer = folder / "trainer", folder / "cache", new_wallet()
        for address in (*ADDRESS.values(), trainer.address):
            self.connection.request("anvil_setBalance", [address, hex(10**22)])
        save_keystore(self.home / "keystore.json", trainer, _PASSWORD)
        owner = Sender(self.connection, WALLETS["owner"])
        self.turn_to(deploy(owner, version=2 if kind == "version 2" else 1, min_timeout=60))
        if kind == "both versions":
            self.turn_to(upgrade(self.owner, min_timeout=60).address)
        self.start_job(validator_bond=STAKE)

    @contextlib.contextmanager
    def trainer(self, rpc_url: str, *options: str) -> Iterator[None]:
        """Runs `tdml-node trainer`, and yields once it is ready."""
        command = [sys.executable, "-m", "tdml_node.cli", "trainer", "--home", str(self.home)]
        command += ["--memory", "1GiB", "--stake", "1ETH", *options]
        piped = {"stderr": subprocess.PIPE, "text": True, "env": self._environment(rpc_url)}
        with subprocess.Popen(command, **piped) as process:
            try:
                lines = []
                for line in process.stderr:
                    if " is ready" in line:
                        break
                    lines.append(line)
                else:
                    raise RuntimeError(f"The trainer did not start:\n{''.join(lines)}")
                yield
            finally:
                process.terminate()
                process.communicate()

    def restart_calls(self, *options: str) -> Counter[str]:
        with Proxy(self.rpc_url, websocket="closed") as proxy, self.trainer(proxy.url, *options):
            return Counter(proxy.methods)

    def status_calls(self, *arguments: str) -> Counter[str]:
        with Proxy(self.rpc_url, websocket="closed") as proxy:
            command = [sys.executable, "-m", "tdml_client.cli", "status", *arguments]
            environment = self._environment(proxy.url)
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
            return Counter(proxy.methods)

    def reorg_calls(self) -> Counter[str]:
        """From the reorg of a block that has a log until the ledger shows that the log is gone."""
        with Proxy(self.rpc_url, websocket="closed") as proxy:
            connection, node = Connection(proxy.url), self._newcomer()
            contracts = Contracts(connection, self.reader.address)
            with Watch(connection, contracts, 0, self.home / "chain") as watch:
                sender = Sender(self.connection, node)
                own = Contracts(self.connection, contracts.address, sender)
                watch.catch_up(own.register(Role.TRAINER, b"").block)
                proxy.methods.clear()
                self.connection.request("anvil_reorg", [1, []])
                watch.wait(lambda: node.address not in watch.ledger.nodes)
                return Counter(proxy.methods)

    def _newcomer(self) -> Wallet:
        wallet = new_wallet()
        self.connection.request("anvil_setBalance", [wallet.address, hex(10**20)])
        return wallet

    def _environment(self, rpc_url: str) -> dict[str, str]:
        where = {"TDML_RPC_URL": rpc_url, "TDML_CONTRACT": self.reader.address}
        return os.environ | where | {"TDML_PASSWORD": _PASSWORD, "TDML_CACHE_DIR": str(self.cache)}


@contextlib.contextmanager
def long_chain(blocks: int) -> Iterator[str]:
    """Yields the URL of a chain that is old enough for `blocks` more."""
    began = str(int(time.time()) - blocks * BLOCK_SECONDS)
    options = ["--chain-id", str(CHAIN_ID), "--timestamp", began, "--prune-history"]
    options += ["64"] * (blocks <= _MOST_WITH_STATES)
    with running_anvil("--accounts", "1", *options) as url:
        yield url


def mine(rpc_url: str, blocks: int) -> None:
    connection = Connection(rpc_url, answer_seconds=600)
    for done in range(0, blocks, _MINED_AT_ONCE):
        count = min(_MINED_AT_ONCE, blocks - done)
        connection.request("anvil_mine", [hex(count), hex(BLOCK_SECONDS)])


def show(network: str, case: str, calls: Counter[str]) -> None:
    methods = ", ".join(f"{count} {method}" for method, count in calls.most_common())
    print(f"{network:14} {case:34} {calls.total():4}  {methods}", flush=True)


def measure_restarts(blocks: int, kinds: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, long_chain(blocks) as url:
        networks = {kind: Network(url, kind, Path(folder, kind)) for kind in kinds}
        for network in networks.values():
            # It registers, and blocks come only with transactions here.
            with network.trainer(url, "--confirmations", "0"):
                network.status_calls("--confirmations", "0")
        mine(url, blocks)
        has_states = blocks <= _MOST_WITH_STATES
        given = () if has_states else ("--confirmations", "0")
        for kind, network in networks.items():
            show(kind, f"restart, away for {blocks:,} blocks", network.restart_calls(*given))
            show(kind, "status, away as long", network.status_calls(*given))
            mine(url, 10)
            show(kind, "restart, 10 blocks later", network.restart_calls(*given))
            show(kind, "status JOB", network.status_calls("1", *given))
            if has_states:
                show(kind, "reorg of one block", network.reorg_calls())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--blocks", type=int, default=_MOST_WITH_STATES)
    parser.add_argument("--network", choices=NETWORKS, action="append")
    given = parser.parse_args()
    measure_restarts(given.blocks, given.network or list(NETWORKS))


if __name__ == "__main__":
    main()
