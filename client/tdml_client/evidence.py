"""A fetched folder's evidence, as plain files that are named by their digests."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tdml.core import Bytes, Digest, MissingBlobError, digest_of
from tdml.core.blobs import Blobs, JoinedBlobs
from tdml.core.files import write_atomically
from tdml.receipts.layout import EVIDENCE_FOLDER


class PlainBlobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        data = pieces if isinstance(pieces, Bytes) else b"".join(pieces)
        digest = digest_of(data)
        write_atomically(self._folder / digest, data)
        return digest

    def get(self, digest: Digest) -> bytearray:
        name = f"{EVIDENCE_FOLDER}/{digest}"
        if digest not in self:
            raise MissingBlobError(f"{name} is missing.")
        data = read_whole(self._folder / digest)
        if digest_of(data) != digest:
            raise MissingBlobError(f"{name} has been changed.")
        return data

    def __contains__(self, digest: Digest) -> bool:
        return (self._folder / digest).is_file()


@contextmanager
def open_evidence(folder: Path) -> Iterator[Blobs]:
    """A replay's by-products go elsewhere, so that checking a folder never changes it."""
    with tempfile.TemporaryDirectory(prefix="tdml-verify-") as scratch:
        yield JoinedBlobs(PlainBlobs(Path(scratch)), PlainBlobs(folder / EVIDENCE_FOLDER))


def read_whole(path: Path) -> bytearray:
    """Into a writable buffer, which tensors can share without a second copy."""
    try:
        with path.open("rb") as file:
            data = bytearray(path.stat().st_size)
            file.readinto(data)
    except OSError as error:
        raise MissingBlobError(f"Cannot read {path}: {error.strerror}.") from None
    return data
