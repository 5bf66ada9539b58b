"""The validator's answers to clients, seats, panels and its standby."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tdml.core import Bytes, Digest, MissingBlobError, StorageError, decode, encode
from tdml.core.streams import collect
from tdml.judging.context import RoundContext
from tdml.proof.executor import Executor
from tdml.proof.trace import Delivery
from tdml.protocol.metadata import cuts_of, service_of
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.rpc import Listener
from tdml.rpc.bucket_service import serve_bucket
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.rpc.transfer import serve_blobs
from tdml.services import messages
from tdml.services.acknowledgement import ACKNOWLEDGE, Acknowledgement
from tdml.services.increments import GET_INCREMENTS, IncrementRequest, Increments
from tdml.services.job_vaults import MODELS, SPEC
from tdml.storage.staging import Staging
from tdml.storage.vault import Vault
from tdml.training.spec import MAX_SPEC_BYTES
from tdml.wallet import Address
from tdml_node.runtime.access import by_latest_block, open_seat
from tdml_node.runtime.node import Node
from tdml_node.validator.access import AccessPolicy, parse_scope
from tdml_node.validator.demanded_models import DemandedModels
from tdml_node.validator.enrolment import Enroller
from tdml_node.validator.increments import ModelIncrements
from tdml_node.validator.job_store import JobStore
from tdml_node.validator.local_faults import LostBlobError
from tdml_node.validator.provisional import ProvisionalModels
from tdml_node.validator.repair import JobRepair
from tdml_node.validator.seat_reports import PRIVACY_LIMIT, SeatReports
from tdml_node.validator.standby_link import StandbyLink
from tdml_node.validator.uploads import Pruning, RoundUploads

_MAX_PENDING = 4096
_QUIET_SECONDS = 1.0
"""A disk fault that comes sooner than this after the last one is not logged again."""
_UNFIT_ROWS = (
    "It cannot run the job on its own rows. They must have the columns, types and labels of the "
    "validation rows. Its log has the cause."
)

_log = logging.getLogger(__name__)


class ValidatorService:
    def __init__(self, node: Node, job_store: JobStore, executor: Executor) -> None:
        self.node, self._watch = node, node.watch
        self.job_store, self.executor = job_store, executor
        self.demanded_models = DemandedModels(node)
        self.provisional = ProvisionalModels(node.watch.notify)
        self.increments = ModelIncrements(job_store, self.provisional, self._context, executor)
        self.access = AccessPolicy(node.address, node.watch, job_store, self.increments)
        self._uploads: dict[int, dict[int | None, RoundUploads]] = {}
        """By job, and then by late pipeline, with None for the open attempt."""
        self._opening: dict[int, threading.Lock] = {}
        self._pruning: dict[int, Pruning] = {}
        self._reports: dict[int, SeatReports] = {}
        self._repairs: dict[int, JobRepair] = {}
        self._standby_links: dict[int, StandbyLink] = {}
        self.enroller = Enroller(node, job_store, executor, self.reports)
        self.listener = listener = Listener(node.identity, node.settings.bind, self._disk_faults)
        listener.serve(messages.OFFER_JOB, self._offer)
        listener.serve(messages.GET_KEYS, self._keys)
        listener.serve(messages.ENROL, self._enrol)
        listener.serve_stream(messages.DELIVER, self._deliver)
        listener.serve_stream(GET_INCREMENTS, self._increments)
        listener.serve(ACKNOWLEDGE, self._acknowledge)
        listener.serve(messages.GET_PENDING_BLOBS, self._pending)
        listener.serve(messages.REPORT_STALL, self._stalled)
        listener.serve(messages.REPORT_FAILURE, self._failed)
        listener.serve(messages.REPORT_PROGRESS, self._progressed)
        listener.serve(messages.GET_PROGRESS, self._progress)
        listener.serve(messages.MEASURE_BLOBS, self._measure)
        listener.serve(messages.COPY_BLOBS, self._copy)
        listener.serve(messages.GET_LOST_BLOBS, self._lost)
        listener.serve(messages.POLL_VALIDATOR, self._poll)
        serve_blobs(listener, self._readable, self._writable)
        self.staging = Staging.within(node.store) if node.settings.presigned_urls else None
        if self.staging:
            serve_bucket(listener, self._readable, self._writable, self.staging)

    def reports(self, job: int) -> SeatReports:
        return self._reports.setdefault(job, SeatReports(self._watch.notify))

    def standby_link(self, job: int) -> StandbyLink:
        return self._standby_links.setdefault(job, StandbyLink(self.node, job))

    def repair(self, job: int) -> JobRepair:
        if repair := self._repairs.get(job):
            return repair
        repair = JobRepair(self.node, self.job_store, self.executor, job)
        return self._repairs.setdefault(job, repair) if self.node.job(job).running else repair

    def uploads(self, job: JobState, attempt: AttemptState) -> RoundUploads:
        self.access.require_acting(job)
        if service_of(job):
            raise RefusedError(f"Job {job.id} is a service, whose seats hand in no updates.")
        # A lock for each job, since this reads from storage, which may be slow.
        with self._opening.setdefault(job.id, threading.Lock()):
            known, (_, place) = self._uploads.setdefault(job.id, {}), attempt.key
            uploads = known.get(place)
            if uploads is None or uploads.context.attempt.key != attempt.key:
                held, repair = self.job_store.job(job), self.repair(job.id)
                if self.node.job(job.id).still_open(attempt) is None:
                    raise RefusedError(f"Round {attempt.round} of job {job.id} is not open.")
                context = repair.context(attempt)
                pruning = self._pruning.setdefault(job.id, Pruning())
                uploads = RoundUploads(self.node, context, held.vaults, repair, pruning)
                known[place] = uploads
            return uploads

    def forget(self, job: int) -> None:
        self._standby_links.pop(job, None)
        self.provisional.withdraw(job)
        self.increments.forget(job)
        for held in (self._uploads, self._opening, self._pruning, self._reports, self._repairs):
            held.pop(job, None)

    def _context(self, job: JobState, attempt: AttemptState) -> RoundContext:
        return self.repair(job.id).context(attempt)

    @contextmanager
    def _disk_faults(self) -> Iterator[None]:
        """When the disk will not take what a caller brings, the caller's time starts afresh."""
        try:
            yield
        except StorageError as error:
            if self._watch.steady_seconds > _QUIET_SECONDS:
                _log.error("%s", error)
            self._watch.note_lapse()
            raise NotYetError("The validator's disk is full or failing. Try later.") from error
        except LostBlobError as error:
            raise MissingBlobError(str(error)) from None
        except MissingBlobError as error:
            if error.vault == SPEC:  # which every call reads, and the job's coordinator restores
                raise NotYetError("The validator is restoring the job's spec.") from error
            raise

    def _readable(self, caller: Address, scope: str, digests: Sequence[Digest]) -> Vault:
        """What the validator should hold and does not is restored while the caller waits."""
        if kept := self.demanded_models.readable(caller, scope):
            return kept
        parsed = parse_scope(scope)
        number = int(parsed["job"] or 0)
        job = by_latest_block(self._watch, partial(self.access.job, number))
        # What a standby lacks it has yet to copy. That is no loss, and starts no repair.
        # Nor is a pipeline run again for an update that a seat can do without.
        if job.validator != self.node.address or (parsed["round"] and job.seat(caller)):
            return self.access.readable(caller, scope, digests)
        repair = self.repair(number)
        vault = repair.run(partial(self.access.readable, caller, scope, digests))
        attempt = self.node.job(number).attempt_of(caller)
        if parsed["state"] and attempt and (seat := attempt.seat(caller)):
            repair.supply_state(attempt, seat)
        else:
            for digest in digests:
                repair.run(partial(vault.size, digest))
        return vault

    def _increments(
        self, caller: Address, request: IncrementRequest, _: object
    ) -> tuple[messages.Done, Iterable[Bytes]]:
        def check() -> tuple[JobState, Seat]:
            job, seat = self.access.computing_seat(request.job, caller)
            if request.model not in self.increments.readable_models(job, seat):
                raise RefusedError("A trainer may read only the current model.")
            return job, seat

        job, seat = by_latest_block(self._watch, check)
        models = self._readable(caller, f"{job.id}/{MODELS}", [request.model])
        snapshot = self.repair(job.id).run(partial(models.get, request.model))
        increments = self.increments.between(job, seat, request.held, request.model)
        return messages.Done(), [encode(Increments(bytes(snapshot), increments))]

    def _lost(self, caller: Address, name: messages.JobId) -> messages.LostBlobs:
        by_latest_block(self._watch, partial(self.access.computing_seat, name.job, caller))
        return messages.LostBlobs(self.repair(name.job).wanted)

    def _writable(self, caller: Address, scope: str, sizes: Mapping[Digest, int]) -> Vault:
        parsed = parse_scope(scope)
        if parsed["spec"]:
            held = self.job_store.offered(caller, parsed["spec"])
            held.charge(parsed["vault"], sizes)
            return held.vaults[parsed["vault"]].without_copies()  # until the job is accepted
        if not parsed["round"]:
            return self._returnable(caller, int(parsed["job"]), parsed["vault"], sizes)
        numbers = (int(parsed[name] or 0) for name in ("job", "round", "attempt"))
        job, attempt, _ = open_seat(self._watch, caller, messages.AttemptId(*numbers))
        uploads = self.uploads(job, attempt)
        limit_bytes = uploads.context.mode.blob_limit_bytes()
        for digest, size in sizes.items():
            due = uploads.requests.was_asked(caller, digest) or digest in uploads.vault
            if size > limit_bytes or not due:
                raise RefusedError(f"The blob {digest} was not asked for, or is too large.")
        return uploads.vault_for(caller, sizes)

    def _returnable(
        self, caller: Address, number: int, name: str, sizes: Mapping[Digest, int]
    ) -> Vault:
        """Takes back from a seat the blobs that the validator has lost."""
        job, _ = self.access.computing_seat(number, caller)
        held, wanted = self.job_store.job(job), self.repair(number).wanted
        limit_bytes = max(MAX_SPEC_BYTES, 0 if name == SPEC else held.mode.blob_limit_bytes())
        for digest, size in sizes.items():
            if size > limit_bytes or wanted.get(digest) != name:
                raise RefusedError(f"The blob {digest} was not asked for, or is too large.")
        return held.vaults[name]

    def _offer(self, caller: Address, offer: messages.JobOffer) -> messages.Done:
        self.job_store.receive(caller, offer)
        return messages.Done()

    def _measure(self, caller: Address, blobs: messages.BlobList) -> messages.TotalSize:
        vault = self._readable(caller, blobs.scope, blobs.digests)
        return messages.TotalSize(sum(map(vault.size, blobs.digests)))

    def _copy(self, caller: Address, request: messages.CopyRequest) -> messages.Done:
        """As a download and an upload would, without the trip over the client's link."""
        digests = request.source.digests
        source = self._readable(caller, request.source.scope, digests)
        if not parse_scope(request.target_scope)["spec"]:
            raise RefusedError("Blobs can be copied only to a job that is being uploaded.")
        target = self._writable(caller, request.target_scope, {d: source.size(d) for d in digests})
        repair = self.repair(int(parse_scope(request.source.scope)["job"]))
        for digest in digests:
            if digest not in target:
                target.put(repair.run(partial(source.get, digest)))
        return messages.Done()

    def _keys(self, caller: Address, request: messages.KeyRequest) -> messages.EncryptedKeys:
        if kept := self.demanded_models.keys(caller, request):
            return kept

        def check() -> tuple[JobState, list[str]]:
            job = self.access.job(request.job)
            return job, self.access.keys_due(job, caller)

        job, names = by_latest_block(self._watch, check)
        own, vaults = caller == job.client, self.job_store.job(job).vaults
        recipient = request.recipient if own else self.node.directory.listing(caller).sealing_key
        return messages.EncryptedKeys(vaults.encrypt(recipient, job.terms.spec, names))

    def _enrol(self, caller: Address, result: messages.ProbeResult) -> messages.Done:
        def check() -> tuple[JobState, Seat]:
            job, seat = self.access.computing_seat(result.job, caller)
            if cuts_of(job.pipelines[seat.pipeline]) != result.cuts:
                raise RefusedError(f"{caller} is not hired for that stage of job {job.id}.")
            return job, seat

        self.enroller.enrol(*by_latest_block(self._watch, check), result)
        return messages.Done()

    def _poll(self, caller: Address, poll: messages.StandbyPoll) -> messages.StandbyNews:
        def check() -> JobState:
            self.access.require_acting(job := self.access.job(poll.job))
            if caller != job.standby or not job.running:
                raise RefusedError(f"{caller} does not stand by for job {job.id}.")
            return job

        job = by_latest_block(self._watch, check)
        (link := self.standby_link(job.id)).hear(poll)
        self.job_store.job(job)  # a validator that has lost it must not pass for one that is up
        if (closing := link.next_closing(poll)) == poll.seen:
            return messages.StandbyNews(closing)
        return messages.StandbyNews(closing, self.enroller.results(self.node.job(job.id)))

    def _failed(self, caller: Address, failure: messages.Failure) -> messages.Done:
        check = partial(self.access.computing_seat, failure.job, caller)
        job, _ = by_latest_block(self._watch, check)
        if failure.privacy_limit:
            self.reports(job.id).update(refusals=lambda held: held | {caller: PRIVACY_LIMIT})
            return messages.Done()
        # First, since a report is looked into only while its author has a seat.
        self.reports(job.id).update(failures=lambda held: held | {caller})
        if self.job_store.job(job).mode.private_rows:  # nobody can try it for them
            self.reports(job.id).update(refusals=lambda held: held | {caller: _UNFIT_ROWS})
        return messages.Done()

    def _deliver(
        self, caller: Address, name: messages.AttemptId, payload: Iterator[bytes]
    ) -> tuple[messages.Done, Iterable[Bytes]]:
        def check() -> tuple[JobState, AttemptState, Seat]:
            job, attempt, seat = open_seat(self._watch, caller, name)
            if caller not in attempt.commitments:
                raise RefusedError("Commit on the chain first.")
            return job, attempt, seat

        job, attempt, seat = by_latest_block(self._watch, check)
        data = collect(payload, limit_bytes=messages.MAX_DELIVERY_BYTES)
        uploads, delivery = self.uploads(job, attempt), decode(data, Delivery)
        if not replace(uploads.context, attempt=attempt).has_committed_to(seat, delivery):
            raise RefusedError("That is not the update and trace that the caller committed to.")
        enrolled = self.job_store.job(job).enrolled.get(caller)
        if not enrolled or enrolled.enrolment.numerics != delivery.numerics:
            raise RefusedError("That trace names another profile than the one that was probed.")
        uploads.add(seat, delivery)
        if (now := self.node.job(job.id).attempt_of(caller)) and now.key != attempt.key:
            raise NotYetError("The round has just gone on without the caller. Deliver again.")
        return messages.Done(), ()

    def _acknowledge(self, caller: Address, name: messages.AttemptId) -> Acknowledgement:
        job, attempt, _ = open_seat(self._watch, caller, name)
        if not self.uploads(job, attempt).will_judge(caller):
            raise RefusedError("The whole update did not come in time.")
        node = self.node
        return Acknowledgement.sign(node.contracts.domain, job.id, attempt, caller, node.wallet)

    def _pending(self, caller: Address, request: messages.PendingRequest) -> messages.PendingBlobs:
        name = messages.AttemptId(request.job, request.round, request.attempt)
        job, attempt, _ = open_seat(self._watch, caller, name)
        uploads = self.uploads(job, attempt)
        uploads.refresh(caller)

        def model() -> Digest | None:
            offered = self.provisional.offered_to(self.node.job(job.id), caller)
            return offered.model if offered and request.wants_model else None

        def owes() -> bool:
            return not request.uploading and bool(uploads.requests.pending(caller))

        self._watch.wait(lambda: model() or owes() or not uploads.current(), messages.POLL_SECONDS)
        pending, offered = [] if request.uploading else uploads.requests.take(caller), model()
        if not (pending or offered):
            raise NotYetError("No blob is wanted for now.")
        return messages.PendingBlobs(tuple(pending[:_MAX_PENDING]), offered)

    def _stalled(self, caller: Address, name: messages.AttemptId) -> messages.Done:
        job, attempt, seat = open_seat(self._watch, caller, name)
        uploads = self.uploads(job, attempt)
        if len(uploads.context.group(seat.pipeline)) > 1:  # a lone stage waits for nobody
            uploads.stalled[caller] = self._watch.now()
        return messages.Done()

    def _progressed(self, caller: Address, done: messages.SegmentsDone) -> messages.Done:
        job, attempt, _ = open_seat(self._watch, caller, done.attempt)
        self.uploads(job, attempt).segments_done[caller] = done.segments
        return messages.Done()

    def _progress(self, caller: Address, name: messages.AttemptId) -> messages.StepsDone:
        job = self.access.job(name.job)
        attempt = job.current
        if caller != job.client or not attempt or messages.AttemptId.of(job.id, attempt) != name:
            raise RefusedError(f"Round {name.round} is not open in any job of the caller's.")
        return messages.StepsDone(self.uploads(job, attempt).steps_done())
