"""One job, as its validator runs it: accept, then open, collect, judge and close each round."""

import contextlib
import logging
from collections.abc import Iterator
from functools import cached_property, partial

from tdml.chain.connection import ChainError
from tdml.core import Digest, MissingBlobError, StorageError, TdmlError, encode
from tdml.judging.combiner import Combination
from tdml.judging.context import Deliveries
from tdml.judging.hearing import promises_replay
from tdml.judging.judge import Judge, Offer
from tdml.judging.report import Report
from tdml.protocol.commitment import hash_secret
from tdml.protocol.early_stopping import out_of_patience
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, JobState
from tdml.protocol.terms import Verdict
from tdml.services import messages
from tdml.services.job_vaults import MODELS, REPORTS
from tdml_node.runtime.node import Duty
from tdml_node.validator.acceptance import readable_notice
from tdml_node.validator.base_coordinator import TICK_SECONDS, Coordinator
from tdml_node.validator.collecting import collect
from tdml_node.validator.deadlines import (
    NOT_JUDGED,
    is_last_call,
    is_last_call_late,
)
from tdml_node.validator.late_work import LateWorkJudge
from tdml_node.validator.local_faults import (
    CancelledError,
)
from tdml_node.validator.membership import Membership
from tdml_node.validator.provisional import delete_provisional, make_durable
from tdml_node.validator.quorum import Quorum
from tdml_node.validator.seat_reports import PRIVACY_LIMIT
from tdml_node.validator.service import ValidatorService
from tdml_node.validator.uploads import RoundUploads

_PRIVACY_SPENT = (
    "No member is left that may spend more of its rows' privacy, by the job's epsilon or its own "
    "--max-epsilon."
)
_DIVERGED = "Honest training gives a loss that is not finite. Lower the learning rate."
_STOPPED_EARLY = "The validation loss has not fallen for as many rounds as the job's patience."

_log = logging.getLogger(__name__)


