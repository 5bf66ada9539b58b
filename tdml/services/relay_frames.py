"""What travels on the standing stream between a seat and a relay.

Messages go both ways, in frames that hold their encrypted payloads. A receiver says which it
`wants`. A relay that lacks one of those says so to its sender, who has it on its disk. That one
rule mends a cut stream, a restart of any party, a full relay and a damaged payload.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, NamedTuple, NoReturn, Protocol

from msgspec import Meta

from tdml.core import Bytes, FormatError
from tdml.core.records import OpenRecord
from tdml.core.streams import PieceReader
from tdml.proof.trace import Envelope
from tdml.protocol.terms import MAX_SEATS
from tdml.rpc import Duplex, DuplexMethod
from tdml.services.messages import AttemptId, HeartbeatAges

WINDOW = 8
"""The most messages of one sender that a relay passes on before any of them is acknowledged."""
FRAME_BYTES = 10**6
SIGNATURE_BYTES = 65

Rank = Annotated[int, Meta(ge=0, lt=MAX_SEATS)]
_Count = Annotated[int, Meta(ge=0, lt=2**40)]


class Parcel(NamedTuple):
    """A message with its payload, which is encrypted with the key of the job's trainers."""

    envelope: Envelope
    size_bytes: int | None
    """The calls of the first release do not give it."""
    pieces: Iterable[Bytes]


class Want(OpenRecord, frozen=True):
    """A receiver's place in one sender's messages, by their sequence numbers."""

    sender: Rank
    stored: _Count = 0
    """The relay may drop those before this one."""
    next: _Count = 0
    stop: _Count = 0
    """The receiver has room for those before this one."""
    again: bool = False
    """What came as `next` was damaged, so its sender should send it again."""


class Frame(OpenRecord, frozen=True):
    envelope: Envelope | None = None
    """Begins a message. Its payload fills this frame and as many later ones as it needs."""
    size_bytes: _Count = 0
    wants: tuple[Want, ...] = ()
    lacking: tuple[tuple[Rank, _Count], ...] = ()
    """From a relay: the receiver and sequence number of each message to send again."""
    ping: _Count = 0
    """A relay sends this number back once it has dealt with all that came before."""
    declined: bool = False
    """With that answer: it had no room for a message since the last one."""


class StreamRequest(OpenRecord, frozen=True):
    attempt: AttemptId
    sent: dict[Rank, _Count] = {}  # noqa: RUF012
    """By receiver, how many messages the caller has sent before this stream."""


RELAY_STREAM = DuplexMethod("relay.stream", StreamRequest, Frame, Frame)


class Frames(Protocol):
    """One end of a stream. Any thread may send or close, and one reads `parcels`."""

    def send(self, frame: Frame) -> None: ...

    def send_parcel(self, parcel: Parcel, wants: tuple[Want, ...] = ()) -> None: ...

    def parcels(self) -> Iterator[Parcel]:
        """It raises when the stream ends. What is left unread of a payload is skipped."""

    def close(self) -> None: ...


class OwnRelay(Protocol):
    """A server's relay, for that server's own seat. A host often cannot dial its own address."""

    def attach(self, request: StreamRequest, heed: Callable[[Frame], None]) -> Frames: ...

    def own_heartbeat(self, attempt: AttemptId) -> HeartbeatAges: ...


class DuplexFrames:
    """`heed` is given each frame that comes, before any of its payload is read."""

    def __init__(
        self,
        duplex: Duplex[Frame, Frame],
        heed: Callable[[Frame], None],
        limit_bytes: int,
        timeout: float | None = None,
    ) -> None:
        self._duplex, self._heed = duplex, heed
        self._limit_bytes, self._timeout = limit_bytes, timeout
        self._sending = threading.Lock()
        self._broken: FormatError | None = None

    def send(self, frame: Frame) -> None:
        self._duplex.send(frame, timeout=self._timeout)

    def send_parcel(self, parcel: Parcel, wants: tuple[Want, ...] = ()) -> None:
        reader, size_bytes = PieceReader(parcel.pieces), parcel.size_bytes or 0
        frame = Frame(parcel.envelope, size_bytes, wants)
        with self._sending:
            try:
                for start in range(0, size_bytes, FRAME_BYTES):
                    piece = list(reader.take(min(FRAME_BYTES, size_bytes - start)))
                    self._duplex.send(frame, piece, timeout=self._timeout)
                    frame = Frame()
            except BaseException:
                self.close()
                raise

    def parcels(self) -> Iterator[Parcel]:
        while True:
            frame, piece = self._next_piece()
            if not frame.envelope or len(frame.envelope.signature) != SIGNATURE_BYTES:
                self._refuse("A payload came without a signed message.")
            if frame.size_bytes > self._limit_bytes:
                self._refuse(f"No message of this job has more than {self._limit_bytes:,} bytes.")
            pieces = self._pieces(piece, frame.size_bytes)
            yield Parcel(frame.envelope, frame.size_bytes, pieces)
            for _ in pieces:
                pass

    def close(self) -> None:
        self._duplex.close()

    def _pieces(self, piece: bytearray, left_bytes: int) -> Iterator[bytearray]:
        while True:
            if len(piece) != min(FRAME_BYTES, left_bytes):
                self._refuse("A payload does not have the size that its sender declared.")
            yield piece
            if not (left_bytes := left_bytes - len(piece)):
                return
            _, piece = self._next_piece()

    def _next_piece(self) -> tuple[Frame, bytearray]:
        while not self._broken:  # whoever read the last payload may have caught that
            frame, piece = self._duplex.receive(limit_bytes=FRAME_BYTES)
            self._heed(frame)
            if piece:
                return frame, piece
        raise self._broken

    def _refuse(self, cause: str) -> NoReturn:
        self._broken = FormatError(cause)
        raise self._broken
