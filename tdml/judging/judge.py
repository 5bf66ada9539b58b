"""Judging an attempt: score, suspect, audit, aggregate, and give each seat its verdict."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import structs

from tdml.aggregation.divergence import Suspicion
from tdml.core import Blobs, TdmlError, derive_seed, encode
from tdml.judging.attempt_audit import AttemptAudit
from tdml.judging.combiner import Assessment, Combination, Inspection
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.report import Audit, Enrolment, Finding, Report, UpdateNorms
from tdml.judging.sources import EvidenceSource
from tdml.judging.update_bound import UpdateBound
from tdml.proof.executor import STORE_FAULTS, WORKER_FAULTS, Executor, WorkFaultExecutor
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, Seat
from tdml.protocol.terms import Role
from tdml.training.evaluation import Score
from tdml.wallet import Address

_MAX_RESCORED_PEERS = 4
"""A late update is compared with so many of its round's others, and its loss with all."""
_UNSCORED = Future[Score]()
_UNSCORED.set_result(Score())


class Offer(NamedTuple):
    """Where a provisional model goes."""

    sink: Blobs
    publish: Callable[[Deliveries, Combination], None]
    """Once it returns, the model must be among the context's, as safe as any other."""


class Judge:
    """Show it deliveries with `look_at` as they arrive, then `decide` once the round is sealed."""

    def __init__(
        self, context: RoundContext, secret: bytes, executor: Executor, offer: Offer | None = None
    ) -> None:
        """If nothing is suspect, `offer` gets the provisional next model before any audit."""
        self._context, self._secret, self._executor = context, secret, executor
        self._offer = offer
        self._combiner = context.mode.combiner_type(context, executor)
        self._threads = ThreadPoolExecutor(len(context.attempt.seats) + 1, "judge")
        self._inspections: dict[int, Future[Inspection | None]] = {}
        self._auditing: AttemptAudit | None = None
        self._scoring_start: Future[Score] | None = None
        self._start_score({})

    def close(self) -> None:
        """Return once nothing of this judgement is running."""
        self._threads.shutdown(cancel_futures=True)

    def look_at(self, deliveries: Deliveries, on_scored: Callable[[], None] = lambda: None) -> None:
        """Start scoring the pipelines that are whole, while the others still train."""
        inspect, seed = self._combiner.inspect, derive_seed("sketch", self._secret.hex())
        for index in self._whole(deliveries):
            if index not in self._inspections:
                self._inspections[index] = self._threads.submit(inspect, deliveries, index, seed)
                self._inspections[index].add_done_callback(lambda _: on_scored())

    @property
    def scored(self) -> int:
        """How many pipelines are, so far."""
        return sum(each.done() for each in self._inspections.values())

    def unsuspected(self, deliveries: Deliveries) -> set[int]:
        """Of the pipelines that are scored so far, those that are finite and raise no suspicion."""
        pending = ((index, self._inspections.get(index)) for index in self._whole(deliveries))
        done = {index: each for index, each in pending if each and each.done()}
        found = {n: r for n, each in done.items() if not each.exception() and (r := each.result())}
        if (start := self._start_score(found)).exception():  # `decide` deals with every fault
            return set()
        suspicions = self._combiner.assess(deliveries, found, start.result()).suspicions
        return found.keys() - {each.pipeline for each in suspicions}

    def decide(
        self,
        sealed: AttemptState,
        deliveries: Deliveries,
        evidence_source: EvidenceSource,
        enrolments: Mapping[Address, Enrolment],
    ) -> Report:
        """One of `LOCAL_FAULTS` is raised and never judged. Mend it, and make a new judge."""
        context = replace(self._context, attempt=sealed)
        self.look_at(deliveries)
        auditing = AttemptAudit(context, self._secret, deliveries, self._executor, evidence_source)
        self._auditing = auditing
        auditing.fetch_states(self._threads)
        assessment, unscored = self._assess(deliveries)
        weigh = partial(self._weigh, sealed, deliveries, assessment, auditing)
        try:
            weighed = weigh({each.pipeline for each in assessment.suspicions})
        except STORE_FAULTS:
            raise
        except TdmlError:
            weighed = None
        # Sound updates that make a broken model may hide a forged segment that was not drawn.
        if weighed is None or (weighed[1].eligible and not weighed[1].advanced):
            weighed = weigh({each.index for each in sealed.pipelines})
        audits, report = weighed
        _raise_unexplained(context, unscored, audits)
        findings = self._findings(context, deliveries, enrolments, assessment, audits, report)
        if self._must_wait(auditing):
            findings = _held_up_by(Reason.REPLAYS_PENDING, findings)
        used = (s.address for s in context.workers if s.pipeline in report.aggregated)
        claims = (
            deliveries[address].update.train_loss for address in used if address in deliveries
        )
        losses = [loss for loss in claims if loss is not None]
        train_loss = sum(loss / len(losses) for loss in losses) if losses else None
        return structs.replace(report, findings=findings, train_loss=train_loss)

    def decide_late(
        self,
        sealed: AttemptState,
        deliveries: Deliveries,
        peers: Deliveries,
        peer_scores: Mapping[int, Score],
        evidence_source: EvidenceSource,
        enrolments: Mapping[Address, Enrolment],
    ) -> Report:
        """Judge late work as it would have been judged in time, and aggregate nothing.

        `peers` are what others handed in for that round. The judge's context has them too,
        and `peer_scores` are from that round's report.
        """
        context, own = replace(self._context, attempt=sealed), sealed.pipelines[0].index
        for index in self._whole(peers)[_MAX_RESCORED_PEERS:]:
            self._inspections[index] = self._threads.submit(Inspection, peer_scores[index])
        self.look_at(compared := {**peers, **deliveries})
        assessment, unscored = self._assess(compared)
        auditing = AttemptAudit(context, self._secret, deliveries, self._executor, evidence_source)
        self._auditing = auditing
        suspects = {each.pipeline for each in assessment.suspicions} & {own}
        audits = auditing.run(suspects, (), self._threads)
        _raise_unexplained(context, {n: unscored[n] for n in unscored if n == own}, audits)
        scores = {n: score for n, score in assessment.scores.items() if n == own}
        report = auditing.hand_on(structs.replace(self._standstill(), scores=scores))
        findings = self._findings(context, deliveries, enrolments, assessment, audits, report)
        return structs.replace(report, findings=findings)

    def decide_unscored(
        self,
        sealed: AttemptState,
        deliveries: Deliveries,
        evidence_source: EvidenceSource,
        enrolments: Mapping[Address, Enrolment],
    ) -> Report:
        """Close an attempt of a job that fails as it is scored, by replaying all of it.

        The job's own graph may be what kills the workers, so here a seat whose replay meets one of
        `WORKER_FAULTS` is unverified. It can appeal that.
        """
        context, executor = (
            replace(self._context, attempt=sealed),
            WorkFaultExecutor(self._executor),
        )
        auditing = AttemptAudit(context, self._secret, deliveries, executor, evidence_source)
        audits = auditing.run((), {each.index for each in sealed.pipelines}, self._threads)
        report = auditing.hand_on(self._standstill(), auditing.rollback(audits))
        findings = self._findings(context, deliveries, enrolments, Assessment(), audits, report)
        return structs.replace(report, findings=_held_up_by(Reason.JOB_FAILED, findings))

    def decide_unfinished(
        self,
        sealed: AttemptState,
        deliveries: Deliveries,
        evidence_source: EvidenceSource,
        enrolments: Mapping[Address, Enrolment],
    ) -> Report:
        """Close work whose time is up, while `decide` or `decide_late` runs. It replays nothing.

        `sealed` is the attempt as it stands now. A seat whose audit has not ended is unverified.
        """
        context = replace(self._context, attempt=sealed)
        auditing = self._auditing or AttemptAudit(
            context, self._secret, deliveries, self._executor, evidence_source
        )
        missed = (address for address, each in sealed.challenges.items() if each.answer is None)
        audits = (
            dict.fromkeys(deliveries, Audit(Reason.AUDIT_UNFINISHED))
            | auditing.finished()
            | dict.fromkeys(missed, Audit(Reason.MISSED_CHALLENGE))
            | dict.fromkeys(sealed.equivocated, Audit(Reason.EQUIVOCATION))
        )
        report = auditing.hand_on(self._standstill())
        findings = self._findings(context, deliveries, enrolments, Assessment(), audits, report)
        return structs.replace(report, findings=_held_up_by(Reason.REPLAYS_PENDING, findings))

    def _whole(self, deliveries: Deliveries) -> list[int]:
        pipelines = self._context.attempt.pipelines
        return [e.index for e in pipelines if all(trainer in deliveries for trainer in e.trainers)]

    def _assess(self, deliveries: Deliveries) -> tuple[Assessment, dict[int, TdmlError]]:
        """An update that the worker failed on is suspect. Its fault comes too, by pipeline."""
        inspections, faults = {}, dict[int, TdmlError]()
        for pipeline in self._whole(deliveries):
            try:
                found = self._inspections[pipeline].result()
            except WORKER_FAULTS as fault:
                found, faults[pipeline] = Inspection(Score()), fault
            if found:
                inspections[pipeline] = found
        start = self._start_score(inspections).result()
        return self._combiner.assess(deliveries, inspections, start), faults

    def _start_score(self, inspections: Mapping[int, Inspection]) -> Future[Score]:
        """The starting model is scored at most once, and only if a suspicion could turn on it."""
        context, combiner = self._context, self._combiner
        if self._scoring_start is None and combiner.needs_start_score(inspections):
            model, folds = context.attempt.start_model, [context.fold]
            self._scoring_start = self._threads.submit(combiner.score, model, folds)
        return self._scoring_start or _UNSCORED

    def _weigh(
        self,
        sealed: AttemptState,
        deliveries: Deliveries,
        assessment: Assessment,
        auditing: AttemptAudit,
        suspects: set[int],
    ) -> tuple[dict[Address, Audit], Report]:
        """The audits, and the report but for its findings."""
        context, bound = self._context, UpdateBound(self._combiner, auditing.median_norm)
        norms = bound.apply(assessment.norms)
        oversized = norms.oversized if norms else set()
        doubted = suspects or oversized or sealed.equivocated or sealed.challenges
        if_sound = None if doubted else self._anticipate(deliveries, assessment)
        audits = auditing.run(suspects, oversized, self._threads)
        if (rollback := auditing.rollback(audits)) or self._must_wait(auditing):
            report = structs.replace(self._standstill(), scores=assessment.scores, norms=norms)
            return audits, auditing.hand_on(report, rollback)
        failed = {address for address, audit in audits.items() if audit.failure}
        if norms:
            sound = norms.by_pipeline.keys() - {
                seat.pipeline for seat in context.workers if seat.address in failed
            }
            clipped = bound.clipped(norms, sound, audits, auditing.past.replayed_through)
            norms = structs.replace(norms, clipped=clipped)
        if if_sound and not failed:
            report = if_sound.result()
        else:
            scales = norms.scales if norms else {}
            combiner = context.mode.combiner_type(context, self._executor, scales)
            report = combiner.conclude(deliveries, assessment, failed)
        report = auditing.hand_on(report)
        if norms and report.advanced:
            median = bound.median(norms, report.eligible, audits)
            report = structs.replace(report, median_norm=median)
        return audits, structs.replace(report, norms=norms)

    def _anticipate(self, deliveries: Deliveries, assessment: Assessment) -> Future[Report] | None:
        """Offer the model that follows if every audit passes, and score it while they run."""
        context = self._context
        if self._offer is None or context.attempt.round == context.spec.recipe.rounds:
            return None
        candidate = self._combiner.anticipate(deliveries, assessment, self._offer.sink)
        if candidate is None:
            return None
        self._offer.publish(deliveries, candidate)
        assessment = replace(assessment, candidate=candidate)
        return self._threads.submit(self._combiner.conclude, deliveries, assessment, ())

    def _must_wait(self, auditing: AttemptAudit) -> bool:
        """After the last round, no attempt would follow to replay the rest of a convict's past."""
        context = self._context
        return auditing.past.out_of_time and context.attempt.round == context.spec.recipe.rounds

    def _standstill(self) -> Report:
        return Report(self._context.attempt.start_model, None, self._context.fold, {}, (), (), ())

    def _findings(
        self,
        context: RoundContext,
        deliveries: Deliveries,
        enrolments: Mapping[Address, Enrolment],
        assessment: Assessment,
        audits: Mapping[Address, Audit],
        report: Report,
    ) -> tuple[Finding, ...]:
        def finding(seat: Seat) -> Finding:
            audit, delivery = audits.get(seat.address, Audit()), deliveries.get(seat.address)
            enrolment = enrolments.get(seat.address)
            unreplayed = audit.failure is Reason.NO_EXACT_REPLAY
            switched = unreplayed and delivery and enrolment and enrolment.differs_from(delivery)
            grounds = _suspicion_of(seat, assessment.suspicions), _excess_of(seat, report.norms)
            suspicion = "; ".join(filter(None, grounds))
            return Finding(
                seat.address,
                _reason(context, seat, audit, report, delivery is not None, bool(suspicion)),
                audit,
                sampled=context.sample(self._secret, seat) if delivery else (),
                suspicion=suspicion,
                divergence=assessment.divergence.get(seat.pipeline, {}).get(seat.stage),
                delivery=context.stores.artifacts.put(encode(delivery)) if delivery else None,
                enrolment=enrolment if switched or not delivery else None,
                restarted=context.restarts(seat),
            )

        return tuple(map(finding, context.attempt.seats))


