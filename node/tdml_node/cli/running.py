"""What the long-running commands share: their folder, their log, and how they stop."""

import contextlib
import functools
import itertools
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tdml.cli.options import UserPath, option
from tdml.core import StorageError, TdmlError
from tdml_node.observability import logs
from tdml_node.workers.forkserver import ForkServer, require_fork

_log = logging.getLogger("tdml_node")

FOLDER = UserPath(file_okay=False, path_type=Path)
FILE = UserPath(dir_okay=False, path_type=Path)

home_option = option("--home", type=FOLDER, help="Its folder; by default in ~/.local/share/tdml.")


def default_home(name: str, chain_id: int | None = None) -> Path:
    """A node has one for each chain, so that a key made for play money never meets real money."""
    folder = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "tdml"
    return folder / name if chain_id is None else folder / f"chain-{chain_id}" / name


def take_replica(home: Path) -> Path:
    """The first numbered folder in `home` that no other process has taken."""
    from filelock import FileLock, Timeout

    numbers = itertools.count(1)
    while True:
        number = next(numbers)
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            click.get_current_context().with_resource(FileLock(home / f"{number}.lock", timeout=0))
        except Timeout:
            continue
        except OSError as error:
            raise StorageError(
                f"Cannot use {home}: {error.strerror}. Give another --home."
            ) from None
        return home / str(number)


def spawn_fork_server(*, lazy: bool = False) -> ForkServer:
    """Where a daemon's workers come from. Call it first, so that both load PyTorch at once."""
    context = click.get_current_context()
    given, as_json = context.params, context.params["log_format"] == "json"
    setup = functools.partial(logs.configure, given["log_level"], as_json=as_json)
    s3 = "://" in (given["store"] or "")
    forks = ForkServer.spawn("tdml_node.daemons:preload", setup=setup, lazy=lazy, s3=s3)
    return context.with_resource(contextlib.closing(forks))


def service(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the log options. It exits with 0 on SIGTERM, 1 on an error, 2 on misuse."""

    @option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
    )
    @option(
        "--log-format",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
        help="Logs go to standard error, one entry to a line.",
    )
    @functools.wraps(command)
    def run(log_level: str, log_format: str, **options: Any) -> None:
        logs.configure(log_level, as_json=log_format == "json")
        # Until a service sets its own handler it has nothing to clean up, and an exception
        # cannot safely interrupt the import of PyTorch.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        try:
            require_fork("A node")
            command(**options)
        except (click.Abort, click.UsageError):
            raise
        except Exception as error:
            _log.error("%s", error, exc_info=not isinstance(error, TdmlError))
            raise SystemExit(1) from None
        _log.info("Stopped.")

    return run
