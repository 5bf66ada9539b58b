"""A second look at a closed attempt, by someone who does not trust its validator."""

import math

from tdml.blobs import DiscardedBlobs
from tdml.digests import Digest
from tdml.errors import FormatError, MissingBlobError, TdmlError
from tdml.judging.audit import Auditor, NoWitnesses
from tdml.judging.consistency import eligible_losses, selection_flaw
from tdml.judging.context import Case
from tdml.judging.report import Audit, Report
from tdml.judging.scoring import inspect_update, report_folds, score_model
from tdml.modes.local_sgd.aggregate import aggregate, claimed_rows, update_of
from tdml.modes.parameter_server.assembly import assemble
from tdml.proof.executor import Bench
from tdml.proof.pipeline import rerun_pipeline
from tdml.proof.trace import Delivery
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AppealState, Seat
from tdml.protocol.terms import Ruling, Verdict
from tdml.records import decode
from tdml.training.evaluation import Score
from tdml.wallet import Address

SCORE_TOLERANCE, HALF_SCORE_TOLERANCE = 1e-3, 2e-2
"""Relative, since another machine rounds a loss otherwise. The second is for 16-bit models."""


def committed_deliveries(case: Case, report: Report) -> dict[Address, Delivery]:
    """The deliveries that a report names, each checked against its seat's commitment."""
    deliveries = {}
    for seat in case.workers:
        if (finding := report.finding(seat.address)) and finding.delivery:
            deliveries[seat.address] = decode(case.stores.work.get(finding.delivery), Delivery)
            if not case.has_committed_to(seat, deliveries[seat.address]):
                raise FormatError(f"The update shown for {seat.address} is not the one it signed.")
    return deliveries


class Review:
    """Raises a `TdmlError` wherever evidence is missing or is not what the chain says."""

    def __init__(self, case: Case, report: Report, bench: Bench) -> None:
        if case.attempt.outcome is None:
            raise FormatError("The attempt was never closed.")
        self.case, self.report, self.outcome = case, report, case.attempt.outcome
        self._bench = bench
        self.deliveries = committed_deliveries(case, report)
        self.auditor = Auditor(case, self.deliveries, bench, NoWitnesses())

    def aggregate_flaw(self) -> str | None:
        """Why the published model does not follow from the updates and scores, if it does not."""
        case, report, outcome = self.case, self.report, self.outcome
        if (flaw := selection_flaw(case, outcome, report)) or not outcome.advanced:
            return flaw
        if case.spec.mode != "local-steps":
            return self._whole_round_flaw()
        losses = eligible_losses(case, outcome, report)
        updates = {pipeline: update_of(case, self.deliveries, pipeline) for pipeline in losses}
        rows = claimed_rows(case, self.deliveries, losses)
        start, sink = case.attempt.start_model, DiscardedBlobs()
        selected, model = self._bench.run(
            aggregate, case.spec, case.notice, start, losses, updates, case.stores, sink, rows
        )
        if selected != report.aggregated:
            return f"the rule selects pipelines {list(selected)}, not {list(report.aggregated)}"
        if model != outcome.model:
            return "the published model is not the aggregate of the selected updates"
        return None

    def _whole_round_flaw(self) -> str | None:
        case, due = self.case, self.case.attempt.start_model
        if case.spec.sharing:
            built = self._bench.run(assemble, case, self.deliveries, DiscardedBlobs())
            if not built.answered_for:
                return "the model holds gradients from a trainer that left no trace"
            due = built.model
        return None if due == self.outcome.model else "the published model is not the servers'"

    def score_flaw(self) -> str | None:
        """Which reported loss does not hold, if one does not. It needs the validation rows."""
        case, report, bench = self.case, self.report, self._bench
        spec, stores, start = case.spec, case.stores, case.attempt.start_model
        folds = list(range(len(spec.folds)))
        for pipeline in (each.index for each in case.attempt.pipelines):
            whole = all(seat.address in self.deliveries for seat in case.crew(pipeline))
            if whole and spec.mode == "local-steps":
                update, fold = update_of(case, self.deliveries, pipeline), report.fold % len(folds)
                try:
                    found = bench.run(
                        inspect_update, spec, start, update, fold, 0, stores, bench.device
                    ).score
                except TdmlError:  # hostile weights can make an operator raise
                    found = Score()
                said = report.scores.get(pipeline, Score())
                if not self._agree(said, found):
                    return f"pipeline {pipeline} has a loss of {found.loss}, not {said.loss}"
        if report.score and folds:
            scored = report_folds(spec, case.attempt.round)
            found = bench.run(score_model, spec, self.outcome.model, scored, stores, bench.device)
            if not self._agree(report.score, found):
                return f"the model has a loss of {found.loss}, not {report.score.loss}"
        return None

    def _agree(self, said: Score, found: Score) -> bool:
        if said.loss is None or found.loss is None:
            return said.loss is found.loss
        dtypes = {tensor.spec.dtype for tensor in self.case.spec.program.tensors}
        tolerance = HALF_SCORE_TOLERANCE if dtypes & {"float16", "bfloat16"} else SCORE_TOLERANCE
        return math.isclose(said.loss, found.loss, rel_tol=tolerance, abs_tol=tolerance / 100)

    def replay(self, seat: Seat) -> Audit:
        """Audit a seat in full, and only to the bit."""
        if fault := self.auditor.check_on_paper(seat):
            return fault
        if obstacle := self.auditor.obstacle(seat):
            return Audit(Reason.NO_EXACT_REPLAY, obstacle)
        return self.auditor.audit(seat, range(self.case.spec.recipe.segments))

    def recompute(self, seat: Seat) -> Digest | None:
        """The gradient hash that a seat should have committed, if it alone decides that."""
        case, bench, finding = self.case, self._bench, self.report.finding(seat.address)
        enrolment = finding.enrolment if finding else None
        if not enrolment or enrolment.signer(case.domain, case.job) != seat.address:
            return None
        if case.spec.federated:
            return None
        numerics = enrolment.numerics
        if len(case.crew(seat.pipeline)) > 1 or bench.obstacle(
            case.spec, case.probe(seat), numerics
        ):
            return None
        tasks = [case.task(seat)]
        (honest,) = bench.run_as(numerics.profile, rerun_pipeline, tasks, numerics, bench.device)
        return honest.gradient_hash


