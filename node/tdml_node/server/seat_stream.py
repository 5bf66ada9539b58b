"""A relay's end of one seat's standing stream."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from tdml.core import Bytes, FormatError, MissingBlobError, StorageError, TdmlError
from tdml.rpc import Duplex, StreamClosedError
from tdml.rpc.errors import NotYetError
from tdml.services.relay_frames import WINDOW, DuplexFrames, Frame, Parcel, Want
from tdml_node.server.mailboxes import Awaited, Mailboxes

_UNREADABLE = MissingBlobError, StorageError, FormatError
"""What a message raises as it is read, if its file is gone or cut short."""


@dataclass
class _Window:
    stored: int = 0
    next: int = 0
    stop: int = 0


class _RelayEnd:
    """What a relay knows of one stream, however that travels. `answer` takes a ping's reply."""

    def __init__(self, mailboxes: Mailboxes, rank: int, answer: Callable[[Frame], None]) -> None:
        self._mailboxes, self._rank, self._answer = mailboxes, rank, answer
        self._windows: dict[int, _Window] = {}
        self._told: dict[int, Awaited] = {}
        self._declined = self.ended = False

    def put(self, parcel: Parcel) -> None:
        try:
            self._mailboxes.put(self._rank, parcel)
        except (NotYetError, StorageError):  # it is asked for when its receiver is ready
            self._declined = True

    def heed(self, frame: Frame) -> None:
        for want in frame.wants:
            self._move_window(want)
        if frame.ping:
            declined, self._declined = self._declined, False
            self._answer(Frame(ping=frame.ping, declined=declined))

    def outgoing(self) -> Iterator[Frame | Parcel]:
        """What is due to the seat, as it comes, until the stream has ended."""
        while isinstance(due := self._mailboxes.wait(self._rank, self._due), Frame | Parcel):
            yield due

    def discard(self, parcel: Parcel) -> None:
        message = parcel.envelope.message
        self._mailboxes.discard(message.sender, message.receiver, message.sequence)

    def end(self) -> None:
        self.ended = True
        self._mailboxes.wake(self._rank)

    def _move_window(self, want: Want) -> None:
        """A seat sends from several threads, so an older want can come after a newer one."""
        with self._mailboxes.lock:
            window = self._windows.get(want.sender) or _Window()
            due = window.next if window.next < window.stop else None
            window.stored = max(window.stored, want.stored)
            window.stop = min(max(window.stop, want.stop), window.stored + WINDOW)
            window.next = max(want.next, window.stored, 0 if want.again else window.next)
            self._mailboxes.note_stored(want.sender, self._rank, window.stored)
            self._windows[want.sender] = window
            if want.again:
                self._mailboxes.discard(want.sender, self._rank, want.next)
            if want.again or window.next != due:
                self._mailboxes.wake(self._rank)

    def _due(self) -> Frame | Parcel | bool:
        """What to send next. Otherwise, whether the stream has ended."""
        if self.ended:
            return True
        told, self._told = self._told, self._mailboxes.lacking(self._rank)
        if news := [(n, each.sequence) for n, each in self._told.items() if told.get(n) != each]:
            return Frame(lacking=tuple(news))
        for sender, window in self._windows.items():
            has_room = window.next < window.stop
            if has_room and (parcel := self._mailboxes.find(sender, self._rank, window.next)):
                window.next += 1
                self._windows[sender] = self._windows.pop(sender)  # senders take turns
                return parcel
        return False


class SeatStream:
    """It reads without ever waiting for another seat, and writes from a thread of its own."""

    def __init__(self, mailboxes: Mailboxes, rank: int, duplex: Duplex[Frame, Frame]) -> None:
        self._mailboxes, self._rank = mailboxes, rank
        self._end = _RelayEnd(mailboxes, rank, duplex.send)
        self._frames = DuplexFrames(duplex, self._end.heed, mailboxes.limit_bytes)

    def serve(self) -> None:
        """Until the stream is cut, or the mailboxes are closed."""
        threading.Thread(target=self._write, daemon=True).start()
        try:
            with self._mailboxes.attached(self._rank, self._frames.close):
                for parcel in self._frames.parcels():
                    self._end.put(parcel)
        finally:
            self._end.end()

    def _write(self) -> None:
        try:
            with suppress(TdmlError):
                for due in self._end.outgoing():
                    self._send(due)
        finally:
            if not self._end.ended:  # or the seat would not hear why it was refused
                self._frames.close()

    def _send(self, due: Frame | Parcel) -> None:
        if isinstance(due, Frame):
            return self._frames.send(due)
        try:
            self._frames.send_parcel(due)
        except _UNREADABLE:
            self._end.discard(due)
            raise


class OwnFrames:
    """The `Frames` of the server's own seat. Payloads pass uncopied, in that seat's threads."""

    def __init__(self, mailboxes: Mailboxes, rank: int, heed: Callable[[Frame], None]) -> None:
        self._mailboxes, self._rank, self._heed = mailboxes, rank, heed
        self._end = _RelayEnd(mailboxes, rank, heed)

    def send(self, frame: Frame) -> None:
        if self._end.ended:
            raise StreamClosedError("This stream has been closed.")
        self._end.heed(frame)

    def send_parcel(self, parcel: Parcel, wants: tuple[Want, ...] = ()) -> None:
        self.send(Frame(wants=wants))
        self._end.put(parcel)

    def parcels(self) -> Iterator[Parcel]:
        with self._mailboxes.attached(self._rank, self.close):
            for due in self._end.outgoing():
                if isinstance(due, Frame):
                    self._heed(due)
                else:
                    yield due._replace(pieces=self._read(due))
        raise StreamClosedError("This stream has been closed.")

    def close(self) -> None:
        self._end.end()

    def _read(self, parcel: Parcel) -> Iterator[Bytes]:
        try:
            yield from parcel.pieces
        except _UNREADABLE:
            self._end.discard(parcel)
            raise
