"""The jobs that a validator holds: their keys, their blobs, and who has passed the probe."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TypeVar

from msgspec import structs

from tdml.core import Digest, FormatError, MissingBlobError, Record, decode, digest_of
from tdml.core.units import format_bytes
from tdml.crypto.keys import Identity
from tdml.judging.report import Enrolment
from tdml.modes import mode_of
from tdml.modes.base import Mode
from tdml.proof.trace import Numerics
from tdml.protocol.metadata import cuts_of
from tdml.protocol.state import JobState, Seat
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.services.job_vaults import SPEC, JobVaults
from tdml.services.messages import JobOffer
from tdml.storage.records import has_record, read_record, scrub_record, write_record
from tdml.storage.store import Store, missing
from tdml.training.spec import MAX_SPEC_BYTES, Cuts, JobSpec
from tdml.wallet import Address

T = TypeVar("T")

OFFER_SECONDS = 24 * 3600
"""How long uploaded blobs wait for their job to be posted."""
IDLE_OFFER_SECONDS = 600
"""An upload that has stood still this long gives way, if a new one needs its room."""
MAX_OPEN_OFFERS = 256
_BLOCK_BYTES = 4096  # the least that a blob is charged, or empty ones would be free


class JobNotHeldError(RefusedError):
    """The validator has no keys to the job."""


class Enrolled(Record, frozen=True):
    cuts: Cuts
    stage: int
    enrolment: Enrolment
    earlier: tuple[Numerics, ...] = ()
    """In a service, those that it enrolled with before. Its answers under them still count."""

    @property
    def all_numerics(self) -> tuple[Numerics, ...]:
        return tuple(dict.fromkeys((*self.earlier, self.enrolment.numerics)))


class _OpenOffer(Record, frozen=True):
    size_bytes: int
    expires: float


class StoredJob:
    def __init__(self, store: Store, identity: Identity) -> None:
        self.store = store
        if (offer := read_record(store, "offer", JobOffer)) is None:
            raise missing("offer")
        self.offer, keys = offer, offer.encrypted_keys
        self.vaults = JobVaults.decrypt(store, keys, offer.spec, identity, lambda _: True)
        self.enrolled = read_record(store, "enrolled", dict[Address, Enrolled]) or {}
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

    @property
    def enrolments(self) -> dict[Address, Enrolment]:
        return {address: each.enrolment for address, each in self.enrolled.items()}

    def is_enrolled(self, job: JobState, seat: Seat) -> bool:
        enrolled = self.enrolled.get(seat.address)
        position = cuts_of(job.pipelines[seat.pipeline]), seat.stage
        return enrolled is not None and (enrolled.cuts, enrolled.stage) == position

    def enrol(self, address: Address, enrolled: Enrolled) -> None:
        with self._lock:
            if (before := self.enrolled.get(address)) and self.mode.serves:
                enrolled = structs.replace(enrolled, earlier=before.all_numerics)
            updated = self.enrolled | {address: enrolled}
            write_record(self.store, "enrolled", updated)
            self.enrolled = updated

    def scrub_records(self) -> None:
        with self._lock:
            for name in ("job", "enrolled", "offer"):
                scrub_record(self.store, name)

    def rewrite_records(self, job: int) -> None:
        """From memory, since whatever took a blob from the disk may have taken them too."""
        with self._lock:
            for name, record in (("job", job), ("enrolled", self.enrolled), ("offer", self.offer)):
                write_record(self.store, name, record)


class JobStore:
    """A job is filed under its client too, since anyone can copy its digest off the chain.

    Deleting a job can take minutes, so it holds no lock. Finding a job takes none.
    """

    def __init__(
        self,
        store: Store,
        identity: Identity,
        disk_bytes: int,
        used_bytes: Callable[[], int] | None = None,
    ) -> None:
        """`used_bytes` gives all that counts against the limit, if that is more than the store."""
        self._store, self._identity, self._disk_bytes = store, identity, disk_bytes
        self._used_bytes = used_bytes or store.used_bytes
        self._held: dict[str, StoredJob] = {}
        self._open = read_record(store, "offers", dict[str, _OpenOffer]) or {}
        self._touched = dict.fromkeys(self._open, time.monotonic())
        self._deleting: set[str] = set()
        self._lock = threading.Lock()

    def receive(self, client: Address, offer: JobOffer) -> None:
        """Make room for a job's blobs. Those not yet paid for may take half of the disk limit."""
        JobVaults.decrypt(self._store, offer.encrypted_keys, offer.spec, self._identity)
        capacity = min(self._disk_bytes // 2, self._disk_bytes - self._used_bytes())
        while in_the_way := self._admit(_name(client, offer.spec), offer, capacity):
            self._delete(in_the_way)

    def offered(self, client: Address, spec: Digest) -> StoredJob:
        """A job that is still being uploaded."""
        if (name := _name(client, spec)) not in self._open or name in self._deleting:
            raise RefusedError("No job of that caller is waiting for its blobs.")
        self._touched[name] = time.monotonic()
        return self._load(name)

    def adopt(self, job: JobState, jobs: Mapping[int, JobState]) -> None:
        """Keep a job's blobs from now on. One upload serves one of the chain's `jobs`.

        A reorg may have changed that job's number.
        """
        name = _name(job.client, job.terms.spec)
        with self._lock:
            if name in self._deleting:
                raise RefusedError("Its upload has expired. Submit it afresh.")
            store = self.job(job).store
            if (number := read_record(store, "job", int)) != job.id:
                first = jobs.get(number or 0)
                if first and _name(first.client, first.terms.spec) == name:
                    raise RefusedError(f"Its blobs belong to job {number}. Submit it afresh.")
                write_record(store, "job", job.id)
            self._save({key: each for key, each in self._open.items() if key != name})

    def job(self, job: JobState) -> StoredJob:
        try:
            name = _name(job.client, job.terms.spec)
            # A finished job is read afresh each time, so that memory does not grow with them.
            if job.running:
                return self._load(name)
            return StoredJob(self._store.under(name), self._identity)
        except MissingBlobError:
            raise JobNotHeldError(
                f"The validator does not hold job {job.id}: {_why_not_held(job)}."
            ) from None

    def stored_bytes(self, job: JobState) -> int:
        return self._store.under(prefix_of(job)).used_bytes()

    def discard(self, job: JobState) -> None:
        name = _name(job.client, job.terms.spec)
        with self._lock:
            if name in self._deleting or self._serves_another(name, job):
                return
            self._deleting.add(name)
        self._delete(name)

    def release(self, job: JobState) -> None:
        """Free a job's memory. It is read again if anyone asks for it."""
        if not self._serves_another(name := _name(job.client, job.terms.spec), job):
            self._held.pop(name, None)

    def _serves_another(self, name: str, job: JobState) -> bool:
        """A client can post one spec twice, and the second job's end must not touch the first."""
        return read_record(self._store, f"{name}/job", int) not in (None, job.id)

    def _admit(self, name: str, offer: JobOffer, capacity_bytes: int) -> str | None:
        """Take the offer, or else name another that must be deleted first."""
        with self._lock:
            if name in self._deleting:
                raise NotYetError("An earlier upload of this job is being deleted.")
            if has_record(self._store, f"{name}/offer"):
                return None
            kept = {key: each for key, each in self._open.items() if key not in self._deleting}
            room = capacity_bytes - sum(each.size_bytes for each in kept.values())
            doomed = [key for key, each in kept.items() if each.expires < time.time()]
            if not doomed and (offer.size_bytes > room or len(kept) >= MAX_OPEN_OFFERS):
                idle_since = time.monotonic() - IDLE_OFFER_SECONDS
                doomed = [key for key in kept if self._touched[key] < idle_since]
                if not doomed or offer.size_bytes > capacity_bytes:
                    raise RefusedError(
                        f"The job takes {format_bytes(offer.size_bytes)}, and the validator has "
                        f"room for {format_bytes(max(room, 0))} in {MAX_OPEN_OFFERS - len(kept)} "
                        "more jobs. Choose another validator, or try later."
                    )
            if doomed:
                self._deleting.add(doomed[0])
                return doomed[0]
            self._held.pop(name, None)  # a reader may have loaded an earlier upload as it went
            self._touched[name], expires = time.monotonic(), time.time() + OFFER_SECONDS
            self._save(self._open | {name: _OpenOffer(offer.size_bytes, expires)})
            write_record(self._store, f"{name}/offer", offer)
            return None

    def _load(self, name: str) -> StoredJob:
        if held := self._held.get(name):
            return held
        return self._held.setdefault(name, StoredJob(self._store.under(name), self._identity))

    def _delete(self, name: str) -> None:
        """The blobs go before their entry, so that a crash leaves none that nothing lists."""
        try:
            self._store.delete_prefix(name)
            with self._lock:
                self._save({key: each for key, each in self._open.items() if key != name})
        finally:
            self._held.pop(name, None)
            self._deleting.discard(name)

    def _save(self, offers: dict[str, _OpenOffer]) -> None:
        if offers != self._open:
            write_record(self._store, "offers", offers)
            self._open = offers
            self._touched = {name: self._touched[name] for name in offers}


def _why_not_held(job: JobState) -> str:
    if not job.accepted:
        return "it was never uploaded, or it was declined"
    if job.settled:
        return "its retention period is over, or its files were lost"
    return "it has lost the job's files"


def prefix_of(job: JobState) -> str:
    """Where in its store a validator holds the job."""
    return _name(job.client, job.terms.spec)


def _name(client: Address, spec: Digest) -> str:
    return "jobs/" + digest_of(f"{client}/{spec}".encode())[:32]
