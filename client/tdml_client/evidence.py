"""A fetched folder's layout, and its evidence as plain files that are named by their digests."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tdml.digests import Bytes, Digest, digest_of
from tdml.errors import MissingBlobError
from tdml.files import write_atomically

MODEL_FILE, RECEIPT_FILE, EVIDENCE_FOLDER = "model.safetensors", "receipt.json", "evidence"


class PlainBlobs:
    """Writes to the first of its folders, and reads from any."""

    def __init__(self, *folders: Path) -> None:
        self._folders = folders

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        data = pieces if isinstance(pieces, Bytes) else b"".join(pieces)
        digest = digest_of(data)
        write_atomically(self._folders[0] / digest, data)
        return digest

    def get(self, digest: Digest) -> bytearray:
        name = f"{EVIDENCE_FOLDER}/{digest}"
        if (path := self._find(digest)) is None:
            raise MissingBlobError(f"{name} is missing.")
        data = read_whole(path)
        if digest_of(data) != digest:
            raise MissingBlobError(f"{name} has been changed.")
        return data

    def __contains__(self, digest: Digest) -> bool:
        return self._find(digest) is not None

    def _find(self, digest: Digest) -> Path | None:
        return next((each / digest for each in self._folders if (each / digest).is_file()), None)


@contextmanager
def open_evidence(folder: Path) -> Iterator[PlainBlobs]:
    """A replay's by-products go elsewhere, so that checking a folder never changes it."""
    with tempfile.TemporaryDirectory(prefix="tdml-verify-") as scratch:
        yield PlainBlobs(Path(scratch), folder / EVIDENCE_FOLDER)


def read_whole(path: Path) -> bytearray:
    """Into a writable buffer, which tensors can share without a second copy."""
    try:
        with path.open("rb") as file:
            data = bytearray(path.stat().st_size)
            file.readinto(data)
    except OSError as error:
        raise MissingBlobError(f"Cannot read {path}: {error.strerror}.") from None
    return data
