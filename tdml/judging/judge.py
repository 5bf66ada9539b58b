"""Judging an attempt: score, suspect, audit, aggregate, and give each seat its verdict."""

import contextlib
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from msgspec import structs

from tdml.aggregation.divergence import Suspicion, divergence, find_suspects
from tdml.digests import Digest, derive_seed
from tdml.errors import TdmlError
from tdml.judging.audit import Auditor, Witnesses
from tdml.judging.context import Case, Deliveries
from tdml.judging.report import Audit, Enrolment, Finding, Report
from tdml.judging.scoring import Inspection, inspect_update, report_folds, score_model
from tdml.modes.local_sgd.aggregate import aggregate, claimed_rows, update_of
from tdml.proof.executor import Bench
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, Seat
from tdml.protocol.terms import Role, Verdict
from tdml.records import encode
from tdml.training.evaluation import Score
from tdml.wallet import Address


@dataclass(frozen=True)
class Assessment:
    """What statistics say of an attempt, before any audit."""

    scores: dict[int, Score] = field(default_factory=dict)
    suspicions: tuple[Suspicion, ...] = ()
    divergence: dict[int, dict[int, float]] = field(default_factory=dict)


class Judge:
    """Show it deliveries with `look_at` as they arrive, then `decide` once the round is sealed."""

    def __init__(self, case: Case, secret: bytes, bench: Bench) -> None:
        self._case, self._secret, self._bench = case, secret, bench
        self._fold = case.fold
        self._threads = ThreadPoolExecutor(len(case.attempt.seats) + 1, "judge")
        self._inspections: dict[int, Future[Inspection]] = {}
        if case.spec.folds:
            self._start_score = self._threads.submit(
                self._score, case.attempt.start_model, [self._fold]
            )

    def close(self) -> None:
        """Return once nothing of this judgement is running."""
        self._threads.shutdown(cancel_futures=True)

    def look_at(self, deliveries: Deliveries) -> None:
        """Start scoring the pipelines that are whole, while the others still train."""
        for pipeline in self._case.attempt.pipelines:
            whole = all(trainer in deliveries for trainer in pipeline.trainers)
            if whole and pipeline.index not in self._inspections:
                update = update_of(self._case, deliveries, pipeline.index)
                self._inspections[pipeline.index] = self._threads.submit(self._inspect, update)

    def decide(
        self,
        sealed: AttemptState,
        deliveries: Deliveries,
        witnesses: Witnesses,
        enrolments: Mapping[Address, Enrolment],
    ) -> Report:
        self._case = case = replace(self._case, attempt=sealed)
        assessment = self._assess(deliveries)
        suspicions, figures = assessment.suspicions, assessment.divergence

        def weigh(suspects: set[int]) -> tuple[dict[Address, Audit], Report]:
            audits = self._audit(deliveries, suspects, witnesses)
            return audits, self._conclude(assessment, audits, deliveries)

        weighed = None
        with contextlib.suppress(TdmlError):
            weighed = weigh({each.pipeline for each in suspicions})
        # Sound updates that make a broken model may hide a forged segment that was not drawn.
        if weighed is None or (weighed[1].eligible and not weighed[1].advanced):
            weighed = weigh({each.index for each in sealed.pipelines})
        audits, report = weighed
        findings = []
        for seat in sealed.seats:
            audit, delivery = audits.get(seat.address, Audit()), deliveries.get(seat.address)
            suspicion = _suspicion_of(seat, suspicions)
            finding = Finding(
                seat.address,
                self._reason(seat, audit, report, delivery is not None, bool(suspicion)),
                audit,
                sampled=case.sample(self._secret, seat) if delivery else (),
                suspicion=suspicion,
                divergence=figures.get(seat.pipeline, {}).get(seat.stage),
                delivery=case.stores.work.put(encode(delivery)) if delivery else None,
                enrolment=None if delivery else enrolments.get(seat.address),
            )
            findings.append(finding)
        return structs.replace(report, findings=tuple(findings))

    def _assess(self, deliveries: Deliveries) -> Assessment:
        self.look_at(deliveries)
        inspections = {pipeline: each.result() for pipeline, each in self._inspections.items()}
        scores = {pipeline: inspections[pipeline].score for pipeline in sorted(inspections)}
        return Assessment(scores, *self._compare(inspections))

    def _conclude(
        self, assessment: Assessment, audits: Mapping[Address, Audit], deliveries: Deliveries
    ) -> Report:
        """The report, but for its findings."""
        losses = {
            pipeline: score.loss
            for pipeline, score in assessment.scores.items()
            if score.loss is not None
            and not any(audits[seat.address].failure for seat in self._case.crew(pipeline))
        }
        aggregated, model, score = self._advance(losses, deliveries)
        return Report(model, score, self._fold, assessment.scores, tuple(losses), aggregated, ())

    def _inspect(self, update: Mapping[int, Digest]) -> Inspection:
        case, bench = self._case, self._bench
        seed = derive_seed("sketch", self._secret.hex())
        start, stores = case.attempt.start_model, case.stores
        try:
            return bench.run(
                inspect_update, case.spec, start, update, self._fold, seed, stores, bench.device
            )
        except TdmlError:  # hostile weights can make an operator raise; the audit says whose fault
            return Inspection(Score())

    def _score(self, model: Digest, folds: list[int]) -> Score:
        case, bench = self._case, self._bench
        return bench.run(score_model, case.spec, model, folds, case.stores, bench.device)

    def _score_for_report(self, model: Digest) -> Score:
        return self._score(model, report_folds(self._case.spec, self._case.attempt.round))

    def _compare(
        self, inspections: Mapping[int, Inspection]
    ) -> tuple[tuple[Suspicion, ...], dict[int, dict[int, float]]]:
        spec = self._case.spec
        sketches = {
            pipeline: each.sketches for pipeline, each in inspections.items() if each.sketches
        }
        owners = {
            pipeline: {
                tensor.name: spec.holders(part, self._case.cuts(pipeline))[0]
                for part in spec.parts
                for tensor in part.tensors
                if tensor.role == "trainable"
            }
            for pipeline in sketches
        }
        losses = {pipeline: _loss(each.score) for pipeline, each in inspections.items()}
        start_loss = _loss(self._start_score.result())
        # Two that differ are both suspect, and only a replay could clear the honest one.
        compared = {} if spec.federated and len(sketches) == 2 else sketches
        suspicions = find_suspects(losses, compared, owners, start_loss=start_loss)
        return suspicions, divergence(sketches, owners)

    def _audit(
        self, deliveries: Deliveries, suspects: set[int], witnesses: Witnesses
    ) -> dict[Address, Audit]:
        """Every stage of a suspect pipeline is replayed in full: the odd one may be the victim."""
        case = self._case
        auditor = Auditor(case, deliveries, self._bench, witnesses)

        every = range(case.spec.recipe.segments)

        def audit(seat: Seat, in_full: bool) -> Audit:
            if seat.address in case.attempt.equivocated:
                return Audit(Reason.EQUIVOCATION)
            if seat.address not in deliveries:
                return Audit()
            drawn = case.segments_to_audit(self._secret, seat, deliveries[seat.address])
            found = auditor.audit(seat, every if in_full else drawn)
            # A challenge from before a restart binds the verdict, whatever this audit found.
            if seat.address in case.attempt.challenges and not witnesses.challenge(seat, ()):
                return Audit(Reason.MISSED_CHALLENGE)
            return found

        def audit_all(seats: list[Seat], in_full: Callable[[Seat], bool]) -> dict[Address, Audit]:
            found = self._threads.map(lambda seat: audit(seat, in_full(seat)), seats)
            return {seat.address: each for seat, each in zip(seats, found, strict=True)}

        audits = audit_all(case.workers, lambda seat: seat.pipeline in suspects)
        caught = any(a.failure and a.failure.verdict is Verdict.FRAUD for a in audits.values())
        if caught and case.notice.audit_rate:
            # Cheats come in company. Setting this off costs a bond, so it is no cheap way to stall.
            passed = [(seat, audits[seat.address]) for seat in case.workers]
            rest = [
                s for s, a in passed if a.exact and not a.failure and len(a.replayed) < len(every)
            ]
            audits |= audit_all(rest, lambda seat: True)
        return audits

    def _advance(
        self, losses: Mapping[int, float], deliveries: Deliveries
    ) -> tuple[tuple[int, ...], Digest, Score | None]:
        case, start = self._case, self._case.attempt.start_model
        if not losses:
            return (), start, None
        updates = {pipeline: update_of(case, deliveries, pipeline) for pipeline in losses}
        aggregated, model = self._bench.run(
            aggregate,
            case.spec,
            case.notice,
            start,
            losses,
            updates,
            case.stores,
            case.stores.models,
            claimed_rows(case, deliveries, losses),
        )
        score = self._score_for_report(model)
        return ((), start, None) if score.loss is None else (aggregated, model, score)

    def _reason(
        self, seat: Seat, audit: Audit, report: Report, delivered: bool, suspected: bool
    ) -> Reason:
        if audit.failure:
            return audit.failure
        if not self._case.attempt.has_committed(seat.address):
            return Reason.NO_COMMITMENT
        if seat in self._case.workers and not delivered:
            return Reason.NOT_DELIVERED
        if seat.pipeline in report.aggregated:
            return Reason.CLEARED if suspected else Reason.AGGREGATED
        if seat.pipeline in report.eligible:
            return Reason.NOT_SELECTED if report.advanced else Reason.NON_FINITE
        score = report.scores.get(seat.pipeline)
        return Reason.NON_FINITE if score and score.loss is None else Reason.PIPELINE_SPOILT


def _loss(score: Score) -> float:
    return math.nan if score.loss is None else score.loss


def _suspicion_of(seat: Seat, suspicions: tuple[Suspicion, ...]) -> str:
    if seat.role is Role.SERVER:
        return ""
    return "; ".join(
        each.reason
        for each in suspicions
        if each.pipeline == seat.pipeline and each.stage in (None, seat.stage)
    )
