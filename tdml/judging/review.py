"""A second look at a closed attempt, by someone who does not trust its validator."""

import math
from collections.abc import Callable
from itertools import takewhile

from tdml.core import Digest, FormatError, MissingBlobError, decode
from tdml.core.blobs import DiscardedBlobs
from tdml.judging.audit import Auditor
from tdml.judging.consistency import eligible_losses, selection_flaw
from tdml.judging.context import RoundContext
from tdml.judging.report import Audit, Report
from tdml.judging.rollback_review import UnprovenError, rollback_flaw
from tdml.judging.sources import ClosedRound, OpenRound, StoredEvidence
from tdml.judging.update_bound import bound_flaw
from tdml.proof.executor import Executor
from tdml.proof.pipeline import rerun_pipeline
from tdml.proof.trace import Delivery
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AppealState, AttemptState, JobState, Seat
from tdml.protocol.terms import Ruling, Verdict
from tdml.training.evaluation import Score
from tdml.wallet import Address

SCORE_TOLERANCE, HALF_SCORE_TOLERANCE = 1e-3, 2e-2
"""Relative, since machines round a native loss differently. The second is for 16-bit models."""


def committed_deliveries(context: RoundContext, report: Report) -> dict[Address, Delivery]:
    """The deliveries that a report names, each checked against its seat's commitment."""
    deliveries = {}
    for seat in context.workers:
        if (finding := report.finding(seat.address)) and finding.delivery:
            delivery = decode(context.stores.artifacts.get(finding.delivery), Delivery)
            if not context.has_committed_to(seat, delivery):
                raise FormatError(f"The update shown for {seat.address} is not the one it signed.")
            deliveries[seat.address] = delivery
    return deliveries


def reopen(
    job: JobState,
    read: Callable[[AttemptState, Digest], tuple[RoundContext, Report]],
    number: int,
    before: AttemptState | None = None,
) -> ClosedRound | None:
    """An earlier round as it advanced. `read` takes the attempt and its report's digest.

    A rollback has rounds done again. With `before`, it is the one that that attempt built on.
    """
    attempt = job.completion_of(number)
    if before:
        name = before.round, before.attempt
        earlier = takewhile(lambda each: (each.round, each.attempt) != name, job.history)
        done = [a for a in earlier if a.round == number and a.outcome and a.outcome.advanced]
        attempt = done[-1] if done else None
    if attempt is None or attempt.outcome is None:
        return None
    context, report = read(attempt, attempt.outcome.report)
    return ClosedRound(context, committed_deliveries(context, report), report)


