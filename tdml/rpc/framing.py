"""A record and its payload as gRPC messages. Each message is a `Part`, in MessagePack."""

from collections.abc import Iterable, Iterator

import msgspec

from tdml.core import Bytes, FormatError, records
from tdml.core.streams import PIECE_BYTES, regroup
from tdml.rpc.errors import StreamClosedError
from tdml.rpc.limits import MAX_RECORD_BYTES


class Part(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    record: bytes
    """In the first part only."""
    piece: bytes
    last: bool
    """gRPC for Python can show a cancelled stream as a finished one, so the end is marked."""


_DECODER = msgspec.msgpack.Decoder(Part)


def encode_record(record: object) -> bytes:
    data = records.encode(record)
    if len(data) > MAX_RECORD_BYTES:
        raise FormatError(
            f"This {type(record).__name__} takes {len(data):,} bytes, and a call carries a record "
            f"of at most {MAX_RECORD_BYTES:,}. Send the bulk of it as a payload or a blob."
        )
    return data


def write(record: object, payload: Bytes | Iterable[Bytes] = ()) -> Iterator[bytes]:
    """Each message costs both sides thread switches, so a short payload travels with its record."""
    head = encode_record(record)
    for piece in regroup(payload):
        if len(head) + len(piece) > MAX_RECORD_BYTES:
            yield msgspec.msgpack.encode(Part(head, b"", last=False))
            head = b""
        last = len(piece) < PIECE_BYTES
        yield msgspec.msgpack.encode(Part(head, piece, last))
        if last:
            return
        head = b""
    yield msgspec.msgpack.encode(Part(head, b"", last=True))


def next_part(messages: Iterator[bytes]) -> Part:
    if (message := next(messages, None)) is None:
        raise StreamClosedError("The other side has ended the call.")
    try:
        return _DECODER.decode(message)
    except msgspec.DecodeError as error:
        raise FormatError(f"Not a valid message of a call: {error}") from None


def payload_of(part: Part, messages: Iterator[bytes]) -> Iterator[bytes]:
    """The pieces of the payload that begins in `part`. One that is cut short raises."""
    while True:
        if part.piece:
            yield part.piece
        if part.last:
            return
        part = next_part(messages)
