"""The messages that a relay holds for one group of seats, until their receivers have stored them.

They are encrypted and signed, so the server can neither read nor alter them. They wait in memory,
and on the disk if they are large, if memory is short, or if their sender cannot send them again.
"""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from tdml.core import Bytes, FormatError, MissingBlobError, StorageError, decode, encode
from tdml.proof.trace import Envelope, Message
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.services.relay_frames import SIGNATURE_BYTES, WINDOW, Parcel
from tdml.storage.folder import FolderStore
from tdml.wallet import Address

T = TypeVar("T")
Routes = Mapping[tuple[int, int], Address]
"""Each pair of a sender's and a receiver's rank that has a mailbox, with the sender's address."""

MAX_STREAMS = 4
"""For each seat. A stream that is never read keeps one message in memory beyond the quota."""
_OVERHEAD_BYTES = 8192
"""What a message is charged besides its payload, so that many empty ones fill a relay too."""


class Quota:
    """Bytes that all of a relay's mailboxes share, in all its jobs.

    No sender may hold more than is left free. So one takes half at most, and the rest have room.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self.used_bytes = limit_bytes, 0
        self._held_bytes = Counter[Address]()
        self._lock = threading.Lock()

    def take(self, sender: Address, size_bytes: int, *, beyond_limit: bool = False) -> bool:
        with self._lock:
            free_bytes = self.limit_bytes - self.used_bytes - size_bytes
            if granted := beyond_limit or self._held_bytes[sender] + size_bytes <= free_bytes:
                self.used_bytes += size_bytes
                self._held_bytes[sender] += size_bytes
            return granted

    def give(self, sender: Address, size_bytes: int) -> None:
        with self._lock:
            self.used_bytes -= size_bytes
            self._held_bytes[sender] -= size_bytes
            if not self._held_bytes[sender]:
                del self._held_bytes[sender]


def routes_between(seats: Mapping[int, Address], own: Address) -> Routes:
    """`seats` are a group's, by rank. A server that is one of them relays only its own messages."""
    computes = own in seats.values()
    return {
        (sender, receiver): seats[sender]
        for sender, receiver in itertools.permutations(seats, 2)
        if not computes or own in (seats[sender], seats[receiver])
    }


class Awaited(NamedTuple):
    sequence: int
    serial: int
    """Tells one wait for a message from the next."""


class _Held(NamedTuple):
    envelope: Envelope
    size_bytes: int
    pieces: list[Bytes] | None
    """None if it is on the disk."""


