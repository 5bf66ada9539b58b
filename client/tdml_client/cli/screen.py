"""Where a command's words go. Strings are never read as markup: many are a stranger's."""

import json
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal

import click
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from tdml.core.text import printable
from tdml.core.units import ETHER, Currency

_PIPED_COLUMNS = 200


class Screen:
    """With `as_json`, standard output gets one JSON object, and the rest goes to standard error."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._console = Console(stderr=as_json, markup=False, emoji=False, highlight=False)
        if not self._console.is_terminal:
            self._console.width = _PIPED_COLUMNS
        handler, log = _Warnings(self), logging.getLogger("tdml")
        log.addHandler(handler)
        click.get_current_context().call_on_close(lambda: log.removeHandler(handler))
        click.get_current_context().with_resource(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: self.say((str(message), "yellow"))

    def say(self, *pieces: str | tuple[str, str]) -> None:
        """One line. A piece is text, or text and its style."""
        styled = [(each, "") if isinstance(each, str) else each for each in pieces]
        line = Text.assemble(*((printable(text), style) for text, style in styled))
        self._console.print(line, soft_wrap=True)

    def show(self, block: RenderableType) -> None:
        self._console.print(Padding(block, (0, 0, 0, 2), expand=False))

    @contextmanager
    def busy(self, doing: str) -> Iterator[None]:
        spinner = "line" if self._console.options.ascii_only else "dots"
        with self._console.status(Text(doing, "dim"), spinner=spinner):
            yield

    def answer(self, document: Mapping[str, object]) -> None:
        if self._as_json:
            click.echo(json.dumps(_finite(document), indent=2))


class _Warnings(logging.Handler):
    def __init__(self, screen: Screen) -> None:
        super().__init__(logging.WARNING)
        self._screen = screen

    def emit(self, record: logging.LogRecord) -> None:
        self._screen.say((record.getMessage(), "yellow"))


def _finite(value: object) -> object:
    """JSON has no NaN and no infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(*headings: str) -> Table:
    """A heading that starts with `>` is over a column of numbers."""
    columns = [
        Column(each.lstrip(">"), justify="right" if each[:1] == ">" else "left", overflow="fold")
        for each in headings
    ]
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def short(address: str) -> str:
    return f"{address[:6]}..{address[-4:]}"


def money(amount: int, currency: Currency = ETHER) -> str:
    """Rounded for the eye. The books' totals and --json are exact."""
    if (whole := Decimal(amount).scaleb(-currency.decimals)) < Decimal("0.0001"):
        return currency.format(amount)
    return f"{whole:,.6f} {currency.symbol}"


def money_column(amounts: Sequence[int], currency: Currency) -> list[str]:
    """In one unit and to the same places, with at least three digits of the smallest."""
    digits = min((len(str(each)) for each in amounts if each), default=currency.decimals)
    places = min(currency.decimals, max(6, currency.decimals - digits + 3))
    wholes = (Decimal(each).scaleb(-currency.decimals) for each in amounts)
    return [f"{whole:,.{places}f} {currency.symbol}" for whole in wholes]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
