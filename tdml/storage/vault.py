"""Content-addressed blobs, encrypted at rest."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from blake3 import blake3

from tdml.core import Bytes, Digest, FormatError, MissingBlobError, TdmlError, digest_of
from tdml.core.streams import split
from tdml.crypto import encryption
from tdml.storage.store import Store

_CONTEXT = b"blob"


class Vault:
    """The blobs in a store that one key opens. Vaults with other keys can share the store."""

    def __init__(self, store: Store, key: bytes) -> None:
        if len(key) != encryption.KEY_BYTES:
            raise TdmlError(f"A vault's key has {encryption.KEY_BYTES} bytes, not {len(key)}.")
        self.store = store
        self._key = bytes(key)
        self._fingerprint = encryption.derive_key(self._key, "fingerprint")[:8].hex()

    def __repr__(self) -> str:
        return f"Vault({self.store!r})"

    def __contains__(self, digest: Digest) -> bool:
        return self.store.exists(self._name(digest))

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        hasher = blake3()

        def hashed() -> Iterator[Bytes]:
            for piece in split(pieces):
                hasher.update(piece)
                yield piece

        ciphertext = encryption.encrypt_stream(self._key, hashed(), _CONTEXT)
        self.store.write(lambda: self._name(hasher.hexdigest()), ciphertext)
        return hasher.hexdigest()

    def get(self, digest: Digest) -> bytearray:
        """A blob found damaged is deleted, so that it can be fetched or made again."""
        blob = bytearray(self.size(digest))
        decryptor, filled = encryption.Decryptor(self._key, _CONTEXT), 0
        with self._reading(digest):
            for piece in self.ciphertext(digest):
                filled += decryptor.update_into(piece, memoryview(blob)[filled:])
            blob[filled:] = decryptor.finalize()
            if digest_of(blob) != digest:
                raise encryption.DecryptionError
        return blob

    def size(self, digest: Digest) -> int:
        """The size of the plaintext."""
        with self._reading(digest):
            return encryption.plain_size(self.store.size(self._name(digest)))

    def unsynced(self) -> "Vault":
        """The same blobs, for writes that a power cut may take unless they are `sync`ed."""
        return Vault(self.store.unsynced(), self._key)

    def sync(self, digests: Iterable[Digest]) -> None:
        for digest in digests:
            self.store.sync(self._name(digest))

    def delete(self, digest: Digest) -> None:
        self.store.delete(self._name(digest))

    def ciphertext(self, digest: Digest, offset: int = 0) -> Iterator[bytes]:
        """The blob as it is stored, from byte `offset` of that, for another vault to `ingest`."""
        with self._reading(digest):
            yield from self.store.read(self._name(digest), offset)

    def ingest(self, digest: Digest, ciphertext: Iterable[Bytes], limit_bytes: int) -> None:
        """Keep a peer's ciphertext, if it decrypts to `digest` within `limit_bytes` of plaintext.

        Otherwise this raises `FormatError`, and the blob was never visible.
        """

        def verified() -> Iterator[Bytes]:
            decryptor = encryption.Decryptor(self._key, _CONTEXT)
            hasher = blake3()
            room = encryption.encrypted_size(limit_bytes)
            for piece in split(ciphertext):
                room -= len(piece)
                if room < 0:
                    raise FormatError(f"The blob {digest} is over its {limit_bytes:,}-byte limit.")
                hasher.update(decryptor.update(piece))
                yield piece
            hasher.update(decryptor.finalize())
            if hasher.hexdigest() != digest:
                raise FormatError(f"The blob sent as {digest} has another digest.")

        self.store.write(self._name(digest), verified())

    def _name(self, digest: Digest) -> str:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise FormatError(f"{digest[:80]!r} is not a digest: give 64 lower-case hex digits.")
        return f"{digest}.{self._fingerprint}"

    @contextmanager
    def _reading(self, digest: Digest) -> Iterator[None]:
        try:
            yield
        except MissingBlobError:
            raise MissingBlobError(f"No blob has the digest {digest}.") from None
        except encryption.DecryptionError:
            self.delete(digest)
            raise MissingBlobError(
                f"The stored blob {digest} was damaged, and has been deleted. Fetch it again."
            ) from None
