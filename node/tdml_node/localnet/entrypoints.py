"""What each process of a local network runs.

The chain's libraries and PyTorch are left to two fork servers, which import them side by side.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import msgpack

from tdml.core import TdmlError
from tdml_node.observability import logs
from tdml_node.runtime.folder import NodeFolder
from tdml_node.settings import NodeSettings
from tdml_node.workers.forkserver import ForkServer

if TYPE_CHECKING:
    from tdml_node.runtime.host import NodeFactory


def chain(line: Connection, home: Path, port: int) -> None:
    from tdml_node import devchain

    with _reporting(line, home) as ready:
        folder = NodeFolder(home)
        folder.claim("chain")
        devchain.serve(home, "127.0.0.1", port, ready)


def api(line: Connection, home: Path, port: int, rpc_url: str, contract: str) -> None:
    with _reporting(line, home) as ready:
        os.nice(10)  # nothing waits for it, and it would slow the nodes' start
        from tdml_node.api import serve

        serve(rpc_url, contract, home, "127.0.0.1", port, ready)


def daemon(line: Connection, settings: NodeSettings, adversary: str | None) -> None:
    from tdml_node.daemons import run_daemon

    factory = hostile(adversary) if adversary else None
    # This fork shares one PyTorch among all nodes. The password is public, and no key is open yet.
    with _reporting(line, settings.home) as ready, closing(ForkServer.fork()) as forks:
        run_daemon(settings, forks, lambda node: ready(node.address), factory)


def check_arithmetic() -> None:
    """In a fork server, so that its nodes and their workers find the known answers tested."""
    import torch

    from tdml.proof.known_answers import check_known_answers

    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    with suppress(Exception):  # each node then fails for itself, and says why
        check_known_answers("cpu")


def hostile(adversary: str) -> "NodeFactory":
    """The only way to a node that cheats. It may patch its process, which must be its own."""
    from tdml_node.adversaries.nodes import hostile_node

    return partial(hostile_node, adversary)


@contextmanager
def _reporting(line: Connection, home: Path) -> Iterator[Callable[[str], None]]:
    """Log to the node's folder, and tell the launcher a URL or an address, or else the error."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home / "log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    logs.configure()
    try:
        yield lambda said: line.send_bytes(msgpack.encode((True, said)))
    except TdmlError as error:
        logging.error("%s", error)
        line.send_bytes(msgpack.encode((False, str(error))))
