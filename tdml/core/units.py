"""Amounts of money, memory and time, as people write them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from tdml.core.errors import TdmlError

UNLIMITED_BYTES = 2**60
"""More memory than any machine has."""

_WEI = {"": 1, "wei": 1, "gwei": 10**9, "eth": 10**18, "ether": 10**18}
_BYTES = {"": 1, "b": 1}
_BYTES |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_BYTES |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
_BYTES |= {prefix: 1024**power for power, prefix in enumerate("kmgt", 1)}  # as in Docker and Slurm
_SECONDS = {"": Fraction(1), "ms": Fraction(1, 1000)} | {
    name: Fraction(seconds)
    for seconds, names in [
        (1, "s sec second seconds"),
        (60, "m min minute minutes"),
        (3600, "h hour hours"),
        (86400, "d day days"),
    ]
    for name in names.split()
}

_DIGITS = r"[0-9](?:_?[0-9]){0,79}"
_QUANTITY = re.compile(
    rf"((?:{_DIGITS}(?:\.[0-9]{{0,80}})?|\.[0-9]{{1,80}})(?:e[+-]?[0-9]{{1,2}})?)\s*([a-z]*)"
)


def parse_wei(amount: int | str) -> int:
    """An int is wei. Text is a whole number of wei, or a number with `wei`, `gwei` or `ether`."""
    if isinstance(amount, float):
        raise TdmlError(
            f"{amount!r} is a float, which has no unit and cannot hold money exactly. "
            f"Give text with a unit, such as '{amount!r} ether', or an int of wei."
        )
    if re.fullmatch(r"[0-9]*\.[0-9]+", text := str(amount).strip()):
        raise TdmlError(f"{text!r} has no unit, and wei are whole. Write '{text} ether'.")
    wei = _parse(text, _WEI, "an amount of money", "'0.5 ether', '20 gwei' or '1000 wei'")
    if wei.denominator != 1:
        raise TdmlError(f"{text!r} is not a whole number of wei. Use fewer decimal places.")
    if wei >= 2**256:
        raise TdmlError(f"{text!r} is more than a chain can count. Give less than 2**256 wei.")
    return int(wei)


def parse_max_fee(amount: int | str) -> int:
    """A ceiling on the price of a unit of gas. Text needs a unit, since people think in gwei."""
    if isinstance(amount, str) and re.fullmatch(r"[0-9._]+", text := amount.strip()):
        raise TdmlError(f"The ceiling on fees, {text[:60]!r}, has no unit. Write '{text} gwei'.")
    if not 0 < (wei := parse_wei(amount)) < 10**15:
        raise TdmlError(
            f"The ceiling on fees is {format_wei(wei)}. It is for one unit of gas, and must be "
            "above 0 and below 0.001 ether, such as '50 gwei'."
        )
    return wei


def format_wei(wei: int) -> str:
    """The exact amount, in the unit that reads best."""
    if 0 < abs(wei) < 10**6:
        return f"{wei} wei"
    unit, places = ("gwei", 9) if 0 < abs(wei) < 10**12 else ("ether", 18)
    return f"{_decimal(wei, places)} {unit}"


@dataclass(frozen=True)
class Currency:
    """What a deployment pays in. An amount is an int of its smallest unit."""

    symbol: str
    decimals: int

    def parse(self, amount: int | str) -> int:
        """An int, or text: a number with the symbol or `tokens`, or a whole number alone."""
        if self is ETHER:
            if isinstance(amount, str) and (named := currency_named_in(amount)) is not ETHER:
                raise TdmlError(
                    f"{amount[:60]!r} is in {named.symbol[:20]}, and this network pays in ether. "
                    "Write it like '0.5 ether'."
                )
            return parse_wei(amount)
        text, whole = str(amount).strip(), 10**self.decimals
        if text.lower().endswith(("wei", "eth", "ether")) and not self._has_symbol(text):
            raise TdmlError(
                f"{text[:60]!r} is in ether, and this network pays in {self.symbol}. "
                f"Write it like '25 {self.symbol}'."
            )
        if isinstance(amount, float) or re.fullmatch(r"[0-9]*\.[0-9]+", text):
            raise TdmlError(f"{text[:60]!r} has no unit. Write '{text[:60]} {self.symbol}'.")
        if self._has_symbol(text):
            text = text[: -len(self.symbol)] + "tokens"
        units = {"": 1, "token": whole, "tokens": whole}
        found = _parse(text, units, f"an amount of {self.symbol}", f"'25 {self.symbol}'")
        if found.denominator != 1:
            raise TdmlError(f"{self.symbol} has {self.decimals} decimal places. Use no more.")
        return int(found)

    def format(self, amount: int) -> str:
        if self is ETHER:
            return format_wei(amount)
        return f"{_decimal(amount, self.decimals)} {self.symbol}"

    def _has_symbol(self, text: str) -> bool:
        return bool(re.fullmatch(rf"[-0-9.,_e+ ]+{re.escape(self.symbol)}", text, re.IGNORECASE))


ETHER = Currency("ether", 18)


def currency_named_in(amount: int | str) -> Currency:
    """For checking an amount before the network is known. A token's symbol has capitals."""
    named = re.fullmatch(r"[^A-Za-z]*(?:e[+-]?[0-9]+)?\s*(\w+)", str(amount).strip())
    unit = named[1] if named else ""
    is_token = unit in ("token", "tokens") or re.search("[A-Z]{2}", unit)
    return Currency(unit, 18) if is_token and unit.lower() not in _WEI else ETHER


def parse_bytes(size: int | str) -> int:
    """`8GB` counts in thousands; `8 GiB` and `8G` count in 1,024s. A bare number is bytes."""
    return int(_parse(str(size), _BYTES, "a size", "'8 GiB', '500 MB' or '4096'"))


def format_bytes(size_bytes: int) -> str:
    size = float(size_bytes)
    if abs(size) < 1024:
        return f"{size_bytes} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if round(abs(size), 1) < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:,.1f} TiB"


def parse_seconds(duration: float | str) -> float:
    """A number with `ms`, `s`, `m`, `h` or `d`. A bare number is seconds."""
    return float(_parse(str(duration), _SECONDS, "a duration", "'90', '5m', '2h' or '7d'"))


def _decimal(amount: int, places: int) -> str:
    whole, part = divmod(abs(amount), 10**places)
    number = f"{whole}.{part:0{places}d}".rstrip("0").rstrip(".")
    return f"{'-' if amount < 0 else ''}{number}"


def _parse(text: str, units: Mapping[str, int | Fraction], kind: str, examples: str) -> Fraction:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if match and match[2] in units:
        return Fraction(match[1]) * units[match[2]]
    if "," in text:
        cause = "a comma is ambiguous, so use a point for decimals and nothing between thousands"
    elif text.strip().startswith("-"):
        cause = "it cannot be negative"
    elif match:
        cause = f"the unit {match[2][:20]!r} is unknown"
    else:
        cause = "it should be one number and then a unit"
    raise TdmlError(f"{text[:60]!r} is not {kind}: {cause}. Write it like {examples}.")
