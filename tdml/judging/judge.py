"""Judging an attempt: score, suspect, audit, aggregate, and give each seat its verdict."""

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from msgspec import structs

from tdml.aggregation.divergence import Suspicion
from tdml.core import TdmlError, derive_seed, encode
from tdml.judging.audit import Auditor
from tdml.judging.combiner import Assessment, Inspection
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.report import Audit, Enrolment, Finding, Report
from tdml.judging.sources import EvidenceSource
from tdml.proof.executor import Executor
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, Seat
from tdml.protocol.terms import Role, Verdict
from tdml.wallet import Address


class Judge:
    """Show it deliveries with `look_at` as they arrive, then `decide` once the round is sealed."""

    def __init__(self, context: RoundContext, secret: bytes, executor: Executor) -> None:
        self._context, self._secret, self._executor = context, secret, executor
        self._combiner = context.mode.combiner_type(context, executor)
        self._threads = ThreadPoolExecutor(len(context.attempt.seats) + 1, "judge")
        self._inspections: dict[int, Future[Inspection | None]] = {}
        self._start_score = self._threads.submit(
            self._combiner.score, context.attempt.start_model, [context.fold]
        )

    def close(self) -> None:
        """Return once nothing of this judgement is running."""
        self._threads.shutdown(cancel_futures=True)

    def look_at(self, deliveries: Deliveries) -> None:
        """Start scoring the pipelines that are whole, while the others still train."""
        inspect, seed = self._combiner.inspect, derive_seed("sketch", self._secret.hex())
        for pipeline in self._context.attempt.pipelines:
            whole = all(trainer in deliveries for trainer in pipeline.trainers)
            if whole and (index := pipeline.index) not in self._inspections:
                self._inspections[index] = self._threads.submit(inspect, deliveries, index, seed)

    def decide(
        self,
        sealed: AttemptState,
        deliveries: Deliveries,
        evidence_source: EvidenceSource,
        enrolments: Mapping[Address, Enrolment],
    ) -> Report:
        context = replace(self._context, attempt=sealed)
        assessment = self._assess(deliveries)
        suspicions, figures = assessment.suspicions, assessment.divergence

        def weigh(suspects: set[int]) -> tuple[dict[Address, Audit], Report]:
            audits = self._audit(context, deliveries, suspects, evidence_source)
            failed = {address for address, audit in audits.items() if audit.failure}
            return audits, self._combiner.conclude(deliveries, assessment, failed)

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
                _reason(context, seat, audit, report, delivery is not None, bool(suspicion)),
                audit,
                sampled=context.sample(self._secret, seat) if delivery else (),
                suspicion=suspicion,
                divergence=figures.get(seat.pipeline, {}).get(seat.stage),
                delivery=context.stores.artifacts.put(encode(delivery)) if delivery else None,
                enrolment=None if delivery else enrolments.get(seat.address),
                restarted=context.restarts(seat),
            )
            findings.append(finding)
        used = (s.address for s in context.workers if s.pipeline in report.aggregated)
        claims = (
            deliveries[address].update.train_loss for address in used if address in deliveries
        )
        losses = [loss for loss in claims if loss is not None]
        train_loss = sum(loss / len(losses) for loss in losses) if losses else None
        return structs.replace(report, findings=tuple(findings), train_loss=train_loss)

    def _assess(self, deliveries: Deliveries) -> Assessment:
        self.look_at(deliveries)
        found = {pipeline: each.result() for pipeline, each in self._inspections.items()}
        inspections = {pipeline: each for pipeline, each in found.items() if each}
        return self._combiner.assess(deliveries, inspections, self._start_score.result())

    def _audit(
        self,
        context: RoundContext,
        deliveries: Deliveries,
        suspects: set[int],
        evidence_source: EvidenceSource,
    ) -> dict[Address, Audit]:
        """Every stage of a suspect pipeline is replayed in full: the odd one may be the victim."""
        auditor = Auditor(context, deliveries, self._executor, evidence_source)
        every = range(context.spec.recipe.segments)

        def audit(seat: Seat, in_full: bool) -> Audit:
            if seat.address in context.attempt.equivocated:
                return Audit(Reason.EQUIVOCATION)
            if seat.address not in deliveries:
                return Audit()
            drawn = context.segments_to_audit(self._secret, seat, deliveries[seat.address])
            if seat.pipeline in suspects:
                found = auditor.audit_suspect(seat)
            else:
                found = auditor.audit(seat, every if in_full else drawn)
            # A challenge from before a restart binds the verdict, whatever this audit found.
            challenged = seat.address in context.attempt.challenges
            if challenged and not evidence_source.challenge(seat, ()):
                return Audit(Reason.MISSED_CHALLENGE)
            return found

        def audit_all(seats: list[Seat], *, in_full: bool) -> dict[Address, Audit]:
            found = self._threads.map(lambda seat: audit(seat, in_full), seats)
            return {seat.address: each for seat, each in zip(seats, found, strict=True)}

        audits = audit_all(context.workers, in_full=False)
        caught = any(a.failure and a.failure.verdict is Verdict.FRAUD for a in audits.values())
        if caught and context.notice.audit_rate:
            # Cheats often collude. Setting this off costs a bond, so it is no cheap way to stall.
            passed = {address for address, a in audits.items() if a.exact and not a.failure}
            sampled = {address for address in passed if len(audits[address].replayed) < len(every)}
            rest = [seat for seat in context.workers if seat.address in sampled]
            audits |= audit_all(rest, in_full=True)
        return audits


def _reason(
    context: RoundContext, seat: Seat, audit: Audit, report: Report, delivered: bool, suspect: bool
) -> Reason:
    if audit.failure:
        return audit.failure
    if not context.attempt.has_committed(seat.address):
        return Reason.NO_COMMITMENT
    if seat in context.workers and not delivered:
        return Reason.NOT_DELIVERED
    if seat.pipeline in report.aggregated:
        return Reason.CLEARED if suspect else Reason.AGGREGATED
    if seat.pipeline in report.eligible:
        return Reason.NOT_SELECTED if report.advanced else Reason.NON_FINITE
    score = report.scores.get(seat.pipeline)
    return Reason.NON_FINITE if score and score.loss is None else Reason.PIPELINE_SPOILT


def _suspicion_of(seat: Seat, suspicions: tuple[Suspicion, ...]) -> str:
    if seat.role is Role.SERVER:
        return ""
    return "; ".join(
        each.reason
        for each in suspicions
        if each.pipeline == seat.pipeline and each.stage in (None, seat.stage)
    )