def _reason(
    context: RoundContext, seat: Seat, audit: Audit, report: Report, delivered: bool, suspect: bool
) -> Reason:
    if audit.failure:
        return audit.failure
    if not context.attempt.has_committed(seat.address):
        return Reason.NO_COMMITMENT
    if seat in context.workers and not delivered:
        return Reason.NOT_DELIVERED
    if context.attempt.late:
        return Reason.LATE
    if report.rollback:
        return Reason.ROLLED_BACK
    if seat.pipeline in report.aggregated:
        return (
            Reason.CLEARED if suspect and seat.pipeline not in report.scales else Reason.AGGREGATED
        )
    if seat.pipeline in report.eligible:
        return Reason.NOT_SELECTED if report.advanced else Reason.NON_FINITE
    score = report.scores.get(seat.pipeline)
    return Reason.NON_FINITE if score and score.loss is None else Reason.PIPELINE_SPOILT


def _raise_unexplained(
    context: RoundContext, unscored: Mapping[int, TdmlError], audits: Mapping[Address, Audit]
) -> None:
    """A worker that failed on an update which passes its audit is at fault itself."""
    for pipeline, fault in unscored.items():
        if not any(audits[seat.address].failure for seat in context.group(pipeline)):
            raise fault


def _held_up_by(reason: Reason, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """Tell the sound seats of an attempt that was not aggregated what kept it from that."""
    return tuple(
        structs.replace(each, reason=reason) if each.reason is Reason.PIPELINE_SPOILT else each
        for each in findings
    )


def _suspicion_of(seat: Seat, suspicions: tuple[Suspicion, ...]) -> str:
    if seat.role is Role.SERVER:
        return ""
    return "; ".join(
        each.reason
        for each in suspicions
        if each.pipeline == seat.pipeline and each.stage in (None, seat.stage)
    )


def _excess_of(seat: Seat, norms: UpdateNorms | None) -> str:
    if seat.role is Role.SERVER or norms is None or seat.pipeline not in norms.oversized:
        return ""
    size = norms.by_pipeline[seat.pipeline]
    fate = ", so it was clipped" * (seat.pipeline in norms.clipped)
    return f"its update has a norm of {size:.4g}, and the bound is {norms.bound:.4g}{fate}"