class Mailboxes:
    """One for each of `routes`. No seat waits here for another, so none can block the rest.

    A full relay declines a message, unless its receiver is waiting for that very one. Two seats
    can abuse that, so a mailbox holds at most `WINDOW` of those, and takes one at a time.
    """

    def __init__(
        self, routes: Routes, folder: FolderStore, memory: Quota, disk: Quota, limit_bytes: int
    ) -> None:
        self.limit_bytes, self._closed = limit_bytes, False
        self.lock = threading.RLock()
        self._routes, self._folder, self._memory, self._disk = routes, folder, memory, disk
        self._changed = defaultdict[int, threading.Condition](
            partial(threading.Condition, self.lock)
        )
        self._held = defaultdict[tuple[int, int], dict[int, _Held]](dict)
        self._stored: dict[tuple[int, int], int] = {}
        self._sent: dict[tuple[int, int], int] = {}
        self._awaited = defaultdict[int, dict[int, Awaited]](dict)
        """By sender and then receiver, what was looked for in vain."""
        self._admitting: set[tuple[int, int]] = set()
        self._admitted = defaultdict[tuple[int, int], list[int]](list)
        """The latest messages that went to the disk whatever the quota, oldest first."""
        self._serials = itertools.count()
        self._streams = defaultdict[int, list[Callable[[], None]]](list)
        self._load()

    @contextmanager
    def attached(self, rank: int, close: Callable[[], None]) -> Iterator[None]:
        """A seat's stream is closed with the mailboxes, or once the seat has enough newer ones."""
        with self.lock:
            if self._closed:
                raise RefusedError("That round is over.")
            (streams := self._streams[rank]).append(close)
            oldest = streams.pop(0) if len(streams) > MAX_STREAMS else None
        if oldest:
            oldest()
        try:
            yield
        finally:
            with self.lock, suppress(ValueError):
                streams.remove(close)

    def put(self, sender: int, parcel: Parcel) -> None:
        """Raises `NotYetError` if there is no room. It may leave the payload unread."""
        message = parcel.envelope.message
        pair, sequence = (sender, message.receiver), message.sequence
        if message.sender != sender or pair not in self._routes or not 0 <= sequence < 2**40:
            raise RefusedError("A stage sends only its own messages, to stages of its pipeline.")
        if len(parcel.envelope.signature) != SIGNATURE_BYTES:  # it would end the receiver's stream
            raise RefusedError(f"A message must have a signature of {SIGNATURE_BYTES} bytes.")
        with self.lock:
            needless = sequence < self._stored.get(pair, 0) or sequence in self._held[pair]
            if exempt := self._is_awaited(message) and pair not in self._admitting:
                self._admitting.add(pair)
        held = None
        try:
            held = None if needless else self._take_in(parcel, beyond_limit=exempt)
        finally:
            with self.lock:
                if exempt:
                    self._admitting.remove(pair)
                if held:
                    self._add(held)
                    if exempt and held.pieces is None:
                        self._note_admitted(pair, sequence)
                self._sent[pair] = max(self._sent.get(pair, 0), sequence + 1)
                if self._is_awaited(message):
                    del self._awaited[sender][message.receiver]
                self.wake(message.receiver)
                if self.lacking(sender):
                    self.wake(sender)

    def find(self, sender: int, receiver: int, sequence: int) -> Parcel | None:
        """The message, if it is here. Otherwise it is awaited from now on."""
        with self.lock:
            if held := self._held[sender, receiver].get(sequence):
                pieces = held.pieces or self._folder.read(_name(held.envelope.message))
                return Parcel(held.envelope, held.size_bytes, pieces)
            before = self._awaited[sender].get(receiver)
            if before is None or before.sequence != sequence:
                self._awaited[sender][receiver] = Awaited(sequence, next(self._serials))
                if sequence < self._sent.get((sender, receiver), 0):
                    self.wake(sender)
            return None

    def lacking(self, sender: int) -> dict[int, Awaited]:
        """By receiver, what is awaited although it has been sent."""
        with self.lock:
            return {
                receiver: awaited
                for receiver, awaited in self._awaited[sender].items()
                if awaited.sequence < self._sent.get((sender, receiver), 0)
            }

    def note_sent(self, sender: int, counts: Mapping[int, int]) -> None:
        with self.lock:
            for receiver, count in counts.items():
                self._check_route(sender, receiver)
                self._sent[sender, receiver] = max(self._sent.get((sender, receiver), 0), count)

    def note_stored(self, sender: int, receiver: int, count: int) -> None:
        """It comes before any other call for that receiver."""
        self._check_route(sender, receiver)
        with self.lock:
            self._stored[sender, receiver] = count
            for sequence in [each for each in self._held[sender, receiver] if each < count]:
                self.discard(sender, receiver, sequence)

    def discard(self, sender: int, receiver: int, sequence: int) -> None:
        with self.lock:
            if held := self._held[sender, receiver].pop(sequence, None):
                self._free(held)

    def wait(self, rank: int, found: Callable[[], T], seconds: float | None = None) -> T:
        """Look again whenever there is news for a seat. `found` runs under `lock`."""
        with self.lock:
            return self._changed[rank].wait_for(found, seconds)

    def wake(self, rank: int) -> None:
        with self.lock:
            self._changed[rank].notify_all()

    def close(self) -> None:
        with self.lock:
            self._closed = True
            for pair, held in self._held.items():
                for sequence in list(held):
                    self.discard(*pair, sequence)
            streams = [close for each in self._streams.values() for close in each]
        for close in streams:
            close()
        self._folder.delete_prefix()

    def _check_route(self, sender: int, receiver: int) -> None:
        if (sender, receiver) not in self._routes:
            raise RefusedError(f"This relay carries nothing from stage {sender} to {receiver}.")

    def _is_awaited(self, message: Message) -> bool:
        awaited = self._awaited[message.sender].get(message.receiver)
        return awaited is not None and awaited.sequence == message.sequence

    def _note_admitted(self, pair: tuple[int, int], sequence: int) -> None:
        """A receiver that takes its messages in order has stored the one that gives way."""
        admitted = [*(each for each in self._admitted[pair] if each != sequence), sequence]
        self._admitted[pair] = admitted[-WINDOW:]
        for each in admitted[:-WINDOW]:
            self.discard(*pair, each)

    def _add(self, held: _Held) -> None:
        message = held.envelope.message
        mailbox = self._held[message.sender, message.receiver]
        if self._closed:
            self._free(held)
        elif mailbox.setdefault(message.sequence, held) is not held:  # it came twice at once
            self._give_back(held)

    def _free(self, held: _Held) -> None:
        self._give_back(held)
        if held.pieces is None:
            with suppress(StorageError):
                self._folder.delete(f"{_name(held.envelope.message)}.envelope")
                self._folder.delete(_name(held.envelope.message))

    def _give_back(self, held: _Held) -> None:
        quota = self._disk if held.pieces is None else self._memory
        quota.give(self._sender_of(held.envelope), held.size_bytes + _OVERHEAD_BYTES)

    def _sender_of(self, envelope: Envelope) -> Address:
        return self._routes[envelope.message.sender, envelope.message.receiver]

    def _take_in(self, parcel: Parcel, *, beyond_limit: bool) -> _Held:
        size_bytes, sender = parcel.size_bytes, self._sender_of(parcel.envelope)
        small = size_bytes and size_bytes <= self._memory.limit_bytes // 4
        if not (size_bytes and small and self._memory.take(sender, size_bytes + _OVERHEAD_BYTES)):
            return self._write(parcel, beyond_limit=beyond_limit)
        try:
            return _Held(parcel.envelope, size_bytes, list(parcel.pieces))
        except BaseException:
            self._memory.give(sender, size_bytes + _OVERHEAD_BYTES)
            raise

    def _write(self, parcel: Parcel, *, beyond_limit: bool) -> _Held:
        name, taken_bytes = _name(parcel.envelope.message), 0
        sender = self._sender_of(parcel.envelope)

        def take(size_bytes: int) -> None:
            nonlocal taken_bytes
            if taken_bytes + size_bytes > self.limit_bytes + _OVERHEAD_BYTES:
                raise RefusedError(f"No message of this job has over {self.limit_bytes:,} bytes.")
            if not self._disk.take(sender, size_bytes, beyond_limit=beyond_limit):
                raise NotYetError("This server's relay is full.")
            taken_bytes += size_bytes

        def metered() -> Iterator[Bytes]:
            for piece in parcel.pieces:
                take(len(piece))
                yield piece

        try:
            take(_OVERHEAD_BYTES)
            self._folder.write(name, metered())
            self._folder.write(f"{name}.envelope", encode(parcel.envelope))
        except BaseException:
            self._disk.give(sender, taken_bytes)
            raise
        return _Held(parcel.envelope, taken_bytes - _OVERHEAD_BYTES, None)

    def _load(self) -> None:
        """What was on the disk at a restart. A receiver checks every bit of it."""
        for path in self._folder.path.glob("*.envelope"):
            with suppress(MissingBlobError, FormatError, KeyError):
                envelope = decode(b"".join(self._folder.read(path.name)), Envelope)
                if _name(envelope.message) == path.stem and (size := self._folder.size(path.stem)):
                    self._disk.take(
                        self._sender_of(envelope), size + _OVERHEAD_BYTES, beyond_limit=True
                    )
                    self._add(_Held(envelope, size, None))


def _name(message: Message) -> str:
    return f"{message.sender}-{message.receiver}-{message.sequence}"
