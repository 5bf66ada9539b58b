"""Holds boundary tensors between the stage that sent them and the stage that receives them.

The tensors are encrypted and signed, so the server can neither read nor alter them. They wait on
its disk, so that it can restart in mid-round. One that is damaged or lost there is awaited like one
that has not come yet, and its sender learns of that and sends it again.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from tdml.core import Bytes, FormatError, MissingBlobError, decode, encode
from tdml.crypto.encryption import encrypted_size
from tdml.proof.trace import Envelope
from tdml.protocol.state import JobState
from tdml.protocol.terms import MAX_SEATS
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.services import messages
from tdml.storage.folder import FolderStore
from tdml.storage.store import Store
from tdml.wallet import Address
from tdml_node.runtime.access import open_seat
from tdml_node.runtime.provider import ProviderNode


class Relay:
    def __init__(self, node: ProviderNode) -> None:
        self._node = node
        # Unsynced: losing a message to a power cut costs a round, and nobody a bond.
        self._store = FolderStore(node.settings.home / "relay", synced=False).under(node.deployment)
        self._arrived = threading.Condition()
        self._held_bytes: dict[messages.AttemptId, int] = {}
        self._heartbeats: dict[messages.AttemptId, dict[Address, float]] = {}
        self._awaited: dict[messages.AttemptId, dict[tuple[int, int], int]] = {}
        """By sender and receiver, the sequence number that was asked for in vain."""

    def send(
        self, caller: Address, request: messages.SendRequest, payload: Iterator[bytes]
    ) -> tuple[messages.Done, Iterable[Bytes]]:
        job, rank, folder = self._admit(caller, request.attempt)
        message = request.envelope.message
        if message.sender != rank or not 0 <= message.receiver < MAX_SEATS:
            raise RefusedError("A stage sends only its own messages, to stages of its pipeline.")
        name = f"{message.sender}-{message.receiver}-{message.sequence}"
        limit_bytes = encrypted_size(self._node.remote(job).blob_limit_bytes)
        replaced_bytes = folder.size(name) if folder.exists(name) else 0
        folder.write(name, self._metered(request.attempt, payload, limit_bytes))
        folder.write(f"{name}.envelope", encode(request.envelope))
        self._count(request.attempt, -replaced_bytes)
        with self._arrived:
            awaited, pair = self._awaited.get(request.attempt, {}), (rank, message.receiver)
            if awaited.get(pair) == message.sequence:
                del awaited[pair]
            self._arrived.notify_all()
        return messages.Done(), ()

    def receive(
        self, caller: Address, request: messages.ReceiveRequest, payload: Iterator[bytes]
    ) -> tuple[Envelope, Iterable[Bytes]]:
        _, rank, folder = self._admit(caller, request.attempt)
        name = f"{request.sender}-{rank}-{request.sequence}"
        # Asking for the next shows that the receiver has stored the one before.
        self._delete(request.attempt, folder, f"{request.sender}-{rank}-{request.sequence - 1}")
        if request.damaged:
            self._delete(request.attempt, folder, name)
            self._note_awaited(request, rank)
        find = partial(_envelope_of, folder, name)
        with self._arrived:
            if not (envelope := self._arrived.wait_for(find, messages.POLL_SECONDS)):
                self._note_awaited(request, rank)
                raise NotYetError("That message has not come yet.")
        return envelope, folder.read(name)

    def awaited(self, caller: Address, attempt: messages.AttemptId) -> messages.AwaitedMessages:
        _, rank, _ = self._admit(caller, attempt)
        with self._arrived:
            awaited = self._awaited.get(attempt, {})
            own = [pair for pair in awaited if pair[0] == rank]
            return messages.AwaitedMessages(tuple((pair[1], awaited.pop(pair)) for pair in own))

    def heartbeat(self, caller: Address, attempt: messages.AttemptId) -> messages.HeartbeatAges:
        self._admit(caller, attempt)
        self._count(attempt, 0)  # so that it is swept
        heartbeats, now = self._heartbeats.setdefault(attempt, {}), time.monotonic()
        heartbeats[caller] = now
        return messages.HeartbeatAges({seat: now - then for seat, then in dict(heartbeats).items()})

    def has_stale(self, job: JobState) -> bool:
        return bool(self._stale(job))

    def sweep(self, job: int) -> None:
        for attempt in self._stale(self._node.job(job)):
            self._store.delete_prefix(_prefix(attempt))
            self._held_bytes.pop(attempt, None)
            self._heartbeats.pop(attempt, None)
            self._awaited.pop(attempt, None)

    def forget(self, job: int) -> None:
        self.sweep(job)
        self._store.delete_prefix(str(job))

    def _stale(self, job: JobState) -> list[messages.AttemptId]:
        attempt = job.attempt_of(self._node.address)
        current = messages.AttemptId.of(job.id, attempt) if attempt else None
        return [each for each in list(self._held_bytes) if each.job == job.id and each != current]

    def _admit(self, caller: Address, wanted: messages.AttemptId) -> tuple[JobState, int, Store]:
        job, attempt, seat = open_seat(self._node.watch, caller, wanted)
        own = attempt.seat(self._node.address)
        if own is None or (own.pipeline != seat.pipeline and not job.terms.servers_commit):
            raise RefusedError(f"{caller} is not in this server's pipeline.")
        rank = self._node.remote(job).mode.placement.rank(seat)
        return job, rank, self._store.under(_prefix(wanted))

    def _note_awaited(self, request: messages.ReceiveRequest, receiver: int) -> None:
        with self._arrived:
            if request.sender < MAX_SEATS:
                self._count(request.attempt, 0)  # so that it is swept
                awaited = self._awaited.setdefault(request.attempt, {})
                awaited[request.sender, receiver] = request.sequence

    def _delete(self, attempt: messages.AttemptId, folder: Store, name: str) -> None:
        with suppress(MissingBlobError):
            self._count(attempt, -folder.size(name))
            folder.delete(f"{name}.envelope")
            folder.delete(name)

    def _metered(
        self, attempt: messages.AttemptId, payload: Iterator[bytes], limit_bytes: int
    ) -> Iterator[bytes]:
        size = 0
        for piece in payload:
            size += len(piece)
            if size > limit_bytes:
                raise RefusedError(f"No message of this job has more than {limit_bytes:,} bytes.")
            if sum(list(self._held_bytes.values())) + size > self._node.settings.disk_bytes:
                raise NotYetError("This server's relay is full.")
            yield piece
        self._count(attempt, size)

    def _count(self, attempt: messages.AttemptId, change_bytes: int) -> None:
        with self._arrived:
            self._held_bytes[attempt] = self._held_bytes.get(attempt, 0) + change_bytes


def _envelope_of(folder: Store, name: str) -> Envelope | None:
    """Its receiver checks the signature, and with that every bit of it."""
    with suppress(MissingBlobError, FormatError):
        envelope = decode(b"".join(folder.read(f"{name}.envelope")), Envelope)
        return envelope if folder.exists(name) else None
    return None


def _prefix(attempt: messages.AttemptId) -> str:
    return f"{attempt.job}/{attempt.round}-{attempt.attempt}"