class Review:
    """Raises a `TdmlError` wherever evidence is missing or is not what the chain says."""

    def __init__(
        self,
        context: RoundContext,
        report: Report,
        executor: Executor,
        open_round: OpenRound | None = None,
    ) -> None:
        """With `open_round`, optimizer state that was not stored is rebuilt by replay."""
        if context.attempt.outcome is None:
            raise FormatError("The attempt was never closed.")
        if report.norms and (report.norms.bound or 0) < 0:
            raise FormatError("The report's bound on an update is negative.")
        self.context, self.report, self.outcome = context, report, context.attempt.outcome
        self._executor, self._open_round = executor, open_round or (lambda number: None)
        self._combiner = context.mode.combiner_type(context, executor, report.scales)
        self.deliveries = committed_deliveries(context, report)
        self.auditor = Auditor(context, self.deliveries, executor, StoredEvidence(open_round))

    def aggregate_flaw(self) -> str | None:
        """Why the published model does not follow from the updates and scores, if it does not."""
        context, report, outcome = self.context, self.report, self.outcome
        if (flaw := selection_flaw(self._combiner, outcome, report)) or not outcome.advanced:
            return flaw
        if flaw := self._bound_flaw():
            return flaw
        losses = eligible_losses(context, outcome, report)
        due = self._combiner.combine(self.deliveries, losses, DiscardedBlobs())
        if isinstance(due, str):
            return due
        if (chosen := due.pipelines) != report.aggregated:
            return f"the rule selects pipelines {list(chosen)}, not {list(report.aggregated)}"
        if due.model != outcome.model:
            return "the published model is not the aggregate of the selected updates"
        return None

    def rollback_flaw(self) -> str | None:
        return rollback_flaw(self.context, self.report, self._executor, self._open_round)

    def _bound_flaw(self) -> str | None:
        context, before = self.context, None
        if context.spec.execution_version == 1 and self.report.norms is None:
            return None
        if context.attempt.round > 1 and self.report.norms:
            before = self._open_round(context.attempt.round - 1)
            if before is None:
                raise UnprovenError("The round before, which sets the bound, is not at hand.")
        median = before.report.median_norm if before else None
        return bound_flaw(self._combiner, self.deliveries, self.report, median)

    def score_flaw(self) -> str | None:
        """Which reported loss does not hold, if one does not. It needs the validation rows."""
        context, report, combiner = self.context, self.report, self._combiner
        judged_by_loss = any(each.reason is Reason.NON_FINITE for each in report.findings)
        if not (report.scores or report.advanced or judged_by_loss):  # closed before any scoring
            return None
        for pipeline in (each.index for each in context.attempt.pipelines):
            whole = all(seat.address in self.deliveries for seat in context.group(pipeline))
            if whole and (inspection := combiner.inspect(self.deliveries, pipeline, 0)):
                said, found = report.scores.get(pipeline, Score()), inspection.score
                if not self._agree(said, found):
                    return f"pipeline {pipeline} has {_difference(said, found)}"
        if report.score:
            found = combiner.score_for_report(self.outcome.model) or Score()
            if not self._agree(report.score, found):
                return f"the model has {_difference(report.score, found)}"
        return None

    def _agree(self, said: Score, found: Score) -> bool:
        if self.context.spec.arithmetic.portable:
            return said == found
        if said.loss is None or found.loss is None:
            return said.loss is found.loss
        dtypes = {tensor.spec.dtype for tensor in self.context.spec.program.tensors}
        tolerance = HALF_SCORE_TOLERANCE if dtypes & {"float16", "bfloat16"} else SCORE_TOLERANCE
        return math.isclose(said.loss, found.loss, rel_tol=tolerance, abs_tol=tolerance / 100)

    def replay(self, seat: Seat) -> Audit:
        """Audit a seat in full, and only to the bit."""
        finding = self.report.finding(seat.address)
        earlier = finding.audit.forged_round if finding else None
        if earlier and (forgery := self.auditor.state.forgery_in(earlier, seat)):
            return forgery
        if fault := self.auditor.check_trace(seat):
            return fault
        if obstacle := self.auditor.why_not_replayable(seat):
            return Audit(Reason.NO_EXACT_REPLAY, obstacle)
        return self.auditor.audit(seat, range(self.context.spec.recipe.segments))

    def recompute(self, seat: Seat) -> Digest | None:
        """The gradient hash that a seat should have committed, if it alone decides that."""
        context, executor, finding = self.context, self._executor, self.report.finding(seat.address)
        enrolment = finding.enrolment if finding else None
        if not enrolment or enrolment.signer(context.domain, context.job) != seat.address:
            return None
        if context.mode.private_rows or len(context.group(seat.pipeline)) > 1:
            return None
        numerics = enrolment.numerics
        if executor.why_not_replayable(context.spec, context.probe(seat), numerics):
            return None
        if self.auditor.state.rebuild(seat) or self.auditor.state.missing(seat):
            return None
        profile = executor.profile_for(context.spec, numerics)
        tasks, device = [context.task(seat)], executor.device_for(profile)
        (honest,) = executor.run(rerun_pipeline, tasks, numerics, device, profile=profile)
        return honest.gradient_hash


def _difference(said: Score, found: Score) -> str:
    if said.loss == found.loss:
        return f"an accuracy of {found.accuracy}, not {said.accuracy}"
    return f"a loss of {found.loss}, not {said.loss}"


def hear(
    context: RoundContext,
    appeal: AppealState,
    report: Report,
    executor: Executor,
    open_round: OpenRound | None = None,
) -> Ruling:
    """A vote on version 1 of the contracts. What the validator cannot show is restored."""
    try:
        review = Review(context, report, executor, open_round)
        if appeal.subject is None:
            return Ruling.OVERTURNED if review.aggregate_flaw() else Ruling.UPHELD
        seat = context.attempt.seat(appeal.subject)
        return _hear_seat(review, seat) if seat else Ruling.UPHELD
    except (MissingBlobError, FormatError):  # any other failure is the panel member's own
        return Ruling.RESTORED


def _hear_seat(review: Review, seat: Seat) -> Ruling:
    attempt, verdict = review.context.attempt, review.outcome.verdicts[seat.address]
    challenge = attempt.challenges.get(seat.address)
    if challenge and challenge.answer is None:
        return Ruling.UPHELD
    if seat not in review.context.workers:  # nothing can be proved against what computed nothing
        return Ruling.OVERTURNED if verdict is Verdict.FRAUD else Ruling.UPHELD
    if seat.address not in review.deliveries:
        due = review.recompute(seat) if verdict is Verdict.ABSENT else None
        false = due is not None and due != attempt.commitments[seat.address].commitment.update
        if verdict is Verdict.ABSENT and not due and not review.context.mode.private_rows:
            false = review.auditor.state.rebuild(seat) is not None
        return Ruling.UPHELD if false else Ruling.RESTORED
    failure = review.replay(seat).failure
    guilty = failure is not None and failure.verdict is Verdict.FRAUD
    if verdict is Verdict.ACCEPTED:  # the client's appeal
        return Ruling.OVERTURNED if guilty else Ruling.RESTORED if failure else Ruling.UPHELD
    if guilty:
        return Ruling.UPHELD
    return Ruling.OVERTURNED if verdict is Verdict.FRAUD and not failure else Ruling.RESTORED
