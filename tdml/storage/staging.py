"""The part of a bucket that others write to, by presigned URLs.

No URL ever leads to a name from which a blob is checked or served. What is checked is a copy, and
those very bytes are kept, so writing again to a URL changes nothing that counts.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec

from tdml.core import Digest, FormatError, MissingBlobError, StorageError
from tdml.crypto.encryption import encrypted_size
from tdml.storage.s3 import S3Store
from tdml.storage.store import Store
from tdml.storage.vault import Vault

PIECE_BYTES = 32 * 2**20
"""One request carries this much: S3 takes 5 GB at most, and a cut loses the whole request."""
IDLE_SECONDS = 600.0
"""An upload for which no URL has been asked in this time is deleted."""
_SWEEP_SECONDS = 60.0

_log = logging.getLogger(__name__)


def piece_sizes(size_bytes: int) -> list[int]:
    """Of the ciphertext of a blob of that size."""
    total = encrypted_size(size_bytes)
    return [min(PIECE_BYTES, total - start) for start in range(0, total, PIECE_BYTES)]


@dataclass
class _Upload:
    touched: float
    adopting: threading.Lock = field(default_factory=threading.Lock)


class Staging:
    def __init__(self, store: S3Store, now: Callable[[], float] = time.monotonic) -> None:
        """`store` must hold nothing else."""
        self._store, self._now = store, now
        self._uploads: dict[str, _Upload] = {}

    @staticmethod
    def within(store: Store) -> "Staging | None":
        """None unless the store is a bucket for which URLs can be signed."""
        if not isinstance(store, S3Store):
            return None
        if find_spec("botocore") is None:
            _log.warning(
                "Blobs go through this node's port. For presigned URLs: pip install botocore"
            )
            return None
        return Staging(store.under("staging"))

    def url_to_read(self, vault: Vault, digest: Digest, seconds: int) -> str:
        return self._store.beside(vault.store).presign_get(vault.stored_name(digest), seconds)

    def url_to_write(self, upload: str, size_bytes: int, piece: int, seconds: int) -> str:
        """It takes exactly that piece's number of bytes."""
        if piece >= len(sizes := piece_sizes(size_bytes)):
            raise FormatError(f"A blob of {size_bytes:,} bytes has no piece {piece}.")
        self._touch(upload)
        return self._store.presign_put(f"{upload}/{piece}", sizes[piece], seconds)

    def adopt(self, upload: str, vault: Vault, digest: Digest, size_bytes: int) -> None:
        """Put the blob in the vault, or raise `FormatError`. Its pieces are deleted either way."""
        with self._touch(upload).adopting:
            try:
                try:
                    if digest not in vault:
                        self._adopt(self._store.under(upload), vault, digest, size_bytes)
                finally:
                    self._store.delete_prefix(upload)
            except (MissingBlobError, StorageError) as error:
                # An uploader can bring either about, so neither may pass for this node's fault.
                _log.warning("Cannot adopt the staged blob %s: %s", digest, error)
                raise FormatError(f"What was staged is not the blob {digest}.") from None

    def sweep(self) -> None:
        """Delete what is idle, even if an earlier run left it or it was written late."""
        stored = {name.partition("/")[0] for name in self._store.names()}
        for upload in stored | self._uploads.copy().keys():
            state = self._uploads.setdefault(upload, _Upload(self._now()))
            if self._now() - state.touched > IDLE_SECONDS and not state.adopting.locked():
                if upload in stored:
                    self._store.delete_prefix(upload)
                del self._uploads[upload]

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """Meanwhile, `sweep` now and then."""
        stopped = threading.Event()

        def keep_sweeping() -> None:
            while not stopped.wait(_SWEEP_SECONDS):
                try:
                    self.sweep()
                except (StorageError, FormatError) as error:
                    _log.warning("Cannot clear away abandoned uploads: %s", error)

        threading.Thread(target=keep_sweeping, name="staging", daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def _touch(self, upload: str) -> _Upload:
        state = self._uploads.setdefault(upload, _Upload(self._now()))
        state.touched = self._now()
        return state

    def _adopt(self, staged: S3Store, vault: Vault, digest: Digest, size_bytes: int) -> None:
        sizes = piece_sizes(size_bytes)
        if any(staged.size(str(piece)) != size for piece, size in enumerate(sizes)):
            raise FormatError(f"The staged pieces of {digest} have other sizes than were declared.")
        if len(sizes) > 1:  # joining them takes a trip through this node
            pieces = (data for piece in range(len(sizes)) for data in staged.read(str(piece)))
            vault.ingest(digest, pieces, size_bytes)
            return
        copy = vault.within(staged)
        staged.copy("0", staged, copy.stored_name(digest))
        if copy.verify(digest) != size_bytes:
            raise FormatError(f"The staged blob {digest} has another size than was declared.")
        copy.move(digest, vault)
