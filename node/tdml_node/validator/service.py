"""The validator's answers to callers: who may have which key, and read or write which blob."""

import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tdml.digests import Bytes, Digest
from tdml.errors import TdmlError
from tdml.judging.context import RoundContext
from tdml.judging.review import disputed_shards
from tdml.proof.executor import Executor
from tdml.proof.probe import Probe
from tdml.proof.trace import Delivery, Numerics
from tdml.protocol.metadata import cuts_of, notice_of
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.records import decode
from tdml.rpc import Listener
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.rpc.transfer import serve_blobs
from tdml.services import messages
from tdml.services.job_vaults import MODELS, REPORTS, SPEC, WORK, shard_name, work_name
from tdml.storage.vault import Vault
from tdml.streams import collect
from tdml.training.parts import Snapshot
from tdml.wallet import Address
from tdml_node.runtime.access import by_latest_block, open_seat
from tdml_node.runtime.node import Node
from tdml_node.validator.job_store import Enrolled, JobStore
from tdml_node.validator.local_faults import CancelledError, RetryingExecutor
from tdml_node.validator.uploads import RoundUploads

_SCOPE = re.compile(
    r"(?:(?P<spec>[0-9a-f]{64})|(?P<job>[0-9]{1,10}))/"
    r"(?P<vault>spec|models|folds|reports|shard-[0-9]{1,2}|work/(?P<round>[0-9]{1,10})-(?P<attempt>[0-9]{1,3}))"
)
_MAX_OWED = 4096
_UNFIT_ROWS = (
    "It cannot run the job on its own rows. They must have the columns, types and labels of the "
    "validation rows. Its log has the cause."
)


