"""One job, as its validator runs it: accept, then open, collect, judge and close each round."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial

from tdml.chain.connection import ChainError
from tdml.chain.watch import GRACE_SECONDS
from tdml.core import FormatError, MissingBlobError, StorageError, TdmlError, encode
from tdml.core.units import format_wei
from tdml.judging.combiner import score_model
from tdml.judging.context import Stores
from tdml.judging.judge import Judge
from tdml.judging.report import Report
from tdml.protocol.commitment import hash_secret
from tdml.protocol.early_stopping import out_of_patience
from tdml.protocol.metadata import Notice, notice_of
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, JobState
from tdml.scheduling.admission import why_too_risky
from tdml.scheduling.validation import validate_spec
from tdml.services.job_vaults import FOLDS, MODELS, REPORTS, WORK
from tdml.wallet import Address
from tdml_node.validator.job_store import JobNotHeldError, StoredJob
from tdml_node.validator.local_faults import (
    CancelledError,
    LostBlobError,
    RetryingExecutor,
    retry_local_faults,
)
from tdml_node.validator.membership import Membership
from tdml_node.validator.repair import JobRepair, RepairingExecutor
from tdml_node.validator.reproduce_failure import reproduce_failure
from tdml_node.validator.service import ValidatorService
from tdml_node.validator.upload_check import admit_upload
from tdml_node.validator.uploads import RoundUploads

_LAST_CALL_SECONDS = 5.0
"""Kept in hand before a deadline."""
_TICK_SECONDS = 0.5
_MAX_FALSE_ALARMS = 2
"""Each costs the validator a run of a whole pipeline."""
_DIVERGED = "Honest training gives a loss that is not finite. Lower the learning rate."
_STILL_RESTORING = "The validator's disk has lost a blob, and it was not restored in time."
_STOPPED_EARLY = "The validation loss has not fallen for as many rounds as the job's patience."

_log = logging.getLogger(__name__)


class JobCoordinator:
    def __init__(self, service: ValidatorService, job: int) -> None:
        self.service, self.node, self.id = service, service.node, job
        self.reports = service.reports(job)
        self._investigated: dict[int, object] = {}
        self._false_alarms = Counter[Address]()
        self._contracts, self._watch = self.node.contracts, self.node.watch

    @property
    def job(self) -> JobState:
        return self.node.job(self.id)

    @property
    def _held(self) -> StoredJob:
        return self.service.job_store.job(self.job)

    @cached_property
    def executor(self) -> RetryingExecutor:
        repairing = RepairingExecutor(self._repair, self.service.executor)
        return RetryingExecutor(self.node, repairing, self.id)

    def perform(self, duty: Callable[[], None]) -> None:
        """Begin the duty again after each repair. A blob that is lost for good ends the job."""
        try:
            self._repair.run(duty)
        except (LostBlobError, JobNotHeldError) as error:
            if self.job.running:
                self._abandon(str(error))

    def consider(self) -> None:
        """Accept a posted job, or decline it with the reason."""
        try:
            retry_local_faults(self.node, self.id, lambda: self._check(self.job))
        except CancelledError:
            return
        except Exception as error:  # a stranger's job can be wrong in ways that nobody foresaw
            _log.warning("Job %d: declining it: %s", self.id, error)
            self.node.send(self._contracts.decline, self.id, str(error))
        else:
            self.node.send(self._contracts.accept, self.id)

    def keep_staffed(self) -> None:
        """Fill seats for as long as the job runs, and open each round when its seats are ready."""
        while (job := self.job).running:
            self._raise_if_lost()
            if not job.current and out_of_patience(job):
                self.node.send(self._contracts.abandon, self.id, _STOPPED_EARLY)
                continue
            before = self._staffing()
            if (readiness := self._membership.reconcile()) is None or self.job is not job:
                continue
            in_hand = min(_LAST_CALL_SECONDS, job.terms.hire_timeout / 4)
            last_call = self._watch.passed(job.deadline - in_hand)
            if not job.current and (last_call or not readiness.may_become_ready):
                if not last_call:
                    self._membership.announce(readiness)
                if self._diverged(job):
                    self.node.send(self._contracts.abandon, self.id, _DIVERGED)
                elif readiness.ready:
                    hashed = hash_secret(self._secret(*job.next_attempt))
                    self.node.send(self._contracts.open_round, self.id, hashed, readiness.ready)
                elif last_call:
                    reasons = ["No pipeline could be staffed in time.", *readiness.waiting[:1]]
                    self.node.send(self._contracts.abandon, self.id, " ".join(reasons))
            self._await_change(self._staffing, before, self._watch.now() + _TICK_SECONDS)

    def close(self, attempt: AttemptState) -> None:
        uploads = self.service.uploads(self.job, attempt)
        secret = self._secret(attempt.round, attempt.attempt)
        with contextlib.closing(Judge(uploads.context, secret, self.executor)) as judge:
            if (sealed := self._collect(uploads, judge)) is None:
                return
            if (report := self._decide(judge, sealed, uploads)) is None:
                return
        since, stalls = sealed.commit_deadline - _LAST_CALL_SECONDS, uploads.stalled.copy()
        self.reports.update(excused=lambda _: frozenset(a for a in stalls if stalls[a] > since))
        if self._ends_early(report, sealed):
            with contextlib.suppress(CancelledError):
                uploads.keep_ending_states(report)
        self._publish(report, secret)
        uploads.prune(report)

    def judge(self, judge: Judge, sealed: AttemptState, uploads: RoundUploads) -> Report:
        enrolments = {address: each.enrolment for address, each in self._held.enrolled.items()}
        return judge.decide(sealed, uploads.deliveries_to_judge(), uploads, enrolments)

    def investigate(self) -> None:
        """End the job with the error that a trainer reported, if this node gets it too."""
        address, job = min(self.reports.now.failures, default=""), self.job
        self.reports.update(failures=lambda held: held - {address})
        if (seat := job.seat(address)) is None or self._false_alarms[address] >= _MAX_FALSE_ALARMS:
            return
        enrolled = (held := self._held).is_enrolled(job, seat)
        # A round is the whole pipeline's, and a probe one seat's.
        work = job.model if enrolled else seat
        if self._investigated.get(seat.pipeline) == work:
            return
        self._investigated[seat.pipeline] = work
        with contextlib.suppress(CancelledError):
            if reason := reproduce_failure(self.executor, held, job, seat, enrolled=enrolled):
                retry_local_faults(self.node, self.id, lambda: self._abandon(reason))
            else:
                self._false_alarms[address] += 1

    def _decide(self, judge: Judge, sealed: AttemptState, uploads: RoundUploads) -> Report | None:
        """None if the job ends instead. The contracts then pay every seat that has committed."""
        try:
            return self.judge(judge, sealed, uploads)
        except (StorageError, ChainError, MissingBlobError):  # it is judged again
            raise
        except TdmlError as error:
            self._abandon(f"The job fails as round {sealed.round} is scored. {error}")
        except CancelledError:
            pass
        return None

    def _abandon(self, reason: str) -> None:
        _log.warning("Job %d: ending it. %s", self.id, reason)
        self.node.send(self._contracts.abandon, self.id, reason)

    def _check(self, job: JobState) -> None:
        node, executor, notice = self.node, self.executor, self._notice
        if (free := self._watch.ledger.nodes[node.address].free_stake) < job.terms.validator_bond:
            has, bond = format_wei(free), format_wei(job.terms.validator_bond)
            raise TdmlError(f"The validator has {has} of free stake, and the bond is {bond}.")
        if job.terms.validator_fee < node.settings.min_wage:
            lowest = format_wei(node.settings.min_wage)
            raise TdmlError(f"The validator's lowest fee is {lowest} a round.")
        if risk := why_too_risky(job.terms):
            raise TdmlError(f"The validator will not be bound by the job: {risk}.")
        if (notice.stages or 1) > job.terms.max_trainers:
            raise FormatError("The job has more stages than its terms have seats for.")
        self.service.job_store.adopt(job)
        held = self._held
        spec, vaults = held.spec, held.vaults
        executor.run(validate_spec, spec, job.terms, notice, node.settings.memory_bytes)
        admit_upload(held, job.model, executor)
        stores = Stores(vaults[MODELS], vaults[WORK], {}, vaults[FOLDS])
        if spec.folds:
            executor.run(score_model, spec, job.model, [0], stores, executor.device)

    def _collect(self, uploads: RoundUploads, judge: Judge) -> AttemptState | None:
        """Wait for commitments and then updates. Returns None if the job ends meanwhile."""
        watch, terms = self._watch, self.job.terms
        while attempt := uploads.current():
            deliveries = uploads.deliveries()
            judge.look_at(deliveries)
            deadline, window = attempt.commit_deadline + 1.0, float(terms.round_timeout)
            if attempt.sealed:
                window /= 2
                deadline = max(deadline, attempt.sealed.timestamp + window)
                if set(attempt.commitments) <= set(deliveries):
                    return attempt
            # Seats can do nothing without this node, so after its lapse their time starts afresh.
            pressed = watch.now() > attempt.judge_deadline - terms.judge_timeout / 2
            if not pressed:
                deadline = max(deadline, self._repair.delayed_until + window)
            self._raise_if_lost()
            if watch.passed(deadline, GRACE_SECONDS if pressed else window):
                if self._repair.restoring:
                    raise LostBlobError(_STILL_RESTORING)
                if attempt.sealed:
                    uploads.refresh_all()
                    return attempt
                self.node.send(self._contracts.seal_round, self.id)
                continue
            seen, deadline = (attempt, len(deliveries)), max(deadline, watch.now() + _TICK_SECONDS)
            self._await_change(
                lambda: (self.job.current, len(uploads.deliveries())), seen, deadline
            )
        return None

    def _publish(self, report: Report, secret: bytes) -> None:
        digest = self._held.vaults[REPORTS].put(encode(report))
        job, round = self.id, self.job.next_attempt[0]
        close = self._contracts.close_round
        if back := report.rollback:
            close = partial(close, rollback=(back.round, back.seat))
            _log.warning("Job %d: going back to the start of round %d.", job, back.round)
        self.node.send(
            close,
            *(job, secret, report.model, digest, report.advanced),
            report.score.loss if report.score else None,
            {finding.address: finding.verdict for finding in report.findings},
            {finding.address: int(finding.reason) for finding in report.findings},
        )
        used = len(report.aggregated)
        _log.info("Job %d: closed round %d with %d pipelines in the aggregate.", job, round, used)
        for each in report.findings:
            if not each.verdict.paid:
                why = each.audit.detail or each.reason.text
                _log.warning("Job %d: %s is %s: %s.", job, each.address, each.verdict, why)

    def _raise_if_lost(self) -> None:
        if reason := self._repair.fatal:
            raise LostBlobError(reason)

    def _await_change(self, look: Callable[[], object], seen: object, until: float) -> None:
        self._watch.wait(lambda: look() != seen, until=until)

    def _staffing(self) -> object:
        """Changes whenever the seats may. It runs under the ledger's lock, so it reads no store."""
        job = self.job
        return job.status, len(job.history), job.pipelines, job.applicants, self.reports.now

    def _diverged(self, job: JobState) -> bool:
        """A round is a pure function, so one that all trained faithfully to NaN is not retried."""
        outcome = job.history[-1].outcome if job.history else None
        if outcome is None or outcome.advanced:
            return False
        if (held := self._held).mode.private_rows:  # no replay can vouch for members
            scores = held.record(REPORTS, outcome.report, Report).scores.values()
            return len(scores) == len(job.pipelines) and all(s.loss is None for s in scores)
        return set(outcome.reasons.values()) == {Reason.NON_FINITE}

    def _ends_early(self, report: Report, sealed: AttemptState) -> bool:
        """Whether patience runs out with this round, while there is time to ask for states."""
        job, recipe = self.job, self._held.spec.recipe
        in_time = self._watch.now() + 2 * job.terms.challenge_timeout < sealed.judge_deadline
        loss = report.score.loss if report.score else None
        return bool(recipe.state_interval) and in_time and out_of_patience(job, [loss])

    def _secret(self, round: int, attempt: int) -> bytes:
        """Derived from the node's key, so that a restart cannot lose it."""
        return self.node.identity.storage_key(
            f"draw/{self.node.deployment}/{self.id}/{self.job.terms.spec}/{round}/{attempt}"
        )

    @cached_property
    def _repair(self) -> JobRepair:
        return self.service.repair(self.id)

    @cached_property
    def _notice(self) -> Notice:
        if (notice := notice_of(self.job)) is None:
            raise FormatError("The job's notice cannot be read. The validator may need an upgrade.")
        return notice

    @cached_property
    def _membership(self) -> Membership:
        return Membership(self.node, self.reports, self._held, self.id, self._notice)
