"""Reading ABI-encoded values.

Every node reads every event, and with many seats eth_abi's decoder was a third of a node's work.
The tests hold this one to eth_abi's encoding of every event, error and result.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from eth_abi.exceptions import DecodingError

from tdml.wallet import checksummed

_WORD = 32


class Layout(NamedTuple):
    read: Callable[[bytes, int], Any]
    """The value that starts at an offset."""
    size_bytes: int | None
    """None for a value of any size, whose place holds a pointer to it."""

    def read_in(self, data: bytes, start: int, place: int) -> Any:
        """As a member of a struct or an array that begins at `start`."""
        at = start + place
        return self.read(data, at if self.size_bytes else start + _number(data, at))


def word(convert: Callable[[bytes], Any]) -> Layout:
    return Layout(lambda data, at: convert(_slice(data, at, _WORD)), _WORD)


def struct(members: Iterable[tuple[str, Layout]]) -> Layout:
    places, size = [], 0
    for name, member in members:
        places.append((name, member, size))
        size += member.size_bytes or _WORD
    return Layout(
        lambda data, at: {name: each.read_in(data, at, place) for name, each, place in places},
        size if all(member.size_bytes for _, member, _ in places) else None,
    )


def array(item: Layout, count: int | None) -> Layout:
    step = item.size_bytes or _WORD

    def read(data: bytes, at: int) -> tuple[Any, ...]:
        length, start = (_number(data, at), at + _WORD) if count is None else (count, at)
        return tuple(item.read_in(data, start, place) for place in range(0, length * step, step))

    return Layout(read, count * step if count and item.size_bytes else None)


def _slice(data: bytes, at: int, size: int) -> bytes:
    if at + size > len(data):
        raise DecodingError(f"it has {len(data)} bytes, and needs {at + size}")
    return data[at : at + size]


def _number(data: bytes, at: int) -> int:
    return int.from_bytes(_slice(data, at, _WORD))


def _bytes(data: bytes, at: int) -> bytes:
    return _slice(data, at + _WORD, _number(data, at))


SCALARS = {
    "uint": word(int.from_bytes),
    "int": word(lambda raw: int.from_bytes(raw, signed=True)),
    "bool": word(any),
    "address": word(lambda raw: checksummed("0x" + raw[12:].hex())),
    "bytes32": word(bytes.hex),
    "bytes": Layout(_bytes, None),
    # Anyone can put invalid UTF-8 in a string, and that must not stop a reader of the chain.
    "string": Layout(lambda data, at: _bytes(data, at).decode(errors="replace"), None),
}