class ValidatorService:
    def __init__(self, node: Node, job_store: JobStore, executor: Executor) -> None:
        self._node, self._watch, self._job_store, self._executor = (
            node,
            node.watch,
            job_store,
            executor,
        )
        self._uploads: dict[int, RoundUploads] = {}
        self._lock = threading.Lock()
        self.refused: dict[tuple[int, Address], str] = {}
        """Why each trainer that failed its probe must be dismissed."""
        self.probing: set[tuple[int, Address]] = set()
        """Trainers that have returned their probe, and wait for this node to repeat it."""
        self.failed: dict[int, set[Address]] = {}
        """By job, the trainers whose reports of an error have not been looked into."""

    def listen(self, listener: Listener) -> None:
        listener.serve(messages.OFFER_JOB, self._offer)
        listener.serve(messages.GET_KEYS, self._keys)
        listener.serve(messages.ENROL, self._enrol)
        listener.serve_stream(messages.DELIVER, self._deliver)
        listener.serve(messages.GET_PENDING_BLOBS, self._owed)
        listener.serve(messages.REPORT_STALL, self._stalled)
        listener.serve(messages.REPORT_FAILURE, self._failed)
        serve_blobs(listener, self.readable, self._writable)

    def uploads(self, job: JobState, attempt: AttemptState) -> RoundUploads:
        with self._lock:
            uploads = self._uploads.get(job.id)
            if uploads is None or uploads.context.attempt.opened != attempt.opened:
                held, notice = self._job_store.job(job), notice_of(job)
                current = self._node.job(job.id).current
                if notice is None or current is None or current.opened != attempt.opened:
                    raise RefusedError(f"Round {attempt.round} of job {job.id} is not open.")
                domain, stores = self._node.contracts.domain, held.vaults.stores(attempt)
                context = RoundContext(domain, job.id, notice, held.spec, attempt, stores)
                uploads = RoundUploads(self._node, context, held.vaults[work_name(attempt)])
                self._uploads[job.id] = uploads
            return uploads

    def forget(self, job: int) -> None:
        self._uploads.pop(job, None)
        self.failed.pop(job, None)
        for key in [key for key in list(self.refused) if key[0] == job]:
            self.refused.pop(key, None)

    def is_enrolled(self, job: JobState, seat: Seat) -> bool:
        enrolled = self._job_store.job(job).enrolled.get(seat.address)
        place = cuts_of(job.pipelines[seat.pipeline]), seat.stage
        return enrolled is not None and (enrolled.cuts, enrolled.stage) == place

    def readable(self, caller: Address, scope: str, digests: Sequence[Digest]) -> Vault:
        parsed = _parse(scope)

        def check() -> Vault:
            job, name = self._job(int(parsed["job"] or 0)), parsed["vault"]
            if name.partition("/")[0] not in self._rights(job, caller):
                raise RefusedError(f"{caller} may not read the {name} of job {job.id}.")
            held, seat = self._job_store.job(job), job.seat(caller)
            if seat and parsed["round"]:
                raise RefusedError("A seat may not read what other seats handed in.")
            if seat and name == MODELS:
                snapshot = Snapshot.read(job.model, held.vaults[MODELS])
                cuts = cuts_of(job.pipelines[seat.pipeline])
                allowed = held.mode.placement.readable_model(seat, cuts, snapshot)
                if not {job.model, *allowed}.issuperset(digests):
                    raise RefusedError(
                        "A trainer may read only its own stage of the current model."
                    )
            return held.vaults[name]

        return by_latest_block(self._watch, check)

    def _writable(self, caller: Address, scope: str, sizes: Mapping[Digest, int]) -> Vault:
        parsed = _parse(scope)
        if parsed["spec"]:
            held = self._job_store.offered(caller, parsed["spec"])
            held.charge(parsed["vault"], sizes)
            return held.vaults[parsed["vault"]]
        numbers = (int(parsed[name] or 0) for name in ("job", "round", "attempt"))
        job, attempt, _ = open_seat(self._watch, caller, messages.AttemptId(*numbers))
        uploads = self.uploads(job, attempt)
        owed, limit_bytes = set(uploads.owed(caller)), uploads.context.mode.blob_limit_bytes()
        for digest, size in sizes.items():
            if size > limit_bytes or (digest not in owed and digest not in uploads.vault):
                raise RefusedError(f"The blob {digest} was not asked for, or is too large.")
        return uploads.vault

    def _rights(self, job: JobState, caller: Address) -> list[str]:
        """The keys that a caller is owed now."""
        if caller == job.client:
            return self._job_store.job(job).vaults.names
        if caller in job.terms.panel and job.open_appeals:
            spec = self._job_store.job(job).spec
            disputed = [n for each in job.open_appeals for n in disputed_shards(spec, job, each)]
            return [SPEC, MODELS, WORK, REPORTS, *map(shard_name, disputed)]
        if not job.running or (seat := job.seat(caller)) is None:
            raise RefusedError(f"{caller} is not hired for job {job.id}.")
        if not self.is_enrolled(job, seat):
            return [SPEC]
        cuts, present = (
            cuts_of(job.pipelines[seat.pipeline]),
            job.current.pipelines if job.current else (),
        )
        shards = self._job_store.job(job).mode.placement.readable_shards(seat, cuts, present)
        return [SPEC, MODELS, WORK, *map(shard_name, shards)]

    def _job(self, number: int) -> JobState:
        job = self._watch.ledger.jobs.get(number)
        if job is None or job.terms.validator != self._node.address:
            raise RefusedError(f"This node is not the validator of job {number}.")
        return job

    def _offer(self, caller: Address, offer: messages.JobOffer) -> messages.Done:
        self._job_store.receive(caller, offer)
        return messages.Done()

    def _keys(self, caller: Address, request: messages.KeyRequest) -> messages.SealedKeys:
        names = by_latest_block(self._watch, lambda: self._rights(self._job(request.job), caller))
        job = self._job(request.job)
        own = caller == job.client
        recipient = request.recipient if own else self._node.directory.listing(caller).sealing_key
        return messages.SealedKeys(
            self._job_store.job(job).vaults.encrypt(recipient, job.terms.spec, names)
        )

    def _enrol(self, caller: Address, result: messages.ProbeResult) -> messages.Done:
        def check() -> tuple[JobState, Seat]:
            job = self._job(result.job)
            seat = job.seat(caller)
            if (
                not seat
                or not job.running
                or not seat.computes(job.terms)
                or cuts_of(job.pipelines[seat.pipeline]) != result.cuts
            ):
                raise RefusedError(f"{caller} is not hired for that stage of job {job.id}.")
            return job, seat

        job, seat = by_latest_block(self._watch, check)
        held, notice = self._job_store.job(job), notice_of(job)
        held.mode.placement.check_cuts(result.cuts)
        if result.enrolment.signer(self._node.contracts.domain, job.id) != caller:
            raise RefusedError("The probe's result does not bear the caller's signature.")
        probe = held.mode.placement.probe(seat, result.cuts)
        numerics, replayable = result.enrolment.numerics, not held.mode.private_rows
        obstacle = self._why_not_replayable(job, caller, probe, numerics) if replayable else None
        if obstacle and notice and notice.replay == "exact":
            reason = f'Exact replay is impossible: {obstacle}. Only replay="screen" can hire it.'
            self.refused[job.id, caller] = reason
            self._watch.notify()
            raise RefusedError(reason)
        held.enrol(caller, Enrolled(result.cuts, seat.stage, result.enrolment))
        self._watch.notify()
        return messages.Done()

    def _why_not_replayable(
        self, job: JobState, caller: Address, probe: Probe, numerics: Numerics
    ) -> str | None:
        spec = self._job_store.job(job).spec
        self.probing.add((job.id, caller))
        try:
            return RetryingExecutor(self._node, self._executor, job.id).why_not_replayable(
                spec, probe, numerics
            )
        except CancelledError:
            raise NotYetError("The job has ended, or the validator is stopping.") from None
        except TdmlError as error:
            return f"the validator cannot run its stage: {error}"
        finally:
            self.probing.discard((job.id, caller))

    def _failed(self, caller: Address, failure: messages.Failure) -> messages.Done:
        def check() -> None:
            job = self._job(failure.job)
            if not job.running or not (seat := job.seat(caller)) or not seat.computes(job.terms):
                raise RefusedError(f"{caller} is no trainer of job {job.id}.")

        by_latest_block(self._watch, check)
        self.failed.setdefault(failure.job, set()).add(caller)
        if self._job_store.job(
            self._job(failure.job)
        ).mode.private_rows:  # nobody can try it for them
            self.refused[failure.job, caller] = _UNFIT_ROWS
        self._watch.notify()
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
        enrolled = self._job_store.job(job).enrolled.get(caller)
        if not enrolled or enrolled.enrolment.numerics != delivery.numerics:
            raise RefusedError("That trace names another profile than the one that was probed.")
        uploads.add(seat, delivery)
        return messages.Done(), ()

    def _owed(self, caller: Address, name: messages.AttemptId) -> messages.PendingBlobs:
        job, attempt, _ = open_seat(self._watch, caller, name)
        uploads = self.uploads(job, attempt)
        uploads.refresh(caller)

        def news() -> bool:
            current = self._node.job(job.id).current
            return bool(uploads.owed(caller)) or not current or current.opened != attempt.opened

        self._watch.wait(news, messages.POLL_SECONDS)
        if not (owed := uploads.tell(caller)):
            raise NotYetError("Nothing is owed for now.")
        return messages.PendingBlobs(tuple(owed[:_MAX_OWED]))

    def _stalled(self, caller: Address, name: messages.AttemptId) -> messages.Done:
        job, attempt, seat = open_seat(self._watch, caller, name)
        uploads = self.uploads(job, attempt)
        if len(uploads.context.group(seat.pipeline)) > 1:  # a lone stage waits for nobody
            uploads.stalled[caller] = self._watch.now()
        return messages.Done()


def _parse(scope: str) -> re.Match[str]:
    if (parsed := _SCOPE.fullmatch(scope)) is None:
        raise RefusedError("That scope names no vault.")
    return parsed
