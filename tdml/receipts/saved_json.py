"""Reading a record from a fetched folder, after git, an editor or a shell has saved it again."""

import json
from decimal import Decimal
from typing import TypeVar

from tdml.core import Bytes, FormatError, Record, decode, encode

R = TypeVar("R", bound=Record)


def decode_saved(data: Bytes, kind: type[R]) -> R:
    """Encoding, white space, the order of keys and the spelling of values are free.

    Whatever the record would not keep is a `FormatError`, such as a repeated key or a digit beyond
    a float's precision: another reader might go by it.
    """
    try:
        text = bytes(data).decode(json.detect_encoding(bytes(data)))
    except UnicodeDecodeError:
        raise FormatError("It is not Unicode text. Save it as UTF-8.") from None
    record = decode(text.encode(), kind)
    try:
        same = _parse(text) == _parse(encode(record).decode())
    except (ValueError, ArithmeticError):
        same = False
    if not same:
        raise FormatError("It holds something that TDML does not write, so it has been edited.")
    return record


def _parse(text: str) -> object:
    return json.loads(text, object_pairs_hook=_without_repeats, parse_float=Decimal)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise FormatError(f"It has the key {key[:80]!r} twice, so it has been edited.")
        found[key] = value
    return found
