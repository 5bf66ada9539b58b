"""Starting a trainer, a server or a validator in this process."""

import signal
from collections.abc import Callable

import eth_account  # noqa: F401  # every keystore needs it: let the daemons of a fork server share it

from tdml.protocol.terms import Role
from tdml_node.adversaries.nodes import hostile_node
from tdml_node.observability.metrics import Monitor
from tdml_node.runtime.node import Node
from tdml_node.server.daemon import Server
from tdml_node.settings import NodeSettings
from tdml_node.trainer.daemon import Trainer
from tdml_node.validator.daemon import Validator
from tdml_node.workers.distributed import serve_rank
from tdml_node.workers.forkserver import ForkServer

_DAEMONS: dict[Role, Callable[[NodeSettings, ForkServer], Node]] = {
    Role.TRAINER: Trainer,
    Role.SERVER: Server,
    Role.VALIDATOR: Validator,
}


def run_rank(settings: NodeSettings, rank: int) -> None:
    """Be a rank above 0 of a trainer under torchrun, until SIGTERM or Ctrl-C."""
    forks = ForkServer.fork()
    # The wait is inside PyTorch, where Python's handlers cannot run. The workers go with it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    serve_rank(forks, settings, rank)


def run_daemon(
    settings: NodeSettings, ready: Callable[[Node], object], adversary: str | None = None
) -> None:
    """Return after SIGTERM or Ctrl-C. Call it before the process has a thread or a channel."""
    forks = ForkServer.fork()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    monitor = Monitor()

    def started() -> None:
        monitor.node = node
        ready(node)

    try:
        if settings.metrics:
            monitor.listen(settings.metrics)
        node = (
            hostile_node(adversary, settings, forks)
            if adversary
            else _DAEMONS[settings.role](settings, forks)
        )
        node.run(started)
    except KeyboardInterrupt:
        pass
    finally:
        monitor.close()
        forks.close()
