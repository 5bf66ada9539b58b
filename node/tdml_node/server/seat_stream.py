"""A relay's end of one seat's standing stream."""

import threading
from contextlib import suppress
from dataclasses import dataclass

from tdml.core import FormatError, MissingBlobError, StorageError, TdmlError
from tdml.rpc import Duplex
from tdml.rpc.errors import NotYetError
from tdml.services.relay_frames import WINDOW, DuplexFrames, Frame, Parcel, Want
from tdml_node.server.mailboxes import Awaited, Mailboxes


@dataclass
class _Window:
    stored: int = 0
    next: int = 0
    stop: int = 0


class SeatStream:
    """It reads without ever waiting for another seat, and writes from a thread of its own."""

    def __init__(self, mailboxes: Mailboxes, rank: int, duplex: Duplex[Frame, Frame]) -> None:
        self._mailboxes, self._rank = mailboxes, rank
        self._frames = DuplexFrames(duplex, self._heed, mailboxes.limit_bytes)
        self._windows: dict[int, _Window] = {}
        self._told: dict[int, Awaited] = {}
        self._declined = self._ended = False

    def serve(self) -> None:
        """Until the stream is cut, or the mailboxes are closed."""
        threading.Thread(target=self._write, daemon=True).start()
        try:
            with self._mailboxes.attached(self._rank, self._frames.close):
                for parcel in self._frames.parcels():
                    self._put(parcel)
        finally:
            self._ended = True
            self._mailboxes.wake(self._rank)

    def _put(self, parcel: Parcel) -> None:
        try:
            self._mailboxes.put(self._rank, parcel)
        except (NotYetError, StorageError):  # it is asked for when its receiver is ready
            self._declined = True

    def _heed(self, frame: Frame) -> None:
        for want in frame.wants:
            self._move_window(want)
        if frame.ping:
            declined, self._declined = self._declined, False
            self._frames.send(Frame(ping=frame.ping, declined=declined))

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

    def _write(self) -> None:
        try:
            with suppress(TdmlError):
                while isinstance(
                    due := self._mailboxes.wait(self._rank, self._due), Frame | Parcel
                ):
                    self._send(due)
        finally:
            if not self._ended:  # or the seat would not hear why it was refused
                self._frames.close()

    def _due(self) -> Frame | Parcel | bool:
        """What to send next. Otherwise, whether the stream has ended."""
        if self._ended:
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

    def _send(self, due: Frame | Parcel) -> None:
        if isinstance(due, Frame):
            return self._frames.send(due)
        try:
            self._frames.send_parcel(due)
        except (MissingBlobError, StorageError, FormatError):  # its file is gone, or cut short
            message = due.envelope.message
            self._mailboxes.discard(message.sender, message.receiver, message.sequence)
            raise
