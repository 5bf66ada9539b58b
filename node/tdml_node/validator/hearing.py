"""Gathering the evidence for one appeal on version 2 of the contracts, within the time for it."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from tdml.chain.watch import StoppedError
from tdml.core import AbandonedError, Digest, FormatError, StorageError, TdmlError, decode
from tdml.core.retry import retry
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.judging.context import RoundContext
from tdml.judging.hearing import (
    Opinion,
    check_deliveries,
    evidence_due,
    late_work_to_review,
    opinion_from_chain,
    opinion_from_evidence,
)
from tdml.judging.report import Report
from tdml.judging.review import reopen
from tdml.judging.sources import ClosedRound
from tdml.proof.executor import LOCAL_FAULTS, Executor
from tdml.protocol.accounts import author_of
from tdml.protocol.metadata import notice_of
from tdml.protocol.settlement import demanded_models, good_attempts
from tdml.protocol.state import AppealState, AttemptState, JobState
from tdml.protocol.terms import Ruling
from tdml.receipts.receipt import attempts_behind
from tdml.rpc.errors import PASSING_ERRORS
from tdml.scheduling.validation import validate_spec
from tdml.services.job_vaults import FOLDS, SPEC, JobVaults, work_name
from tdml.services.metering import TransferMeter
from tdml.services.remote_job import RemoteJob, holders_of
from tdml.storage.store import Store
from tdml.training.spec import MAX_SPEC_BYTES, JobSpec
from tdml.wallet import Address
from tdml_node.runtime.node import Node
from tdml_node.validator.panel_access import delivers_updates, disputed_shards

T = TypeVar("T")

_REFUSAL_SECONDS = 5.0
"""A validator that says no is asked again for so long, in case that was a passing fault."""
_LOCAL_ATTEMPTS = 3

_log = logging.getLogger(__name__)


def models_held_by(job: JobState, validator: Address) -> set[Digest]:
    """Those that the acting validator answers for: what it was given, built on or made."""
    own = [each for each in job.history if author_of(job, each) == validator]
    made = {each.outcome.model for each in own if each.outcome}
    return {job.terms.model, job.model, *made, *(each.start_model for each in own)}


class _WithheldError(Exception):
    """It is no `TdmlError`, which an audit would take for a replay that failed."""


class _OutOfTimeError(Exception):
    pass


class Hearing:
    """The validator has half of the hearing to show its evidence, and the standby can do it too."""

    opinion_from_chain = staticmethod(opinion_from_chain)

    def __init__(
        self, node: Node, executor: Executor, job: JobState, appeal: AppealState, store: Store
    ) -> None:
        self._node, self._executor, self._job, self._appeal = node, executor, job, appeal
        self._attempt = job.attempt(appeal.round, appeal.attempt, appeal.subject)
        self._author = author_of(job, self._attempt) if self._attempt else job.validator
        self._meter = TransferMeter(node.watch.now)
        peers = node.contracts.domain, node.identity, node.directory
        holders = sorted(holders_of(job), key=lambda each: each != self._author)
        # The other holder's silence counts against the accused, so it gets only a short turn.
        turn_seconds = job.terms.hearing_timeout / 8
        self._remote = RemoteJob(job, *peers, store, lambda: holders, self._meter, turn_seconds)
        self._opinion: Opinion | None = None
        self._owed = True
        """Whether the blobs that are being fetched are the accused validator's to hold."""
        self._over = threading.Event()
        self.model_vaults: JobVaults | None = None
        """After a demand, those in which the model now lies."""

    def hold(self, until: float) -> Opinion:
        """Returns at the chain time `until` at the latest."""
        watch, hearing_seconds = self._node.watch, self._job.terms.hearing_timeout
        threading.Thread(target=self._work, daemon=True).start()
        try:
            while not watch.wait(
                self._over.is_set, until=min(until, watch.now() + hearing_seconds / 8)
            ):
                if watch.now() >= until:
                    return self._opinion or self._opinion_without_time()
                if self._meter.starved(hearing_seconds / 8):
                    self._meter.cut()  # so that the other holder gets its turn
        finally:
            self._over.set()
            self._meter.cut()
        return self._opinion or Opinion(Ruling.DISMISSED, "the hearing failed")

    def _opinion_without_time(self) -> Opinion:
        half = self._job.terms.hearing_timeout / 2
        # Unless this node heard the chain all that time, its own link may be what failed.
        if self._meter.starved(half) and self._node.watch.steady_seconds >= half:
            return self._withheld("it sent little or nothing for half of the hearing")
        return Opinion(Ruling.DISMISSED, "this node ran short of time")

    def _withheld(self, why: str) -> Opinion:
        if self._owed:
            return Opinion(Ruling.RESTORED, f"the validator did not show the evidence: {why}")
        return Opinion(Ruling.DISMISSED, f"another validator's evidence is missing: {why}")

    def _work(self) -> None:
        try:
            self._opinion = retry(self._weigh, on=LOCAL_FAULTS, attempts=_LOCAL_ATTEMPTS)
        except _WithheldError as error:
            self._opinion = self._withheld(str(error))
        except (_OutOfTimeError, StoppedError):
            pass
        except Exception as error:  # a stranger's job can fail in ways that nobody foresaw
            unexpected = None if isinstance(error, TdmlError) else error
            _log.warning("Job %d: cannot hear an appeal.", self._job.id, exc_info=unexpected)
            self._opinion = self._opinion or Opinion(Ruling.DISMISSED, str(error))
        finally:
            self._over.set()
            self._node.watch.notify()

    def _weigh(self) -> Opinion:
        job, attempt, notice = self._job, self._attempt, notice_of(self._job)
        if notice is None or notice.execution_version not in EXECUTION_VERSIONS:
            return Opinion(Ruling.DISMISSED, "this release cannot run the job")
        # The client wrote the spec, so what is wrong with it is not held against the validator.
        spec = decode(self._fetch(self._read_spec), JobSpec)
        if attempt is None or attempt.outcome is None:
            return self._fetch_model(spec)
        memory_bytes = self._node.settings.memory_bytes
        self._executor.run(validate_spec, spec, job.terms, notice, memory_bytes)
        return self._weigh_evidence(spec, attempt, attempt.outcome.report)

    def _weigh_evidence(self, spec: JobSpec, attempt: AttemptState, digest: Digest) -> Opinion:
        """`digest` is that of the attempt's report."""
        job, remote = self._job, self._remote
        for shard in disputed_shards(spec, job, self._appeal):
            self._fetch(partial(remote.fetch_shard, shard))
        late = [
            self._fetch(partial(self._read_round, work, work.outcome.report))
            for work in late_work_to_review(job, self._appeal)
            if work.outcome
        ]
        shown = self._fetch(partial(self._read_round, attempt, digest))
        earlier = partial(self._open_round, attempt)
        return opinion_from_evidence(job, self._appeal, *shown, self._executor, earlier, late)

    def _read_spec(self) -> bytearray:
        self._remote.fetch(SPEC, [digest := self._job.terms.spec], MAX_SPEC_BYTES)
        return self._remote.vaults[SPEC].get(digest)

    def _read_round(self, attempt: AttemptState, digest: Digest) -> tuple[RoundContext, Report]:
        remote = self._remote
        context, report = remote.context(attempt), remote.report(digest)
        due = evidence_due(context, report)
        traces = [each.delivery for each in due.findings if each.delivery]
        remote.fetch(work_name(attempt), traces, MAX_SPEC_BYTES)
        check_deliveries(remote.context(attempt), due)
        remote.fetch_model(attempt.start_model)
        remote.fetch_updates(attempt, due)
        return remote.context(attempt), report  # afresh, since the keys may have changed

    def _open_round(self, before: AttemptState, number: int) -> ClosedRound | None:
        def read(attempt: AttemptState, digest: Digest) -> tuple[RoundContext, Report]:
            self._owed = author_of(self._job, attempt) == self._author
            return self._fetch(partial(self._read_round, attempt, digest))

        try:
            closed = reopen(self._job, read, number, before)
        except FormatError as error:
            raise _WithheldError(error) from None
        self._owed = True
        return closed

    def _fetch_model(self, spec: JobSpec) -> Opinion:
        job, remote = self._job, self._remote
        last, *earlier = demanded_models(job, self._appeal)
        # A standby takes over with the latest model, and may never have got an earlier one.
        made = models_held_by(job, self._author)
        self._owed = last in made  # an appeal can take the job back to before the takeover

        def fetch_weights(models: Iterable[Digest]) -> None:
            for model in models:
                remote.fetch_model(model, lambda whole: list(whole.parts))

        def read() -> None:
            fetch_weights([last, *made.intersection(earlier)])
            for attempt in good_attempts(self._job) if delivers_updates(spec) else ():
                if attempt.outcome and attempt.outcome.advanced:
                    remote.fetch_updates(attempt, remote.report(attempt.outcome.report))

        self._fetch(read)
        self.model_vaults = remote.vaults
        self._opinion = Opinion(Ruling.UPHELD, "the validator handed the model over")
        with contextlib.suppress(TdmlError):
            fetch_weights(set(earlier) - made)
        # These complete a receipt, and the model is worth having without them.
        with contextlib.suppress(TdmlError):
            for attempt in attempts_behind(self._job, None):
                if attempt.outcome:
                    remote.report(attempt.outcome.report)
        with contextlib.suppress(TdmlError):
            limit_bytes = max(MAX_SPEC_BYTES, remote.blob_limit_bytes)
            if spec.attachment:
                remote.fetch(FOLDS, [spec.attachment], limit_bytes)
        return self._opinion

    def _fetch(self, read: Callable[[], T]) -> T:
        """Raises `_WithheldError` if every holder answers, and none gives what `read` asks for."""

        def ask() -> T:
            if self._over.is_set():
                raise _OutOfTimeError
            return read()

        warn = partial(_log.warning, "Job %d: cannot get the evidence yet: %s", self._job.id)
        try:
            with self._meter.waiting():
                return retry(
                    partial(
                        retry,
                        ask,
                        on=(*PASSING_ERRORS, AbandonedError),
                        max_pause_seconds=2,
                        warn=warn,
                    ),
                    on=TdmlError,
                    stop_if=lambda error: isinstance(error, StorageError),
                    seconds=_REFUSAL_SECONDS,
                    max_pause_seconds=1,
                )
        except StorageError:
            raise
        except TdmlError as error:
            raise _WithheldError(error) from None
