"""The messages that a seat has received and not yet used, and the storing of them."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from tdml.core import Bytes, FormatError
from tdml.proof.trace import Envelope
from tdml.services.relay_frames import WINDOW, Parcel
from tdml.storage.records import read_record, write_record
from tdml.storage.vault import Vault
from tdml_node.compute.background_writer import BackgroundWriter
from tdml_node.workers.payloads import MAX_PAYLOAD_BYTES

MAX_HELD_BYTES = 2 * MAX_PAYLOAD_BYTES


class Arrival(NamedTuple):
    envelope: Envelope
    payload: bytearray | None
    """None if it is in the vault."""
    logged: int
    """The log's ticket, for which whatever depends on this input must wait."""


@dataclass
class _Place:
    first: int
    """Those before it were on the disk at the start."""
    used: int = 0
    stored: int = 0


class Inbox:
    """A message can be used as soon as it is checked. It is acknowledged once it is stored.

    With a `log`, each envelope is written there at once, and is synced long before the computation
    that it feeds has anything to sign. A seat that restarts then takes no other in its place.
    """

    def __init__(
        self,
        vault: Vault,
        limit_bytes: int,
        writer: BackgroundWriter,
        log: BackgroundWriter | None,
        ask: Callable[[int, int, int, int], None],
        changed: threading.Condition,
    ) -> None:
        self._vault, self._records, self._limit_bytes = vault.unsynced(), vault.store, limit_bytes
        self._writer, self._log, self._ask, self._changed = writer, log, ask, changed
        self._places: dict[int, _Place] = {}
        self._arrivals: dict[tuple[int, int], Arrival] = {}
        self._held_bytes = 0

    def expect(self, sender: int) -> None:
        if sender not in self._places:
            kept = list(self._kept(sender))
            self._places[sender] = _Place(len(kept))
            for envelope in kept:
                self._add(envelope, None, [])
            self._report(sender)

    def first_of(self, sequences: Mapping[int, int]) -> tuple[int, int] | None:
        """Whichever of those came first, if any has."""
        with self._changed:
            return next((key for key in self._arrivals if sequences.get(key[0]) == key[1]), None)

    def take(self, sender: int, sequence: int) -> Arrival:
        with self._changed:
            arrival = self._arrivals.pop((sender, sequence))
            self._held_bytes -= len(arrival.payload or b"")
            self._places[sender].used = sequence + 1
        self._report(sender)
        return arrival

    def accept(self, parcel: Parcel) -> None:
        message = parcel.envelope.message
        before = self._logged(message.sender, message.sequence)
        if before and before.message != message:
            raise FormatError(f"Stage {message.sender} has signed two messages with one number.")
        room_bytes = min(MAX_PAYLOAD_BYTES, MAX_HELD_BYTES - self._held_bytes)
        if parcel.size_bytes and parcel.size_bytes <= room_bytes:
            ciphertext = list(parcel.pieces)
            payload = self._vault.decrypt(message.payload, ciphertext)
            self._add(before or parcel.envelope, payload, ciphertext)
        else:
            self._vault.ingest(message.payload, parcel.pieces, self._limit_bytes)
            self._add(before or parcel.envelope, None, [])

    def _add(self, envelope: Envelope, payload: bytearray | None, ciphertext: list[Bytes]) -> None:
        message, size_bytes, logged = envelope.message, len(payload or b""), 0
        if self._log:  # also one that was found there, since a crash may have come before its sync
            name = _name(message.sender, message.sequence)
            logged = self._log.submit(partial(write_record, self._records, name, envelope))
        # Before it can be used, or a flush could miss it.
        self._writer.submit(partial(self._store, envelope, ciphertext, logged), size_bytes)
        with self._changed:
            self._arrivals[message.sender, message.sequence] = Arrival(envelope, payload, logged)
            self._held_bytes += size_bytes
            self._changed.notify_all()

    def _store(self, envelope: Envelope, ciphertext: list[Bytes], logged: int) -> None:
        message = envelope.message
        if ciphertext:
            self._vault.put_ciphertext(message.payload, ciphertext)
        if self._log:
            self._log.wait(logged)
            self._vault.sync([message.payload])
        self._places[message.sender].stored = message.sequence + 1
        self._report(message.sender)

    def _report(self, sender: int) -> None:
        with self._changed:
            place = self._places[sender]
            self._ask(sender, place.first, place.stored, min(place.used, place.stored) + WINDOW)

    def _kept(self, sender: int) -> Iterator[Envelope]:
        """What an interrupted run has left whole on the disk, up to the first gap."""
        for sequence in count():
            envelope = self._logged(sender, sequence)
            if not (envelope and envelope.message.payload in self._vault):
                return
            yield envelope

    def _logged(self, sender: int, sequence: int) -> Envelope | None:
        return read_record(self._records, _name(sender, sequence), Envelope) if self._log else None


def _name(sender: int, sequence: int) -> str:
    return f"inbox-{sender}-{sequence}"
