"""Passes messages between the seats of an attempt, which only dial out."""

import threading
import time
from collections.abc import Callable

from tdml.crypto.encryption import encrypted_size
from tdml.modes.placement import Placement
from tdml.protocol.state import AttemptState, JobState, Seat, Stamp
from tdml.protocol.terms import Role
from tdml.rpc import Duplex
from tdml.rpc.errors import RefusedError
from tdml.services import messages
from tdml.services.relay_frames import Frame, Frames, StreamRequest
from tdml.storage.folder import FolderStore
from tdml.wallet import Address
from tdml_node.runtime.access import open_seat
from tdml_node.runtime.provider import ProviderNode
from tdml_node.server.mailboxes import Mailboxes, Quota, routes_between
from tdml_node.server.seat_stream import OwnFrames, SeatStream

MEMORY_BYTES = 256 * 2**20


class Relay:
    """It keeps an attempt's mailboxes for as long as its pipeline's work is open, late or not."""

    def __init__(self, node: ProviderNode) -> None:
        self._node, self.address, self.mailboxes_type = node, node.address, Mailboxes
        # Unsynced: losing a message to a power cut costs a round at most, and nobody a bond.
        self._store = FolderStore(node.settings.home / "relay", synced=False).under(node.deployment)
        self._quotas = Quota(MEMORY_BYTES), Quota(node.settings.disk_bytes)
        self._lock = threading.Lock()
        self._mailboxes: dict[messages.AttemptId, Mailboxes] = {}
        self._opened: dict[messages.AttemptId, Stamp] = {}
        self._heartbeats: dict[messages.AttemptId, dict[Address, float]] = {}

    def serve(self, caller: Address, request: StreamRequest, duplex: Duplex[Frame, Frame]) -> None:
        rank, mailboxes = self.admit(caller, request.attempt)
        mailboxes.note_sent(rank, request.sent)
        SeatStream(mailboxes, rank, duplex).serve()

    def attach(self, request: StreamRequest, heed: Callable[[Frame], None]) -> Frames:
        rank, mailboxes = self.admit(self.address, request.attempt)
        mailboxes.note_sent(rank, request.sent)
        return OwnFrames(mailboxes, rank, heed)

    def own_heartbeat(self, attempt: messages.AttemptId) -> messages.HeartbeatAges:
        return self.heartbeat(self.address, attempt)

    def heartbeat(self, caller: Address, attempt: messages.AttemptId) -> messages.HeartbeatAges:
        self.admit(caller, attempt)
        heartbeats, now = self._heartbeats.setdefault(attempt, {}), time.monotonic()
        heartbeats[caller] = now
        return messages.HeartbeatAges({seat: now - then for seat, then in dict(heartbeats).items()})

    def admit(self, caller: Address, wanted: messages.AttemptId) -> tuple[int, Mailboxes]:
        """The caller's rank, and the mailboxes of its attempt."""
        job, attempt, seat = open_seat(self._node.watch, caller, wanted)
        own = attempt.seat(self._node.address)
        if own is None or (own.pipeline != seat.pipeline and not job.terms.servers_commit):
            raise RefusedError(f"{caller} is not in this server's pipeline.")
        remote = self._node.remote(job)
        placement, limit_bytes = remote.mode.placement, remote.blob_limit_bytes
        with self._lock:
            if self._opened.get(wanted, attempt.opened) != attempt.opened:
                self._drop(wanted)  # A reorg has opened it anew, perhaps with other seats.
            if wanted not in self._mailboxes:
                folder = self._store.under(f"{wanted.job}/{wanted.round}-{wanted.attempt}")
                routes = routes_between(_group_of(seat, attempt, placement), own.address)
                self._mailboxes[wanted] = self.mailboxes_type(
                    routes, folder, *self._quotas, encrypted_size(limit_bytes)
                )
                self._opened[wanted] = attempt.opened
            return placement.rank(seat), self._mailboxes[wanted]

    def has_stale(self, job: JobState) -> bool:
        return bool(self._stale(job))

    def sweep(self, job: int) -> None:
        for attempt in self._stale(self._node.job(job)):
            with self._lock:
                self._drop(attempt)

    def forget(self, job: int) -> None:
        self.sweep(job)
        self._store.delete_prefix(str(job))

    def _drop(self, attempt: messages.AttemptId) -> None:
        """With the lock held, since the same attempt may get its folder again."""
        self._heartbeats.pop(attempt, None)
        self._opened.pop(attempt, None)
        if mailboxes := self._mailboxes.pop(attempt, None):
            mailboxes.close()

    def _stale(self, job: JobState) -> list[messages.AttemptId]:
        attempt = job.attempt_of(self._node.address)
        current = messages.AttemptId.of(job.id, attempt) if attempt else None
        return [each for each in list(self._mailboxes) if each.job == job.id and each != current]


def _group_of(seat: Seat, attempt: AttemptState, placement: Placement) -> dict[int, Address]:
    """By rank. A server that only relays lacks the keys that a `RoundContext` takes."""
    return {
        placement.rank(each): each.address
        for each in attempt.seats
        if placement.group(each.pipeline) == placement.group(seat.pipeline)
        and (each.role is Role.TRAINER or placement.servers_compute)
    }
