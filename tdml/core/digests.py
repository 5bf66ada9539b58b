"""BLAKE3 digests, which name every blob, and the seeds derived with them."""

from collections.abc import Iterable
from typing import Annotated

from blake3 import blake3
from msgspec import Meta

Bytes = bytes | bytearray | memoryview

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
"""32 bytes as lower-case hex with no prefix."""


def digest_of(pieces: Bytes | Iterable[Bytes]) -> Digest:
    """The digest of a buffer, or of several laid end to end."""
    hasher = blake3()
    for piece in [pieces] if isinstance(pieces, Bytes) else pieces:
        hasher.update(piece)
    return hasher.hexdigest()


def derive_seed(*path: int | str) -> int:
    """A 63-bit seed that depends on every item of `path`, and on nothing else."""
    return int(digest_of("/".join(map(str, path)).encode())[:16], 16) >> 1
