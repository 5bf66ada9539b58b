"""What the command line has asked of the chain, so that the daemon does not ask again."""

from typing import NamedTuple

from tdml.chain.connection import Connection
from tdml.chain.disk.known_deployments import Deployments


class KnownChain(NamedTuple):
    connection: Connection
    deployments: Deployments = ()
    """Those that the node's folder remembers, and that are still on the chain."""
