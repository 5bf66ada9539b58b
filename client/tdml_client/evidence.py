"""A fetched folder's evidence, as plain files that are named by their digests."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tdml.core import Bytes, Digest, MissingBlobError, digest_of
from tdml.core.blobs import Blobs, JoinedBlobs
from tdml.core.files import write_atomically, write_output
from tdml.core.temporary import TemporaryFolder
from tdml.receipts.layout import EVIDENCE_FOLDER


class PlainBlobs:
    def __init__(self, folder: Path, write: Callable[[Path, Bytes], None]) -> None:
        self._folder, self._write = folder, write

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        data = pieces if isinstance(pieces, Bytes) else b"".join(pieces)
        digest = digest_of(data)
        self._write(self._folder / digest, data)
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


def evidence_in(folder: Path) -> PlainBlobs:
    return PlainBlobs(folder / EVIDENCE_FOLDER, partial(write_output, mode=0o600))


def has_evidence(folder: Path) -> bool:
    return any((folder / EVIDENCE_FOLDER).glob("[0-9a-f]*"))


@contextmanager
def open_evidence(folder: Path) -> Iterator[Blobs]:
    """A replay's by-products go elsewhere, so that checking a folder never changes it."""
    with TemporaryFolder("verify") as scratch:
        yield JoinedBlobs(PlainBlobs(scratch, write_atomically), evidence_in(folder))


def read_whole(path: Path) -> bytearray:
    """Into a writable buffer, which tensors can share without a second copy."""
    try:
        with path.open("rb") as file:
            data = bytearray(path.stat().st_size)
            file.readinto(data)
    except OSError as error:
        raise MissingBlobError(f"Cannot read {path}: {error.strerror}.") from None
    return data
