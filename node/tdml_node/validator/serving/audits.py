"""Replaying the samples that a service's owner sends, and convicting on those that are wrong."""

import logging
import threading
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from tdml.core import (
    Bytes,
    Digest,
    FormatError,
    MissingBlobError,
    StorageError,
    TdmlError,
    digest_of,
    digest_record,
    encode,
)
from tdml.core.streams import collect
from tdml.core.tensors import packed_bytes
from tdml.proof.executor import Executor
from tdml.protocol.metadata import notice_of
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.rpc.errors import RefusedError
from tdml.services.job_vaults import MODELS, REPORTS, SPEC
from tdml.services.serving import Conviction, Sample
from tdml.serving.answers import Replica, SignedAnswer
from tdml.serving.evidence import Claim, WindowReport
from tdml.serving.inference import column_specs
from tdml.serving.replay import Replayer, ServedModel, WrongAnswer
from tdml.storage.records import read_record, write_record
from tdml.wallet import Address
from tdml_node.validator.job_store import StoredJob
from tdml_node.validator.local_faults import CancelledError
from tdml_node.validator.serving.sample_queue import Queued, SampleQueue

if TYPE_CHECKING:
    from tdml_node.validator.service import ValidatorService

SPARE_BATCHES = 16
"""Beyond twice the audit rate's share of a window, so that chance never uses a quota up."""
_CONVICTIONS = "convictions"

_log = logging.getLogger(__name__)


