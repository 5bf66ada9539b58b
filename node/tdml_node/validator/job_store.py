"""The jobs that a validator holds: their keys, their blobs, and who has passed the probe."""

import threading
import time
from collections.abc import Mapping
from functools import cached_property
from typing import TypeVar

from tdml.crypto.keys import Identity
from tdml.digests import Digest, digest_of
from tdml.errors import FormatError, MissingBlobError
from tdml.judging.report import Enrolment
from tdml.modes import mode_of
from tdml.modes.base import Mode
from tdml.protocol.state import JobState
from tdml.records import Record, decode, encode
from tdml.rpc.errors import RefusedError
from tdml.services.job_vaults import SPEC, JobVaults
from tdml.services.messages import JobOffer
from tdml.storage.store import Store
from tdml.training.spec import MAX_SPEC_BYTES, Cuts, JobSpec
from tdml.units import format_bytes
from tdml.wallet import Address

T = TypeVar("T")

OFFER_SECONDS = 24 * 3600
"""How long uploaded blobs wait for their job to be posted."""
IDLE_OFFER_SECONDS = 600
"""An upload that has stood still this long gives way, if a new one needs its room."""
MAX_OPEN_OFFERS = 256
_BLOCK_BYTES = 4096  # the least that a blob is charged, or empty ones would be free


class Enrolled(Record, frozen=True):
    cuts: Cuts
    stage: int
    enrolment: Enrolment


class _OpenOffer(Record, frozen=True):
    size_bytes: int
    expires: float


class StoredJob:
    def __init__(self, store: Store, identity: Identity) -> None:
        self.store = store
        self.offer = decode(b"".join(store.read("offer")), JobOffer)
        self.vaults = JobVaults.decrypt(store, self.offer.sealed_keys, self.offer.spec, identity)
        self.enrolled: dict[Address, Enrolled] = _read(store, "enrolled", dict[Address, Enrolled])
        self._charged: dict[tuple[str, Digest], int] = {}
        self._lock = threading.Lock()

    @cached_property
    def spec(self) -> JobSpec:
        return self.record(SPEC, self.offer.spec, JobSpec)

    @cached_property
    def mode(self) -> Mode:
        return mode_of(self.spec)

    def record(self, vault: str, digest: Digest, kind: type[T]) -> T:
        """A record of the client's making. It is read in the daemon, which has no memory cap."""
        if (size := self.vaults[vault].size(digest)) > MAX_SPEC_BYTES:
            raise FormatError(
                f"The job's {kind.__name__} takes {format_bytes(size)}, "
                f"and the limit is {format_bytes(MAX_SPEC_BYTES)}."
            )
        return decode(self.vaults[vault].get(digest), kind)

    def charge(self, vault: str, sizes: Mapping[Digest, int]) -> None:
        """Count blobs against the size that the offer declared, once however often each is sent."""
        with self._lock:
            charged = self._charged | {
                (vault, digest): max(size, self._charged.get((vault, digest), _BLOCK_BYTES))
                for digest, size in sizes.items()
            }
            if sum(charged.values()) > self.offer.size_bytes:
                raise RefusedError("That is more than the offer declared.")
            self._charged = charged

    def enrol(self, address: Address, enrolled: Enrolled) -> None:
        with self._lock:
            updated = self.enrolled | {address: enrolled}
            self.store.write("enrolled", encode(updated))
            self.enrolled = updated


