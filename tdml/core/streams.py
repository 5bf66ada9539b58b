"""Byte streams that come in pieces of any size."""

from collections.abc import Iterable, Iterator

from tdml.core.digests import Bytes
from tdml.core.errors import FormatError

PIECE_BYTES = 2**20
"""Payloads travel, and blobs are read and encrypted, in pieces of this size."""

_EMPTY = memoryview(b"")


def split(pieces: Bytes | Iterable[Bytes]) -> Iterator[memoryview]:
    """The same bytes, uncopied, in pieces that are neither empty nor over `PIECE_BYTES`."""
    for piece in [pieces] if isinstance(pieces, Bytes) else pieces:
        view = memoryview(piece)
        for start in range(0, view.nbytes, PIECE_BYTES):
            yield view.cast("B")[start : start + PIECE_BYTES]


def regroup(pieces: Bytes | Iterable[Bytes]) -> Iterator[bytes]:
    """The same bytes, copied once, in pieces of `PIECE_BYTES` and then what is left."""
    held: list[memoryview] = []
    room = PIECE_BYTES
    for view in split(pieces):
        if len(view) >= room:
            yield b"".join([*held, view[:room]])
            held, view, room = [], view[room:], PIECE_BYTES
        if view:
            held.append(view)
            room -= len(view)
    if held:
        yield b"".join(held)


def collect(pieces: Iterable[Bytes], *, limit_bytes: int) -> bytearray:
    """A peer's pieces as one buffer, which grows only as they arrive."""
    whole = bytearray()
    for piece in pieces:
        if len(whole) + len(piece) > limit_bytes:
            raise FormatError(f"This payload is over its limit of {limit_bytes:,} bytes.")
        whole += piece
    return whole


class PieceReader:
    """Takes one stream apart into several of known sizes, without copying."""

    def __init__(self, pieces: Iterable[Bytes]) -> None:
        self._pieces = split(pieces)
        self._held = _EMPTY

    def take(self, size_bytes: int) -> Iterator[memoryview]:
        """The next `size_bytes`. Use them all before taking more."""
        while size_bytes > 0:
            view = self._held or next(self._pieces, _EMPTY)
            if not view:
                raise FormatError(f"This payload ended {size_bytes:,} bytes early.")
            view, self._held = view[:size_bytes], view[size_bytes:]
            size_bytes -= len(view)
            yield view

    def finish(self) -> None:
        if self._held or next(self._pieces, _EMPTY):
            raise FormatError("This payload is longer than its sender declared.")
