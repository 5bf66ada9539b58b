"""Frozen typed records, and the one versioned encoding in which they are stored and sent."""

from itertools import accumulate
from typing import TypeVar

import msgspec

from tdml.digests import Bytes, Digest, digest_of
from tdml.errors import FormatError

FORMAT_VERSION = 1
MAX_DEPTH = 200

T = TypeVar("T")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """Defaults are left out of the encoding, so a new optional field changes no old digest.

    msgspec knows a default by identity. In a record that is signed, or hashed again after it is
    decoded, a default must therefore be None, a bool, a small integer or empty.
    """


class _Envelope(Record, frozen=True):
    version: int
    body: msgspec.Raw


def encode(record: object) -> bytes:
    """Canonical JSON: equal records give equal bytes. Floats must be finite."""
    body = msgspec.json.encode(msgspec.to_builtins(record, str_keys=True), order="deterministic")
    return msgspec.json.encode(_Envelope(FORMAT_VERSION, msgspec.Raw(body)))


def decode(data: Bytes, kind: type[T]) -> T:
    """Parse and type-check untrusted bytes. Every failure is a `FormatError`."""
    name = getattr(kind, "__name__", "record")
    if _too_deep(bytes(data)):
        raise FormatError(f"Not a valid {name}: it nests more than {MAX_DEPTH} levels deep.")
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.version != FORMAT_VERSION:
            raise FormatError(
                f"This {name} has format version {envelope.version}, and this release of TDML "
                f"reads version {FORMAT_VERSION}. Upgrade TDML to open it."
            )
        return msgspec.json.decode(envelope.body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"Not a valid {name}: {error}") from None


def _too_deep(data: bytes) -> bool:
    """Ethereum libraries lift the recursion limit so far that parsing could overflow the stack."""
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.translate(None, _NOT_STRUCTURE).split(b'"')[::2])
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in outside_strings)
    return any(depth > MAX_DEPTH for depth in depths)


def digest_record(record: object) -> Digest:
    return digest_of(encode(record))
