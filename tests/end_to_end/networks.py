"""Local networks for tests. They share one fork server, so each starts in about a second."""

import atexit
from functools import cache

from tdml_client import LocalNetwork
from tdml_node.forkserver import ForkServer


@cache
def _shared_fork_server():
    forks = ForkServer.spawn("tdml_node.launch")
    atexit.register(forks.close)
    return forks


class QuickNetwork(LocalNetwork):
    def _fork_server(self):
        return _shared_fork_server()

    def of_role(self, role):
        return [node for node in self.nodes if node.role == role]

    def hostile(self):
        return [node.address for node in self.nodes if node.adversary]


def assert_books_balance(result):
    assert sum(result.payouts.values()) + result.refund == result.budget
