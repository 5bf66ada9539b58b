"""Encryption: HPKE to a node's public key, and a streaming AEAD under a shared key."""

import secrets
from collections.abc import Iterable, Iterator

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tdml.core import Bytes, FormatError
from tdml.core.streams import split

KEY_BYTES = 32

_MAGIC = b"TDML"
_VERSION = 1
_PREFIX = _MAGIC + bytes([_VERSION])
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)

# Cobblestone's layout: a salt and a key commitment, then tagged chunks, of which the last is short.
_HEADER_BYTES = len(_PREFIX) + 56
_CHUNK_BYTES = 16 * 1024
_TAG_BYTES = 16


class DecryptionError(FormatError):
    """Ciphertext was altered or cut short, or was encrypted for another key or context."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message or "Cannot decrypt these bytes: they are damaged, or meant for another key."
        )


def new_key() -> bytes:
    return secrets.token_bytes(KEY_BYTES)


def derive_key(secret: bytes, label: str) -> bytes:
    """A key that tells nothing about `secret`, or about the key for any other label."""
    return HKDF(SHA256(), KEY_BYTES, salt=b"TDML keys 1", info=label.encode()).derive(secret)


def encrypt_to(public_key: bytes, data: Bytes, context: bytes) -> bytes:
    """Bytes that only the key's owner can open, under this context. They do not name a sender."""
    try:
        recipient = X25519PublicKey.from_public_bytes(public_key)
        return _PREFIX + _SUITE.encrypt(data, recipient, _PREFIX + context)
    except ValueError:
        raise FormatError(
            f"These {len(public_key)} bytes are no X25519 key. Its node must register again."
        ) from None


def decrypt_with(private_key: X25519PrivateKey, data: Bytes, context: bytes) -> bytes:
    _check_prefix(bytes(data[: len(_PREFIX)]))
    try:
        return _SUITE.decrypt(data[len(_PREFIX) :], private_key, _PREFIX + context)
    except (InvalidTag, ValueError):
        raise DecryptionError from None


def encrypt_stream(key: bytes, pieces: Iterable[Bytes], context: bytes) -> Iterator[bytes]:
    encryptor = Cobblestone256Encryptor(key, _PREFIX + context)
    yield _PREFIX
    for piece in split(pieces):
        yield encryptor.update(piece)
    yield encryptor.finalize()


class Decryptor:
    """Decrypts what `encrypt_stream` wrote. Only `finalize` shows that no piece is missing."""

    def __init__(self, key: bytes, context: bytes) -> None:
        self._decryptor = Cobblestone256Decryptor(key, _PREFIX + context)
        self._prefix = b""

    def update(self, piece: Bytes) -> bytes:
        try:
            return self._decryptor.update(self._after_prefix(piece))
        except InvalidTag:
            raise DecryptionError from None

    def update_into(self, piece: Bytes, room: memoryview) -> int:
        """As `update`, with no copy. Plaintext that overflows `room` counts as damage."""
        try:
            return self._decryptor.update_into(self._after_prefix(piece), room)
        except (InvalidTag, ValueError):
            raise DecryptionError from None

    def finalize(self) -> bytes:
        try:
            return self._decryptor.finalize()
        except InvalidTag:
            raise DecryptionError from None

    def _after_prefix(self, piece: Bytes) -> memoryview:
        view = memoryview(piece)
        if lacking := len(_PREFIX) - len(self._prefix):
            self._prefix += view[:lacking]
            view = view[lacking:]
            if len(self._prefix) == len(_PREFIX):
                _check_prefix(self._prefix)
        return view


def encrypted_size(plain_bytes: int) -> int:
    return _HEADER_BYTES + plain_bytes + _TAG_BYTES * (plain_bytes // _CHUNK_BYTES + 1)


def plain_size(encrypted_bytes: int) -> int:
    """The inverse of `encrypted_size`."""
    chunks, rest = divmod(encrypted_bytes - _HEADER_BYTES - _TAG_BYTES, _CHUNK_BYTES + _TAG_BYTES)
    if chunks < 0 or rest >= _CHUNK_BYTES:
        raise DecryptionError
    return chunks * _CHUNK_BYTES + rest


def _check_prefix(prefix: bytes) -> None:
    # One flipped bit is damage, so a later version's number must differ from this one's in two.
    if prefix[:-1] != _MAGIC or (prefix[-1] ^ _VERSION).bit_count() == 1:
        raise DecryptionError
    if prefix[-1] != _VERSION:
        raise FormatError(
            f"This ciphertext has format version {prefix[-1]}, and this release of TDML reads "
            f"version {_VERSION}. Upgrade TDML to open it."
        )
