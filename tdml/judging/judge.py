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
from tdml.judging.audit import Auditor, EvidenceSource
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.report import Audit, Enrolment, Finding, Report
from tdml.judging.scoring import Inspection, inspect_update, report_folds, score_model
from tdml.modes.local_sgd.aggregate import aggregate, claimed_rows, update_of
from tdml.proof.executor import Executor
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

    def __init__(self, context: RoundContext, secret: bytes, executor: Executor) -> None:
        self._context, self._secret, self._executor = context, secret, executor
        self._fold = context.fold
        self._threads = ThreadPoolExecutor(len(context.attempt.seats) + 1, "judge")
        self._inspections: dict[int, Future[Inspection]] = {}
        if context.spec.folds:
            self._start_score = self._threads.submit(
                self._score, context.attempt.start_model, [self._fold]
            )

    def close(self) -> None:
        """Return once nothing of this judgement is running."""
        self._threads.shutdown(cancel_futures=True)

    def look_at(self, deliveries: Deliveries) -> None:
        """Start scoring the pipelines that are whole, while the others still train."""
        for pipeline in self._context.attempt.pipelines:
            whole = all(trainer in deliveries for trainer in pipeline.trainers)
            if whole and pipeline.index not in self._inspections:
                update = update_of(self._context, deliveries, pipeline.index)
                self._inspections[pipeline.index] = self._threads.submit(self._inspect, update)

    def decide(
        self,
        sealed: AttemptState,
        deliveries: Deliveries,
        evidence_source: EvidenceSource,
        enrolments: Mapping[Address, Enrolment],
    ) -> Report:
        self._context = context = replace(self._context, attempt=sealed)
        assessment = self._assess(deliveries)
        suspicions, figures = assessment.suspicions, assessment.divergence

        def weigh(suspects: set[int]) -> tuple[dict[Address, Audit], Report]:
            audits = self._audit(deliveries, suspects, evidence_source)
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
                sampled=context.sample(self._secret, seat) if delivery else (),
                suspicion=suspicion,
                divergence=figures.get(seat.pipeline, {}).get(seat.stage),
                delivery=context.stores.artifacts.put(encode(delivery)) if delivery else None,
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
            and not any(audits[seat.address].failure for seat in self._context.group(pipeline))
        }
        aggregated, model, score = self._advance(losses, deliveries)
        return Report(model, score, self._fold, assessment.scores, tuple(losses), aggregated, ())

    def _inspect(self, update: Mapping[int, Digest]) -> Inspection:
        context, executor = self._context, self._executor
        seed = derive_seed("sketch", self._secret.hex())
        start, stores = context.attempt.start_model, context.stores
        try:
            return executor.run(
                inspect_update,
                context.spec,
                start,
                update,
                self._fold,
                seed,
                stores,
                executor.device,
            )
        except TdmlError:  # hostile weights can make an operator raise; the audit says whose fault
            return Inspection(Score())

    def _score(self, model: Digest, folds: list[int]) -> Score:
        context, executor = self._context, self._executor
        return executor.run(
            score_model, context.spec, model, folds, context.stores, executor.device
        )

    def _score_for_report(self, model: Digest) -> Score:
        return self._score(model, report_folds(self._context.spec, self._context.attempt.round))

    def _compare(
        self, inspections: Mapping[int, Inspection]
    ) -> tuple[tuple[Suspicion, ...], dict[int, dict[int, float]]]:
        spec = self._context.spec
        sketches = {
            pipeline: each.sketches for pipeline, each in inspections.items() if each.sketches
        }
        owners = {
            pipeline: {
                tensor.name: spec.holders(part, self._context.cuts(pipeline))[0]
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
        self, deliveries: Deliveries, suspects: set[int], evidence_source: EvidenceSource
    ) -> dict[Address, Audit]:
        """Every stage of a suspect pipeline is replayed in full: the odd one may be the victim."""
        context = self._context
        auditor = Auditor(context, deliveries, self._executor, evidence_source)

        every = range(context.spec.recipe.segments)

        def audit(seat: Seat, in_full: bool) -> Audit:
            if seat.address in context.attempt.equivocated:
                return Audit(Reason.EQUIVOCATION)
            if seat.address not in deliveries:
                return Audit()
            drawn = context.segments_to_audit(self._secret, seat, deliveries[seat.address])
            found = auditor.audit(seat, every if in_full else drawn)
            # A challenge from before a restart binds the verdict, whatever this audit found.
            if seat.address in context.attempt.challenges and not evidence_source.challenge(
                seat, ()
            ):
                return Audit(Reason.MISSED_CHALLENGE)
            return found

        def audit_all(seats: list[Seat], in_full: Callable[[Seat], bool]) -> dict[Address, Audit]:
            found = self._threads.map(lambda seat: audit(seat, in_full(seat)), seats)
            return {seat.address: each for seat, each in zip(seats, found, strict=True)}

        audits = audit_all(context.workers, lambda seat: seat.pipeline in suspects)
        caught = any(a.failure and a.failure.verdict is Verdict.FRAUD for a in audits.values())
        if caught and context.notice.audit_rate:
            # Cheats come in company. Setting this off costs a bond, so it is no cheap way to stall.
            passed = [(seat, audits[seat.address]) for seat in context.workers]
            rest = [
                s for s, a in passed if a.exact and not a.failure and len(a.replayed) < len(every)
            ]
            audits |= audit_all(rest, lambda seat: True)
        return audits

    def _advance(
        self, losses: Mapping[int, float], deliveries: Deliveries
    ) -> tuple[tuple[int, ...], Digest, Score | None]:
        context, start = self._context, self._context.attempt.start_model
        if not losses:
            return (), start, None
        updates = {pipeline: update_of(context, deliveries, pipeline) for pipeline in losses}
        aggregated, model = self._executor.run(
            aggregate,
            context.spec,
            context.notice,
            start,
            losses,
            updates,
            context.stores,
            context.stores.models,
            claimed_rows(context, deliveries, losses),
        )
        score = self._score_for_report(model)
        return ((), start, None) if score.loss is None else (aggregated, model, score)

    def _reason(
        self, seat: Seat, audit: Audit, report: Report, delivered: bool, suspected: bool
    ) -> Reason:
        if audit.failure:
            return audit.failure
        if not self._context.attempt.has_committed(seat.address):
            return Reason.NO_COMMITMENT
        if seat in self._context.workers and not delivered:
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