class ServiceAudits:
    """`pending` and `convictions` read memory alone, and the node's watch hears of each change."""

    def __init__(self, service: "ValidatorService", job: int, executor: Executor) -> None:
        self._service, self._node, self._id, self._executor = service, service.node, job, executor
        held = self._held
        # Unsynced, since a power cut that takes a few samples costs less than a sync for each.
        self._queue = SampleQueue(
            held.vaults[REPORTS].within(held.store.under("samples").unsynced())
        )
        self._wrong = read_record(held.store, _CONVICTIONS, dict[Address, Claim]) or {}
        self._window, self._rows_taken = (0, 0), Counter[int]()
        self._admitting = threading.Lock()

    @property
    def convictions(self) -> tuple[Conviction, ...]:
        """It only grows. The evidence of each is on disk."""
        return tuple(Conviction(s, claim.signed.answer.number) for s, claim in self._wrong.items())

    @property
    def dropped(self) -> int:
        """How many samples it has taken and could not replay."""
        return self._queue.dropped

    def pending(self, seats: Collection[Address] | None = None) -> bool:
        """Whether a sample that any of those seats answered, or any at all, is not yet judged."""
        samples = self._queue.samples
        return any(seats is None or seat in seats for each in samples for seat in each.seats)

    def submit(self, sample: Sample, payload: Iterable[Bytes]) -> None:
        """Queue a sample of the owner's. It raises `NotYetError` while the queue is full."""
        job, request = self._job, sample.request.request
        seats, claims = self._read_answers(sample)
        if (seat := next(filter(None, map(job.seat, seats)), None)) is None:
            raise RefusedError("The replica that answered this batch has left the service.")
        size_bytes = packed_bytes(column_specs(self._held.spec, request.rows))
        packed = collect(payload, limit_bytes=size_bytes)
        if digest_of(packed) != request.input:
            raise RefusedError("Those are not the columns that the replica answered.")
        with self._admitting:
            if self._window != job.next_attempt:
                self._window, self._rows_taken = job.next_attempt, Counter()
            if self._rows_taken[seat.pipeline] + request.rows > (most := self._quota_rows()):
                raise RefusedError(f"At most {most:,} rows of a replica are replayed in a window.")
            if self._queue.add(Queued(seats, claims, len(packed)), packed):
                self._rows_taken[seat.pipeline] += request.rows
        self._node.watch.notify()

    def run_pending(self) -> None:
        """Replay until the queue is empty, or the job is over. For one thread at a time."""
        while samples := self._queue.samples:
            try:
                replayed = self._audit(samples[0])
            except CancelledError:
                return
            self._queue.finish(samples[0], replayed=replayed)
            self._node.watch.notify()

    def report(self, window: AttemptState) -> tuple[Digest, dict[Address, Reason]]:
        """Store the open window's report. Returns its digest, and the reason for each verdict."""
        wrong = {
            seat: claim
            for seat, claim in self._wrong.items()
            if window.has_committed(seat) and self._can_show(claim)
        }
        report = WindowReport(wrong, self._queue.replayed, self._queue.dropped)
        reasons = {seat.address: _reason(window, seat, wrong) for seat in window.seats}
        return self._held.vaults[REPORTS].put(encode(report)), reasons

    def replay(self, sample: Queued) -> WrongAnswer | None:
        terms, held = self._job.terms, self._held
        model = ServedModel(terms.spec, held.vaults[SPEC], terms.model, held.vaults[MODELS])
        replayer = Replayer(self._executor, held.spec, model)
        return replayer.first_wrong(sample.claims, self._queue.input_of(sample))

    def _read_answers(self, sample: Sample) -> tuple[tuple[Address, ...], tuple[Claim, ...]]:
        """Who signed each. They may be from any window, and from before a seat enrolled again."""
        answers, request = sample.answers, sample.request.request
        if not 0 < len(answers) <= self._job.terms.max_trainers:
            raise RefusedError("A sample needs one answer for each stage that it went through.")
        seats, claims = zip(*map(self._claim, answers), strict=True)
        numerics = tuple(each.answer.numerics for each in answers)
        replica = Replica(request.pipeline, "", seats, answers[0].answer.cuts, numerics)
        if flaw := replica.flaw_in(answers, request, self._node.contracts.domain):
            raise RefusedError(f"The sample cannot be replayed: {flaw}.")
        return seats, claims

    def _claim(self, signed: SignedAnswer) -> tuple[Address, Claim]:
        """It passes the checks that a panel will make."""
        held, domain = self._held, self._node.contracts.domain
        seat = signed.signer(domain) or ""
        known = held.enrolled[seat].all_numerics if seat in held.enrolled else ()
        numerics = next((n for n in known if digest_record(n) == signed.answer.numerics), None)
        if numerics is None:
            raise RefusedError("An answer's signer never enrolled with the numerics that it names.")
        claim = Claim(signed, numerics)
        if flaw := claim.flaw(seat, self._id, held.spec, domain):
            raise RefusedError(f"The sample cannot be replayed: {flaw}.")
        return seat, claim

    def _quota_rows(self) -> int:
        if (notice := notice_of(self._job)) is None or notice.service is None:
            raise FormatError(f"Job {self._id} is no service.")
        share = notice.audit_rate * notice.service.rows_per_window
        return int(2 * share) + SPARE_BATCHES * self._held.spec.recipe.batch_size

    def _audit(self, sample: Queued) -> bool:
        """False if it cannot be replayed, which convicts nobody."""
        try:
            wrong = self.replay(sample)
        except StorageError:  # it passes, and the sample waits
            raise
        except TdmlError as error:
            number = sample.claims[0].signed.answer.number
            _log.warning("Job %d: cannot replay batch %d: %s", self._id, number, error)
            return False
        if wrong:
            self._convict(sample.seats[wrong.claim.signed.answer.stage], wrong)
        return True

    def _convict(self, seat: Address, wrong: WrongAnswer) -> None:
        if seat in self._wrong and self._can_show(self._wrong[seat]):
            return
        held, convicted = self._held, self._wrong | {seat: wrong.claim}
        held.vaults[REPORTS].put(wrong.input)
        write_record(held.store, _CONVICTIONS, convicted)
        self._wrong = convicted
        number = wrong.claim.signed.answer.number
        _log.warning("Job %d: %s answered batch %d wrongly.", self._id, seat, number)

    def _can_show(self, claim: Claim) -> bool:
        """A conviction whose evidence the disk has lost would cost this node its bond."""
        try:
            self._held.vaults[REPORTS].scrub(claim.signed.answer.input)
        except MissingBlobError:
            _log.error("Job %d: the evidence for a conviction is lost.", self._id)
            return False
        return True

    @property
    def _job(self) -> JobState:
        return self._node.job(self._id)

    @property
    def _held(self) -> StoredJob:
        return self._service.job_store.job(self._job)


def _reason(window: AttemptState, seat: Seat, wrong: Collection[Address]) -> Reason:
    if seat.address in window.equivocated:
        return Reason.EQUIVOCATION
    if not window.has_committed(seat.address):
        return Reason.NO_COMMITMENT
    if seat.address in wrong:
        return Reason.WRONG_ANSWER
    mates = (each.address for each in window.seats if each.pipeline == seat.pipeline)
    return Reason.PIPELINE_SPOILT if any(each in wrong for each in mates) else Reason.SERVED
