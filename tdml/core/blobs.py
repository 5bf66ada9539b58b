"""What the library asks of a store of content-addressed blobs."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from tdml.core.digests import Bytes, Digest, digest_of
from tdml.core.errors import MissingBlobError


class Blobs(Protocol):
    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        """Store the pieces, laid end to end, under their digest."""

    def get(self, digest: Digest) -> bytearray:
        """A private copy of the blob, checked against its digest; else `MissingBlobError`."""

    def __contains__(self, digest: Digest) -> bool: ...


class MemoryBlobs:
    """Blobs in this process's memory."""

    def __init__(self) -> None:
        self._blobs: dict[Digest, bytes] = {}

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        data = bytes(pieces) if isinstance(pieces, Bytes) else b"".join(pieces)
        digest = digest_of(data)
        self._blobs[digest] = data
        return digest

    def get(self, digest: Digest) -> bytearray:
        if digest not in self._blobs:
            raise MissingBlobError(f"No blob has the digest {digest}.")
        return bytearray(self._blobs[digest])

    def __contains__(self, digest: Digest) -> bool:
        return digest in self._blobs


class JoinedBlobs:
    """Reads several stores as one, and writes to the first."""

    def __init__(self, *stores: Blobs) -> None:
        self._stores = stores or (DiscardedBlobs(),)

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        return self._stores[0].put(pieces)

    def get(self, digest: Digest) -> bytearray:
        *others, last = self._stores
        for store in (each for each in others if digest in each):
            with suppress(MissingBlobError):  # a damaged blob, of which another may have a copy
                return store.get(digest)
        return last.get(digest)

    def __contains__(self, digest: Digest) -> bool:
        return any(digest in store for store in self._stores)


class DiscardedBlobs(MemoryBlobs):
    """Names what it is given and keeps nothing, for when only the digests matter."""

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        return digest_of(pieces)
