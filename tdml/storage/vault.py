"""Content-addressed blobs, encrypted at rest."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from blake3 import blake3

from tdml.core import (
    Bytes,
    DamagedFileError,
    Digest,
    FormatError,
    MissingBlobError,
    TdmlError,
    digest_of,
)
from tdml.core.streams import split
from tdml.crypto import encryption
from tdml.storage.store import Store

T = TypeVar("T")

_CONTEXT = b"blob"

_log = logging.getLogger(__name__)


class Vault:
    """The blobs in a store that one key opens. Vaults with other keys can share the store.

    A blob that is found damaged is deleted. With `copies`, each blob is written there too, and a
    read restores the first copy from the second. Its `MissingBlobError`s bear its `name`.
    """

    def __init__(
        self, store: Store, key: bytes, copies: Store | None = None, name: str = ""
    ) -> None:
        if len(key) != encryption.KEY_BYTES:
            raise TdmlError(f"A vault's key has {encryption.KEY_BYTES} bytes, not {len(key)}.")
        self.store, self.copies, self.name = store, copies, name
        self._key = bytes(key)
        self._fingerprint = encryption.derive_key(self._key, "fingerprint")[:8].hex()

    def __repr__(self) -> str:
        return f"Vault({self.store!r})"

    def __contains__(self, digest: Digest) -> bool:
        return any(store.exists(self._name(digest, store)) for store in self._stores)

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        hasher = blake3()

        def hashed() -> Iterator[Bytes]:
            for piece in split(pieces):
                hasher.update(piece)
                yield piece

        ciphertext = encryption.encrypt_stream(self._key, hashed(), _CONTEXT)
        self.store.write(lambda: self._name(hasher.hexdigest()), ciphertext)
        self.keep_copy(hasher.hexdigest())
        return hasher.hexdigest()

    def get(self, digest: Digest) -> bytearray:
        return self._read(digest, self._decrypt)

    def verify(self, digest: Digest) -> int:
        """Check a blob as `get` does, without holding it in memory. Returns its size."""
        return self._read(digest, self._check)

    def scrub(self, digest: Digest) -> None:
        """Check both copies, since a read looks at the second only once the first has failed."""
        self.verify(digest)
        if self.copies is not None:
            try:
                self._check(self.copies, digest)
            except (MissingBlobError, FormatError, DamagedFileError):
                _log.warning("The second copy of %s in %s is written afresh.", digest, self.store)
                self.keep_copy(digest)

    def size(self, digest: Digest) -> int:
        """The size of the plaintext, as far as the file's own size shows it."""
        return self._read(digest, self._size)

    def unsynced(self) -> "Vault":
        """The same blobs, for writes that a power cut may take unless they are `sync`ed."""
        return Vault(self.store.unsynced(), self._key, self.copies, self.name)

    def without_copies(self) -> "Vault":
        return Vault(self.store, self._key, name=self.name)

    def within(self, store: Store) -> "Vault":
        """Another vault with this key."""
        return Vault(store, self._key)

    def stored_name(self, digest: Digest) -> str:
        return self._name(digest)

    def move(self, digest: Digest, target: "Vault") -> None:
        """To a vault with this key in the same folder or bucket, without writing it again."""
        self.store.move(self._name(digest), target.store)
        self.drop_copy(digest)
        target.keep_copy(digest)

    def sync(self, digests: Iterable[Digest]) -> None:
        for digest in digests:
            self.store.sync(self._name(digest))

    def delete(self, digest: Digest) -> None:
        self.drop_copy(digest)
        self.store.delete(self._name(digest))

    def keep_copy(self, digest: Digest) -> None:
        if self.copies is not None:
            self.copies.write(self._name(digest, self.copies), self.ciphertext(digest))

    def drop_copy(self, digest: Digest) -> None:
        if self.copies is not None:
            self.copies.delete(self._name(digest, self.copies))

    def ciphertext(self, digest: Digest, offset: int = 0) -> Iterator[bytes]:
        """The blob as it is stored, from byte `offset` of that, for another vault to `ingest`.

        It is not checked: call `verify` first.
        """
        try:
            yield from self.store.read(self._name(digest), offset)
        except MissingBlobError:
            raise self._missing(digest) from None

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

        self.put_ciphertext(digest, verified())

    def encrypt(self, pieces: Iterable[Bytes]) -> list[bytes]:
        """A blob as `put` would store it, for one that is sent before it is stored."""
        return list(encryption.encrypt_stream(self._key, pieces, _CONTEXT))

    def decrypt(self, digest: Digest, ciphertext: Sequence[Bytes]) -> bytearray:
        """What `get` would give if that were stored. Any other blob is a `FormatError`."""
        size_bytes = encryption.plain_size(sum(map(len, ciphertext)))
        return self._plaintext(digest, ciphertext, size_bytes)

    def put_ciphertext(self, digest: Digest, ciphertext: Iterable[Bytes]) -> None:
        """Store, unchecked, what `encrypt` gave or `decrypt` has opened."""
        self.store.write(self._name(digest), ciphertext)
        self.keep_copy(digest)

    def _read(self, digest: Digest, read: Callable[[Store, Digest], T]) -> T:
        damaged, unreadable = False, None
        for store in self._stores:
            name = self._name(digest, store)
            with suppress(MissingBlobError):
                try:
                    found = read(store, digest)
                except encryption.DecryptionError:
                    _log.warning("The blob %s in %s is damaged.", digest, store)
                    damaged = True
                except DamagedFileError as error:  # its bytes may be sound, so it is not deleted
                    _log.warning("%s", error)
                    unreadable = error
                    continue
                else:
                    if store is not self.store:
                        self.store.write(self._name(digest), store.read(name))
                    return found
                store.delete(name)  # not sooner: the error holds the file open, which Windows minds
        raise unreadable or self._missing(digest, damaged=damaged)

    def _size(self, store: Store, digest: Digest) -> int:
        return encryption.plain_size(store.size(self._name(digest, store)))

    def _decrypt(self, store: Store, digest: Digest) -> bytearray:
        size_bytes = self._size(store, digest)
        return self._plaintext(digest, store.read(self._name(digest, store)), size_bytes)

    def _plaintext(self, digest: Digest, ciphertext: Iterable[Bytes], size_bytes: int) -> bytearray:
        blob = bytearray(size_bytes)
        decryptor, filled = encryption.Decryptor(self._key, _CONTEXT), 0
        for piece in ciphertext:
            filled += decryptor.update_into(piece, memoryview(blob)[filled:])
        blob[filled:] = decryptor.finalize()
        if digest_of(blob) != digest:
            raise encryption.DecryptionError
        return blob

    def _check(self, store: Store, digest: Digest) -> int:
        decryptor, hasher = encryption.Decryptor(self._key, _CONTEXT), blake3()
        for piece in store.read(self._name(digest, store)):
            hasher.update(decryptor.update(piece))
        if hasher.update(decryptor.finalize()).hexdigest() != digest:
            raise encryption.DecryptionError
        return self._size(store, digest)

    def _missing(self, digest: Digest, *, damaged: bool = False) -> MissingBlobError:
        error = MissingBlobError(
            f"The stored blob {digest} was damaged, and has been deleted."
            if damaged
            else f"No blob has the digest {digest}."
        )
        error.vault, error.digest = self.name, digest
        return error

    @property
    def _stores(self) -> tuple[Store, ...]:
        return (self.store,) if self.copies is None else (self.store, self.copies)

    def _name(self, digest: Digest, store: Store | None = None) -> str:
        """A second copy's differs, so that a search of the disk finds each blob once."""
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise FormatError(f"{digest[:80]!r} is not a digest: give 64 lower-case hex digits.")
        copy = store is not None and store is self.copies
        return f"{digest}{'-' if copy else '.'}{self._fingerprint}"
