"""What each process of a local network runs.

The chain's libraries and PyTorch are left to two fork servers, which import them side by side.
"""

import logging
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from tdml.errors import TdmlError
from tdml_node.observability import logs
from tdml_node.runtime.folder import NodeFolder
from tdml_node.settings import NodeSettings


def chain(line: Connection, home: Path, port: int) -> None:
    def serve(ready: Callable[[str], None]) -> None:
        from tdml_node import devchain

        folder = NodeFolder(home)
        folder.claim("chain")
        devchain.serve(home, "127.0.0.1", port, ready)

    _run(line, home, serve)


def api(line: Connection, home: Path, port: int, rpc_url: str, contract: str) -> None:
    def serve(ready: Callable[[str], None]) -> None:
        os.nice(10)  # nothing waits for it, and it would slow the nodes' start
        from tdml_node.api import serve

        serve(rpc_url, contract, home, "127.0.0.1", port, ready)

    _run(line, home, serve)


def daemon(line: Connection, settings: NodeSettings, adversary: str | None) -> None:
    from tdml_node.daemons import run_daemon

    _run(
        line,
        settings.home,
        lambda ready: run_daemon(settings, lambda node: ready(node.address), adversary),
    )


def _run(line: Connection, home: Path, serve: Callable[[Callable[[str], None]], None]) -> None:
    """Log to the node's folder, and tell the launcher a URL or an address, or else the error."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home / "log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    logs.configure()
    try:
        serve(line.send)
    except TdmlError as error:
        logging.error("%s", error)
        line.send(error)
