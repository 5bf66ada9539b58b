"""What the `tdml` and `tdml-node` commands share: option types, variables, and how they fail."""

import io
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from tdml.cli.signals import StopSignal
from tdml.core import TdmlError, units
from tdml.core.text import read_text

F = TypeVar("F", bound=Callable[..., Any])

_MEANT_FOR_US = re.compile(r"\s*(?:export\s+|set\s+|\$env:)?(TDML_\w+)", re.IGNORECASE)


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except TdmlError as error:
            self.fail(str(error), param, ctx)


class UserPath(click.Path):
    """Expands `~`, which no shell has done for a value from a .env file."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)  # noqa: PTH111


def _parse_address(text: str) -> str:
    from tdml.wallet import parse_address  # too slow an import for --help

    return parse_address(text)


def _check_amount(text: str) -> str:
    units.currency_named_in(text).parse(text)
    return text


def _parse_addresses(text: str) -> frozenset[str]:
    return frozenset(map(_parse_address, text.replace(",", " ").split()))


def _parse_hosts(text: str) -> frozenset[str]:
    from tdml.rpc.bucket_http import parse_hosts  # too slow an import for --help

    return parse_hosts(text)


def _contract_or_default(ctx: click.Context, _: click.Parameter, given: str | None) -> str | None:
    if given or ctx.resilient_parsing:
        return given
    from tdml.chain.connection import Connection
    from tdml.chain.discovery import default_contract

    return default_contract(Connection(ctx.params["rpc_url"]))


AMOUNT = _Parsed("amount", _check_amount)
"""It stays text, until the network's currency is known."""
BYTES = _Parsed("size", units.parse_bytes)
SECONDS = _Parsed("duration", units.parse_seconds)
ADDRESS = _Parsed("address", _parse_address)
ADDRESSES = _Parsed("addresses", _parse_addresses)
HOSTS = _Parsed("hosts", _parse_hosts)


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    """An option that is also a variable: `--rpc-url` is `TDML_RPC_URL`."""
    variable = "TDML_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", True)
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


rpc_url_option = option(
    "--rpc-url",
    multiple=True,
    default=["http://127.0.0.1:8545"],
    callback=lambda _ctx, _param, urls: " ".join(urls),
    is_eager=True,
    metavar="URL",
    help="An Ethereum node. Give several, repeated or comma-separated, to fail over in order.",
)
confirmations_option = option(
    "--confirmations",
    type=click.IntRange(min=0),
    show_default="0 with play money, else 2, or 6 s of blocks if that is more",
    help="Blocks that must follow an event before it counts.",
)
max_fee_option = option(
    "--max-fee",
    "max_fee_wei",
    type=_Parsed("amount", units.parse_max_fee),
    help="The most that a unit of gas may cost; by default 500 gwei. A node pays more only to "
    "answer a challenge, and never more than the bond that this saves.",
)
contract_option = option(
    "--contract",
    type=ADDRESS,
    callback=_contract_or_default,
    help="The jobs contract. On a dev chain it is found by itself.",
)
json_option = option("--json", "as_json", is_flag=True, help="Print JSON.")


class Commands(click.Group):
    """Reads `.env` first. Exits with 1 on an error, 2 on bad usage and 130 on Ctrl-C."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        # Windows gives a pipe a code page of 256 characters, and a name may have any other.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            load_env_file(Path(".env"))
            return super().invoke(ctx)
        except TdmlError as error:
            raise click.ClickException(str(error)) from None
        except StopSignal as stop:
            ctx.exit(stop.exit_code)
        except KeyboardInterrupt:
            ctx.exit(130)


def load_env_file(path: Path) -> None:
    """Set the `TDML_` variables that the file has and the environment lacks."""
    if not path.is_file():
        return
    from dotenv.parser import parse_stream

    values = {}
    for entry in parse_stream(io.StringIO(read_text(path, "settings file"))):
        text = entry.original.string
        if entry.key and entry.value is not None and re.fullmatch(r"TDML_\w+", entry.key):
            values[entry.key] = entry.value
        elif meant := _MEANT_FOR_US.match(text):  # skipping it would silently lift a limit
            line = entry.original.line + text.count("\n", 0, meant.start(1))
            # The value is not repeated: it may be a password.
            raise TdmlError(
                f"Cannot read line {line} of {path}. Write {meant[1].upper()}=value, "
                "and close any quote."
            )
    for name, value in values.items():
        try:
            os.environ.setdefault(name, value)
        except UnicodeEncodeError:
            raise TdmlError(
                f"{name} in {path} has a character that this locale lacks. Set LC_ALL=C.UTF-8."
            ) from None