def hear(case: Case, appeal: AppealState, report: Report, bench: Bench) -> Ruling:
    """A panel member's vote. The burden is the validator's: what cannot be shown is restored."""
    try:
        review = Review(case, report, bench)
        if appeal.subject is None:
            return Ruling.OVERTURNED if review.aggregate_flaw() else Ruling.UPHELD
        seat = case.attempt.seat(appeal.subject)
        return _hear_seat(review, seat) if seat else Ruling.UPHELD
    except (MissingBlobError, FormatError):  # any other failure is the hearer's own
        return Ruling.RESTORED


def _hear_seat(review: Review, seat: Seat) -> Ruling:
    attempt, verdict = review.case.attempt, review.outcome.verdicts[seat.address]
    challenge = attempt.challenges.get(seat.address)
    if challenge and challenge.answer is None:
        return Ruling.UPHELD
    if seat not in review.case.workers:  # it computed nothing, so nothing can be proved against it
        return Ruling.OVERTURNED if verdict is Verdict.FRAUD else Ruling.UPHELD
    if seat.address not in review.deliveries:
        due = review.recompute(seat) if verdict is Verdict.ABSENT else None
        false = due and due != attempt.commitments[seat.address].commitment.update
        return Ruling.UPHELD if false else Ruling.RESTORED
    failure = review.replay(seat).failure
    guilty = failure is not None and failure.verdict is Verdict.FRAUD
    if verdict is Verdict.ACCEPTED:  # the client's appeal
        return Ruling.OVERTURNED if guilty else Ruling.RESTORED if failure else Ruling.UPHELD
    if guilty:
        return Ruling.UPHELD
    return Ruling.OVERTURNED if verdict is Verdict.FRAUD and not failure else Ruling.RESTORED