class JobStore:
    """A job is filed under its client too, since anyone can copy its digest off the chain."""

    def __init__(self, store: Store, identity: Identity, disk_bytes: int) -> None:
        self._store, self._identity, self._disk_bytes = store, identity, disk_bytes
        self._held: dict[str, StoredJob] = {}
        self._open: dict[str, _OpenOffer] = _read(store, "offers", dict[str, _OpenOffer])
        self._touched = dict.fromkeys(self._open, time.monotonic())
        self._lock = threading.RLock()

    def receive(self, client: Address, offer: JobOffer) -> None:
        """Make room for a job's blobs. Those not yet paid for may take half of the disk limit."""
        name = _name(client, offer.spec)
        # Counted outside the lock, which running jobs need.
        capacity = min(self._disk_bytes // 2, self._disk_bytes - self._store.used_bytes())
        with self._lock:
            if self._store.exists(f"{name}/offer"):
                return
            JobVaults.decrypt(self._store, offer.sealed_keys, offer.spec, self._identity)
            for stale in [key for key, each in self._open.items() if each.expires < time.time()]:
                self._discard(stale)
            self._make_room(offer.size_bytes, capacity)
            self._touched[name] = time.monotonic()
            self._save(
                self._open | {name: _OpenOffer(offer.size_bytes, time.time() + OFFER_SECONDS)}
            )
            self._store.write(f"{name}/offer", encode(offer))

    def offered(self, client: Address, spec: Digest) -> StoredJob:
        """A job that is still being uploaded."""
        if _name(client, spec) not in self._open:
            raise RefusedError("No job of that caller is waiting for its blobs.")
        self._touched[_name(client, spec)] = time.monotonic()
        return self._load(_name(client, spec))

    def adopt(self, job: JobState) -> None:
        """Keep a job's blobs from now on. One upload serves one job."""
        name = _name(job.client, job.terms.spec)
        with self._lock:
            store = self.job(job).store
            if not store.exists("job"):
                store.write("job", encode(job.id))
            if (first := _read(store, "job", int)) != job.id:
                raise RefusedError(f"Its blobs belong to job {first}. Submit it afresh.")
            self._save({key: each for key, each in self._open.items() if key != name})

    def job(self, job: JobState) -> StoredJob:
        try:
            name = _name(job.client, job.terms.spec)
            # A finished job is read afresh each time, so that memory does not grow with them.
            if job.running:
                return self._load(name)
            return StoredJob(self._store.under(name), self._identity)
        except MissingBlobError:
            raise RefusedError(
                f"The validator does not hold job {job.id}: it was never uploaded, "
                "or its retention period is over."
            ) from None

    def discard(self, job: JobState) -> None:
        name = _name(job.client, job.terms.spec)
        with self._lock:
            if _read(self._store, f"{name}/job", int) in (0, job.id):
                self._discard(name)

    def release(self, job: JobState) -> None:
        """Free a job's memory. It is read again if anyone asks for it."""
        self._held.pop(_name(job.client, job.terms.spec), None)

    def _make_room(self, size_bytes: int, capacity_bytes: int) -> None:
        while True:
            room = capacity_bytes - sum(each.size_bytes for each in self._open.values())
            if size_bytes <= room and len(self._open) < MAX_OPEN_OFFERS:
                return
            idle_since = time.monotonic() - IDLE_OFFER_SECONDS
            idle = [name for name in self._open if self._touched[name] < idle_since]
            if not idle or size_bytes > capacity_bytes:
                raise RefusedError(
                    f"The job takes {format_bytes(size_bytes)}, and the validator has room "
                    f"for {format_bytes(max(room, 0))} in {MAX_OPEN_OFFERS - len(self._open)} "
                    "more jobs. Choose another validator, or try later."
                )
            self._discard(idle[0])

    def _load(self, name: str) -> StoredJob:
        with self._lock:
            if name not in self._held:
                self._held[name] = StoredJob(self._store.under(name), self._identity)
            return self._held[name]

    def _discard(self, name: str) -> None:
        self._held.pop(name, None)
        self._store.delete_prefix(name)
        self._save({key: each for key, each in self._open.items() if key != name})

    def _save(self, offers: dict[str, _OpenOffer]) -> None:
        if offers != self._open:
            self._store.write("offers", encode(offers))
            self._open = offers
            self._touched = {name: self._touched[name] for name in offers}


def _name(client: Address, spec: Digest) -> str:
    return "jobs/" + digest_of(f"{client}/{spec}".encode())[:32]


def _read(store: Store, name: str, kind: type[T]) -> T:
    """The record under `name`, or an empty one."""
    return decode(b"".join(store.read(name)), kind) if store.exists(name) else kind()
