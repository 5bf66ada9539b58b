"""Frozen typed records, and the one encoding in which they are stored and sent."""

from itertools import accumulate
from typing import Any, ClassVar, Self, TypeVar

import msgspec

from tdml.core.digests import Bytes, Digest, digest_of
from tdml.core.errors import FormatError, LaterFormatError

MAX_DEPTH = 200

T = TypeVar("T")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Refuses a field that it does not know, which might have changed a result or a payment.

    Each kind has format versions of its own, and a record is written in the oldest that can hold
    it. An earlier release therefore reads it whole, or is told to upgrade.

    Defaults are left out of the encoding, so a new optional field changes no old digest. msgspec
    knows a default by identity. In a record that is signed, or hashed again after it is decoded,
    a default must therefore be None, a bool, a small integer or empty.
    """

    LATEST_FORMAT: ClassVar[int] = 1

    def format_version(self) -> int:
        return 1

    def to_stored(self) -> "Record":
        """The record as its format version lays it out."""
        return self

    @classmethod
    def from_stored(cls, version: int, body: msgspec.Raw) -> Self:
        return msgspec.json.decode(body, type=cls)


class OpenRecord(Record, frozen=True, forbid_unknown_fields=False):
    """Passes over fields that a later release has added. It decides no arithmetic or money."""


class _Envelope(Record, frozen=True):
    version: int
    body: msgspec.Raw


def encode(record: object) -> bytes:
    """Canonical JSON: equal records give equal bytes. Floats must be finite."""
    version = 1
    if isinstance(record, Record):
        version, record = record.format_version(), record.to_stored()
    body = msgspec.json.encode(msgspec.to_builtins(record, str_keys=True), order="deterministic")
    return msgspec.json.encode(_Envelope(version, msgspec.Raw(body)))


def decode(data: Bytes, kind: type[T]) -> T:
    """Parse and type-check untrusted bytes. Every failure is a `FormatError`."""
    name = getattr(kind, "__name__", "record")
    if too_deep(bytes(data)):
        raise FormatError(f"Not a valid {name}: it nests more than {MAX_DEPTH} levels deep.")
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        version, latest = envelope.version, getattr(kind, "LATEST_FORMAT", 1)
        if not 1 <= version <= latest:
            raise LaterFormatError(
                f"This {name} has format version {version}, and this release of TDML "
                f"reads up to version {latest}. Upgrade TDML to open it."
            )
        if latest == 1:
            return msgspec.json.decode(envelope.body, type=kind)
        record: Any = kind.from_stored(version, envelope.body)  # type: ignore[attr-defined]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"Not a valid {name}: {error}") from None
    # Or a new field under an old number would mean one thing here, and another to an old node.
    if record.format_version() != version:
        raise FormatError(f"Not a valid {name}: its fields are not those of version {version}.")
    return record  # type: ignore[no-any-return]


def too_deep(data: bytes) -> bool:
    """Ethereum libraries lift the recursion limit so far that parsing could overflow the stack."""
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.translate(None, _NOT_STRUCTURE).split(b'"')[::2])
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in outside_strings)
    return any(depth > MAX_DEPTH for depth in depths)


def digest_record(record: object) -> Digest:
    return digest_of(encode(record))
