"""A seat's end of its standing stream to one relay."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from tdml.core import AbandonedError, FormatError, TdmlError
from tdml.core.retry import retry
from tdml.rpc import NotYetError, Peer, PeerUnreachableError, UnknownMethodError
from tdml.services import messages
from tdml.services.relay_frames import (
    RELAY_STREAM,
    WINDOW,
    DuplexFrames,
    Frame,
    Frames,
    OwnRelay,
    Parcel,
    StreamRequest,
    Want,
)
from tdml_node.compute.relay_calls import CallFrames

_PAUSE_SECONDS = 1.0

_log = logging.getLogger(__name__)


class StreamOwner(Protocol):
    attempt: messages.AttemptId
    limit_bytes: int

    def wanted(self) -> bool: ...

    def accept(self, parcel: Parcel) -> None:
        """Take a sender's next message, or raise `FormatError` to have it sent again."""

    def recall(self, receiver: int, sequence: int) -> Parcel | None:
        """A message that was sent before, to send again. It may raise for now."""


class RelayStream:
    """After a cut it is opened again and goes on, until its owner no longer wants it."""

    def __init__(
        self, owner: StreamOwner, dial: Callable[[], Peer | OwnRelay], sent: Mapping[int, int]
    ) -> None:
        """`sent` counts, by receiver, the messages that went before."""
        self._owner, self._dial, self._sent = owner, dial, dict(sent)
        lock = threading.RLock()
        self._changed, self._chores = threading.Condition(lock), threading.Condition(lock)
        self._frames: Frames | None = None
        self._wants: dict[int, Want] = {}
        self._told: dict[int, Want] = {}
        self._refused: dict[int, int] = {}
        self._lacking: dict[int, int] = {}
        self._resent: dict[int, tuple[int, float]] = {}
        """By receiver, the last message that was sent again, and when it may be once more."""
        self._pings, self._answer = 0, Frame()
        self._unconfirmed = self._closed = False
        for loop in (self._read, self._do_chores):
            threading.Thread(target=loop, daemon=True).start()

    def ask(self, sender: int, first: int, stored: int, stop: int) -> None:
        """Have a sender's messages accepted in order, from `first` on and before `stop`."""
        with self._changed:
            want = self._wants.get(sender) or Want(sender)
            self._note(replace(want, stored=stored, next=max(first, want.next), stop=stop))

    def send(self, parcel: Parcel, *, confirm: bool) -> None:
        """With `confirm`, return only once the relay holds it. After an error, send it again."""
        message = parcel.envelope.message
        with self._changed:
            if not (frames := self._changed.wait_for(lambda: self._frames, _PAUSE_SECONDS)):
                raise PeerUnreachableError("There is no stream to the relay.")
            self._sent[message.receiver], self._unconfirmed = message.sequence + 1, True
            wants = self._news()
        try:
            frames.send_parcel(parcel, wants)
        except BaseException:
            frames.close()  # the next stream tells the wants afresh
            raise
        if confirm:
            self._confirm(frames)

    def flush(self) -> None:
        """Let the relay take what is on its way. It would otherwise have to ask for that."""
        if self._unconfirmed and (frames := self._frames):
            with suppress(TdmlError):
                self._confirm(frames)

    def close(self) -> None:
        with self._changed:
            self._closed, frames = True, self._frames
            self._chores.notify()
        if frames:
            frames.close()

    def _is_over(self) -> bool:
        return self._closed or not self._owner.wanted()

    def _confirm(self, frames: Frames) -> None:
        self._pings += 1
        frames.send(Frame(ping=self._pings))
        with self._changed:
            self._changed.wait_for(
                lambda: self._answer.ping == self._pings or self._frames is not frames,
                messages.CALL_SECONDS,
            )
        if self._answer.ping != self._pings:
            frames.close()
            raise PeerUnreachableError("The relay did not confirm a message.")
        if self._answer.declined:
            raise NotYetError("The relay is full.")
        self._unconfirmed = False

    def _read(self) -> None:
        def warn(error: Exception) -> None:
            if self._wants or self._unconfirmed:  # an idle stream ends with its attempt
                _log.warning("Job %d: the server's relay fails: %s", self._owner.attempt.job, error)

        def is_over(error: Exception) -> bool:
            return isinstance(error, AbandonedError) or self._is_over()

        with suppress(TdmlError):
            retry(self._run, on=TdmlError, stop_if=is_over, max_pause_seconds=0.5, warn=warn)

    def _run(self) -> None:
        frames = self._open()
        try:
            with self._changed:
                if self._closed:
                    return
                self._frames, self._told, self._lacking = frames, {}, {}
                self._changed.notify_all()
                self._chores.notify()
            for parcel in frames.parcels():
                self._take(parcel)
        finally:
            frames.close()
            with self._changed:
                self._frames = None
                self._changed.notify_all()

    def _open(self) -> Frames:
        owner, relay, seconds = self._owner, self._dial(), messages.CALL_SECONDS
        request = StreamRequest(owner.attempt, dict(self._sent))
        if not isinstance(relay, Peer):
            return relay.attach(request, self._heed)
        try:
            duplex = relay.open(RELAY_STREAM, request, timeout=seconds)
        except UnknownMethodError:
            return CallFrames(relay, owner.attempt, self._heed)
        return DuplexFrames(duplex, self._heed, owner.limit_bytes, seconds)

    def _heed(self, frame: Frame) -> None:
        if frame.ping or frame.lacking:
            with self._changed:
                self._answer = frame if frame.ping else self._answer
                self._lacking.update(frame.lacking)
                (self._chores if frame.lacking else self._changed).notify_all()

    def _take(self, parcel: Parcel) -> None:
        message = parcel.envelope.message
        want = self._wants.get(message.sender)
        if not (want and want.next == message.sequence < want.stop):
            return  # it was on its way behind a damaged one
        try:
            self._owner.accept(parcel)
        except FormatError as error:
            if self._refused.get(want.sender) != want.next:
                _log.warning("Job %d: a message is refused: %s", self._owner.attempt.job, error)
            self._refused[want.sender] = want.next
            with self._changed:
                self._told.pop(want.sender, None)
                self._note(replace(self._wants[want.sender], again=True))
        else:
            with self._changed:
                self._note(replace(self._wants[want.sender], next=want.next + 1, again=False))

    def _note(self, want: Want) -> None:
        self._wants[want.sender] = want
        if self._is_urgent(want):
            self._chores.notify()

    def _is_urgent(self, want: Want) -> bool:
        """Any other news can wait for the next message that goes out."""
        if (told := self._told.get(want.sender)) is None:
            return True
        if isinstance(self._frames, CallFrames):
            return want != told
        return want.stop > told.stop and want.next + WINDOW // 2 > told.stop

    def _news(self) -> tuple[Want, ...]:
        news = tuple(want for n, want in self._wants.items() if self._told.get(n) != want)
        for want in news:
            self._told[want.sender] = self._wants[want.sender] = replace(want, again=False)
        return news

    def _do_chores(self) -> None:
        def has_chores() -> bool:
            urgent = any(map(self._is_urgent, self._wants.values()))
            return bool(self._frames and (urgent or self._due_again()))

        while not self._is_over():
            with self._chores:
                self._chores.wait_for(lambda: self._closed or has_chores(), _PAUSE_SECONDS)
                if not (has_chores() and (frames := self._frames)):
                    continue
                wants, again = self._news(), self._due_again()
            with suppress(TdmlError):
                if wants:
                    frames.send(Frame(wants=wants))
                if again:
                    self._send_again(frames, *again)
        self.close()

    def _due_again(self) -> tuple[int, int] | None:
        for receiver, sequence in self._lacking.items():
            last, not_before = self._resent.get(receiver, (-1, -math.inf))
            if sequence != last or time.monotonic() >= not_before:
                return receiver, sequence
        return None

    def _send_again(self, frames: Frames, receiver: int, sequence: int) -> None:
        self._resent[receiver] = sequence, time.monotonic() + _PAUSE_SECONDS
        parcel = self._owner.recall(receiver, sequence)
        with self._changed:
            if self._frames is frames and self._lacking.get(receiver) == sequence:
                del self._lacking[receiver]
        if parcel:
            frames.send_parcel(parcel)