class JobCoordinator(Coordinator):
    def __init__(self, service: ValidatorService, job: int) -> None:
        super().__init__(service, job)
        self._judging: tuple[Judge, RoundUploads] | None = None
        """While the open attempt's audits run."""
        self._late_judges: dict[object, LateWorkJudge] = {}
        """By the key of their work."""

    def work_duties(self, job: JobState) -> Iterator[Duty]:
        # Only where sound work wins its wage back on appeal, since the delay may be this node's.
        can_appeal = job.terms.has_panel and promises_replay(job)
        now, floor = self._watch.now(), self._contracts.safe_timeout
        if can_appeal and self._judging and is_last_call(job, now, floor):
            yield "close it unfinished", partial(self.close_unfinished, *self._judging)
        if not job.finishing:
            yield "keep it staffed", partial(self.perform, self.keep_staffed)
        if attempt := job.current:
            close = partial(self.perform, partial(self.close, attempt))
            yield f"close round {attempt.round}.{attempt.attempt}", close
        for work in job.open_late:
            if not (attempt and attempt.opened == work.opened):
                name = f"close the late work of pipeline {work.pipelines[0].index}"
                yield name, partial(self.perform, partial(self.close_late, work))
                late = self._late_judges.get(work.key)
                if can_appeal and late and late.busy and is_last_call_late(job, work, now, floor):
                    yield f"{name} unfinished", late.close_unfinished

    def keep_staffed(self) -> None:
        """Fill seats for as long as the job runs, and open each round when its seats are ready."""
        while self._ending.acting and not self._ending.fault and not self.job.finishing:
            self._raise_if_lost()
            if not (job := self.job).current and out_of_patience(job):
                self._ending.abandon(_STOPPED_EARLY)
                continue
            before = self._staffing()
            if (readiness := self._membership.reconcile()) is None or self.job is not job:
                continue
            margin = self._margin_seconds(job.terms.hire_timeout)
            last_call = self._watch.passed(job.deadline - margin)
            if not job.current and (last_call or not readiness.may_become_ready):
                if not last_call:
                    self._membership.announce(readiness)
                if self._diverged(job):
                    self._ending.abandon(_DIVERGED)
                elif readiness.ready:
                    self._open(job, readiness.ready)
                elif _privacy_is_spent(job):
                    self._ending.abandon(_PRIVACY_SPENT)
                elif last_call:
                    reasons = ["No pipeline could be staffed in time.", *readiness.waiting[:1]]
                    self._ending.abandon(" ".join(reasons))
            self._await_change(self._staffing, before, self._watch.now() + TICK_SECONDS)

    def close(self, attempt: AttemptState) -> None:
        uploads = self.service.uploads(self.job, attempt)
        secret = self._secret(attempt.round, attempt.attempt)
        draft = self._held.vaults[MODELS].without_copies().unsynced()
        offer = Offer(draft, partial(self._offer, uploads))
        judge = Judge(uploads.context, secret, self.executor, offer)
        try:
            with contextlib.closing(judge):
                quorum = self._quorum(attempt, judge)
                if (sealed := collect(self.node, uploads, self._repair, judge, quorum)) is None:
                    return
                self._judging = judge, uploads
                if (report := self._decide(judge, sealed, uploads)) is None:
                    return
        except CancelledError:
            return
        finally:
            self._judging = None
        self._check_offer(report)
        self.reports.excuse(sealed, uploads.stalled)
        if self._ends_early(report, sealed):
            with contextlib.suppress(CancelledError):
                uploads.keep_ending_states(report)
        with contextlib.suppress(CancelledError):
            uploads.rebuild_states(report)
        digest = self._held.vaults[REPORTS].put(encode(report))
        self._await_standby(messages.Closing(messages.AttemptId.of(self.id, sealed), digest))
        with self._ending.turn:
            if self._ending.fault or not uploads.current():
                return
            self._publish(report, digest, secret)
        uploads.prune(report)

    def close_late(self, work: AttemptState) -> None:
        secret = self._secret(work.round, work.attempt, work.pipelines[0].index)
        judge = LateWorkJudge(self.service, self.id, self.executor, secret)
        self._late_judges[work.key] = judge
        try:
            judge.close(work)
        finally:
            del self._late_judges[work.key]

    def close_unfinished(self, judge: Judge, uploads: RoundUploads) -> None:
        """Dropping the attempt would pay every seat that committed, whatever it handed in."""
        if (sealed := uploads.current()) is None:
            return
        held, deliveries = self._held, uploads.deliveries_to_judge()
        report = judge.decide_unfinished(sealed, deliveries, uploads, held.enrolments)
        digest = held.vaults[REPORTS].put(encode(report))
        with self._ending.turn:
            if not self._ending.fault and uploads.current() == sealed:
                self._publish(report, digest, self._secret(sealed.round, sealed.attempt))
                self._ending.note_fault(NOT_JUDGED)

    def judge(self, judge: Judge, sealed: AttemptState, uploads: RoundUploads) -> Report:
        return judge.decide(sealed, uploads.deliveries_to_judge(), uploads, self._held.enrolments)

    def _open(self, checked: JobState, pipelines: list[int]) -> None:
        """The contracts refuse it if the seats have changed since they were checked."""
        hashed = hash_secret(self._secret(*checked.next_attempt))
        with self._ending.turn:
            if self._ending.acting and not self._ending.fault:
                self.node.send(
                    self._contracts.open_round, self.id, hashed, pipelines, checked.staffings
                )

    def _quorum(self, attempt: AttemptState, judge: Judge) -> Quorum | None:
        def hash_for(pipeline: int) -> Digest:
            return hash_secret(self._secret(attempt.round, attempt.attempt, pipeline))

        return Quorum(self.node, self.id, judge, hash_for) if self.job.terms.quorum else None

    def _decide(self, judge: Judge, sealed: AttemptState, uploads: RoundUploads) -> Report | None:
        """None if the job ends instead. Version 1 then pays every seat that has committed."""
        try:
            return self.judge(judge, sealed, uploads)
        except (StorageError, ChainError, MissingBlobError):  # it is judged again
            raise
        except TdmlError as error:
            reason = f"The job fails as round {sealed.round} is scored. {error}"
        if self.job.contracts_version == 1:
            self._ending.abandon(reason)
            return None
        report = judge.decide_unscored(
            sealed, uploads.deliveries_to_judge(), uploads, self._held.enrolments
        )
        # A forged update may be what failed, and the job then goes on without its forger.
        if all(finding.verdict is not Verdict.FRAUD for finding in report.findings):
            self._ending.abandon(reason)
        return report

    def _offer(self, uploads: RoundUploads, deliveries: Deliveries, model: Combination) -> None:
        """Seats need not wait for this node's disk."""
        if sealed := uploads.current():
            self.service.provisional.offer(self.id, sealed, deliveries, model)
        make_durable(model.model, uploads.context.spec, self._held.vaults[MODELS])

    def _check_offer(self, report: Report) -> None:
        """Take back a provisional model that the audits have not borne out."""
        if model := self.service.provisional.withdraw_unless(self.id, report.model):
            delete_provisional(model, report.model, self.job, self._held.vaults[MODELS])

    def _await_standby(self, closing: messages.Closing) -> None:
        if (job := self.job).standby:
            last_call = job.deadline - 2 * self._margin_seconds(job.terms.judge_timeout)
            until = min(self._watch.now() + job.terms.round_timeout, last_call)
            self.service.standby_link(self.id).await_mirror(closing, until)

    def _publish(self, report: Report, digest: Digest, secret: bytes) -> None:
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

    def _staffing(self) -> object:
        """Changes whenever the seats may. It runs under the ledger's lock, so it reads no store."""
        job = self.job
        past = len(job.history), len(job.late_history)
        return job.status, past, job.pipelines, job.applicants, self.reports.now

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

    @cached_property
    def _membership(self) -> Membership:
        return Membership(self.node, self.reports, self._held, self.id, readable_notice(self.job))


def _privacy_is_spent(job: JobState) -> bool:
    """Whether the last member has gone at its limit. Waiting would not bring it back."""
    at_limit = [each.reason == PRIVACY_LIMIT for each in job.dismissals[-1:]]
    return any(at_limit) and not any(any(pipeline.trainers) for pipeline in job.pipelines)
