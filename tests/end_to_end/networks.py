"""Local networks for tests. They share one fork server, so each starts in about a second."""

import atexit
from functools import cache, cached_property

from tdml.chain.connection import Connection
from tdml.chain.dev import dev_wallet, fund
from tdml_client import LocalNetwork
from tdml_node.localnet.network import DAEMON_PRELOAD
from tdml_node.workers.forkserver import ForkServer
from tests.chain.anvil import running_anvil


@cache
def shared_fork_server():
    forks = ForkServer.spawn("tdml_node.devchain", *DAEMON_PRELOAD)
    atexit.register(forks.close)
    return forks


class QuickNetwork(LocalNetwork):
    on_anvil = False
    """Set by `pytest --anvil`. The dev chain's process then stands idle."""

    @cached_property
    def _anvil_url(self):
        url = self._cleanup.enter_context(running_anvil("--block-time", "0.25"))
        for index in range(3):
            fund(Connection(url), dev_wallet(index).address, 10**9 * 10**18)
        return url

    @property
    def rpc_url(self):
        return self._anvil_url if self.on_anvil else super().rpc_url

    def _fork_servers(self):
        return shared_fork_server(), shared_fork_server()

    def __exit__(self, kind, *rest):
        if kind:
            print(self.complaints())
        super().__exit__(kind, *rest)

    def complaints(self):
        """The last warnings in each node's log, which say why a test failed."""
        logs = {node.home.name: (node.home / "log").read_text().splitlines() for node in self.nodes}
        return "\n".join(
            f"{name}: {line}"
            for name, lines in logs.items()
            for line in [each for each in lines if " INFO " not in each][-8:]
        )

    def of_role(self, role):
        return [node for node in self.nodes if node.role == role]

    def hostile(self):
        return [node.address for node in self.nodes if node.adversary]


def assert_books_balance(result):
    assert sum(result.payouts.values()) + result.refund == result.budget
