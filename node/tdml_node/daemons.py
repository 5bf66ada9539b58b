"""Starting a trainer, a server or a validator in this process."""

import logging
import math
import signal
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pkgutil import resolve_name

from tdml.chain.jsonrpc.provider import waiting_out_rate_limits
from tdml.core.torch_internals import preload_optimizer_imports
from tdml.modes import MODES
from tdml.protocol.terms import Role
from tdml_node.observability.metrics import Monitor
from tdml_node.runtime.host import Host, NodeFactory
from tdml_node.runtime.known_chain import KnownChain
from tdml_node.runtime.node import Node
from tdml_node.server.daemon import Server
from tdml_node.settings import NodeSettings
from tdml_node.trainer.daemon import Trainer
from tdml_node.validator.daemon import Validator
from tdml_node.workers import hardware
from tdml_node.workers.forkserver import ForkServer

_log = logging.getLogger(__name__)

_DAEMONS: dict[Role, NodeFactory] = {
    Role.TRAINER: Trainer,
    Role.SERVER: Server,
    Role.VALIDATOR: Validator,
}
_LAZY_IMPORTS = (
    "cryptography.hazmat.backends.openssl.backend",
    "Crypto.Cipher._mode_ctr",
    "coincurve",
    "grpc._channel",
    "grpc._server",
)
"""What libraries load at first use. Any may be missing from another version."""


def preload() -> None:
    """Load in a fork server what each of its children would otherwise load for itself."""
    preload_optimizer_imports()
    for name in MODES.values():
        resolve_name(name)
    for name in _LAZY_IMPORTS:
        with suppress(ImportError):
            import_module(name)


def warn_if_uncapped() -> None:
    if hardware.data_bytes() is None:
        _log.warning(
            "This system cannot cap a worker's memory, so a job that needs more than it says can "
            "take more than --memory. For a cap, run the node on Linux or in Docker."
        )


def run_daemon(
    settings: NodeSettings,
    forks: ForkServer,
    ready: Callable[[Node], object],
    factory: NodeFactory | None = None,
    known: KnownChain | None = None,
) -> None:
    """Return after SIGTERM or Ctrl-C. Without a factory, the node is the role's honest one.

    `ready` gets the node of the newest deployment.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warn_if_uncapped()
    monitor = Monitor(shows_usage=settings.max_epsilon is None)

    def started() -> None:
        monitor.host = host
        ready(host.nodes[-1])

    try:
        if settings.metrics:
            monitor.listen(settings.metrics)
        with waiting_out_rate_limits(math.inf):  # A spent quota delays a start, and never ends it.
            host = Host(settings, forks, known)
            host.run(factory or _DAEMONS[settings.role], started)
    except KeyboardInterrupt:
        pass
    finally:
        monitor.close()
