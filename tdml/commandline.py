"""What the `tdml` and `tdml-node` commands share: option types, variables, and how they fail."""

import codecs
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from tdml import units
from tdml.errors import TdmlError

F = TypeVar("F", bound=Callable[..., Any])


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except TdmlError as error:
            self.fail(str(error), param, ctx)


def _parse_address(text: str) -> str:
    from tdml.wallet import parse_address  # too slow an import for --help

    return parse_address(text)


WEI = _Parsed("amount", units.parse_wei)
BYTES = _Parsed("size", units.parse_bytes)
SECONDS = _Parsed("duration", units.parse_seconds)
ADDRESS = _Parsed("address", _parse_address)


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    """An option that is also a variable: `--rpc-url` is `TDML_RPC_URL`."""
    variable = "TDML_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", True)
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


rpc_url_option = option("--rpc-url", default="http://127.0.0.1:8545", help="An Ethereum node.")
contract_option = option("--contract", type=ADDRESS, required=True, help="The jobs contract.")
json_option = option("--json", "as_json", is_flag=True, help="Print JSON.")


class Commands(click.Group):
    """Reads `.env` first. Exits with 1 on an error, 2 on bad usage and 130 on Ctrl-C."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            load_env_file(Path(".env"))
            return super().invoke(ctx)
        except TdmlError as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            ctx.exit(130)


def load_env_file(path: Path) -> None:
    """Set the `TDML_` variables that the file has and the environment lacks."""
    if not path.is_file():
        return
    from dotenv import dotenv_values

    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise TdmlError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None
    values = dotenv_values(stream=io.StringIO(text, newline=None), interpolate=False)
    for name, value in values.items():
        if name.startswith("TDML_") and value is not None:
            os.environ.setdefault(name, value)
