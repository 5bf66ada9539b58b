"""A stream to a server of the first release, made of one call for each message."""

import queue
import threading
import time
from collections.abc import Callable, Iterator

from tdml.core import TdmlError
from tdml.rpc import NotYetError, Peer, StreamClosedError
from tdml.services import messages
from tdml.services.relay_frames import Frame, Parcel, Want

_PAUSE_SECONDS = 0.25


class CallFrames:
    """Such a relay keeps each message on its disk, and never asks for one again."""

    def __init__(
        self, relay: Peer, attempt: messages.AttemptId, heed: Callable[[Frame], None]
    ) -> None:
        self._relay, self._attempt, self._heed = relay, attempt, heed
        self._changed = threading.Condition()
        self._wants: dict[int, Want] = {}
        self._asked: dict[int, int] = {}
        """By sender, the message that is being collected, or has been."""
        self._collected = queue.SimpleQueue[Parcel | TdmlError]()
        self._closed = False

    def send(self, frame: Frame) -> None:
        with self._changed:
            for want in frame.wants:
                if (before := self._wants.get(want.sender)) is None:
                    threading.Thread(target=self._collect, args=(want.sender,), daemon=True).start()
                if before is None or _progress(want) >= _progress(before):
                    self._wants[want.sender] = want
                if want.again:
                    self._asked.pop(want.sender, None)
            self._changed.notify_all()
        if frame.ping:  # each message was confirmed as it was sent
            self._heed(Frame(ping=frame.ping))

    def send_parcel(self, parcel: Parcel, wants: tuple[Want, ...] = ()) -> None:
        self.send(Frame(wants=wants))
        request, pieces = messages.SendRequest(self._attempt, parcel.envelope), parcel.pieces
        self._relay.stream(
            messages.SEND_MESSAGE, request, map(bytes, pieces), timeout=messages.CALL_SECONDS
        )

    def parcels(self) -> Iterator[Parcel]:
        while isinstance(collected := self._collected.get(), Parcel):
            yield collected
        raise collected

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._collected.put(StreamClosedError("This stream has been closed."))

    def _collect(self, sender: int) -> None:
        """To ask for a message is to let the relay drop the one before, which must be stored."""

        def is_due() -> bool:
            want = self._wants[sender]
            return self._asked.get(sender) != want.next <= min(want.stored, want.stop - 1)

        last = None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or is_due())
                if self._closed:
                    return None
                sequence = self._asked[sender] = self._wants[sender].next
            time.sleep(_PAUSE_SECONDS if sequence == last else 0)
            request, last = messages.ReceiveRequest(self._attempt, sender, sequence), sequence
            try:
                envelope, pieces = self._relay.stream(
                    messages.RECEIVE_MESSAGE, request, timeout=messages.CALL_SECONDS
                )
            except NotYetError:
                self._asked.pop(sender, None)
            except TdmlError as error:
                return self._collected.put(error)
            else:
                self._collected.put(Parcel(envelope, None, pieces))


def _progress(want: Want) -> tuple[int, int, int]:
    return want.next, want.stored, want.stop
