"""The modes in which a round stands or falls as a whole. Audits and verdicts are the `Judge`'s."""

from collections.abc import Mapping

from tdml.aggregation.divergence import Suspicion
from tdml.digests import Digest
from tdml.errors import FormatError, TdmlError
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.judge import Assessment, Judge
from tdml.judging.report import Audit, Report
from tdml.modes.batch_inference.results import results_flaw
from tdml.modes.parameter_server.assembly import UncoveredError, assemble
from tdml.proof.executor import Executor
from tdml.training.evaluation import Score
from tdml.wallet import Address

REGRESSION = 0.1
"""A loss that rises by more than this share of itself in one round has every seat replayed."""


class _WholeRoundJudge(Judge):
    def look_at(self, deliveries: Deliveries) -> None:
        """No pipeline has a model of its own to score."""

    def _report(self, deliveries: Deliveries, model: Digest | None, score: Score | None) -> Report:
        if model is None or score is None:
            return Report(self._context.attempt.start_model, None, self._fold, {}, (), (), ())
        used = tuple(sorted({s.pipeline for s in self._context.workers if s.address in deliveries}))
        return Report(model, score, self._fold, {}, used, used, ())


class MapJudge(_WholeRoundJudge):
    """Every row needs its result, so one missing or false result has the round run again."""

    def _assess(self, deliveries: Deliveries) -> Assessment:
        context, suspicions = self._context, []
        for pipeline in context.attempt.pipelines:
            last = context.group(pipeline.index)[-1]
            if last.address in deliveries and (
                flaw := self._executor.run(results_flaw, context, deliveries, last)
            ):
                suspicions.append(Suspicion(pipeline.index, last.stage, flaw))
        return Assessment(suspicions=tuple(suspicions))

    def _conclude(
        self, assessment: Assessment, audits: Mapping[Address, Audit], deliveries: Deliveries
    ) -> Report:
        whole = all(
            s.address in deliveries and not audits[s.address].failure for s in self._context.workers
        )
        return self._report(
            deliveries,
            self._context.attempt.start_model,
            Score() if whole and not assessment.suspicions else None,
        )


class GradientJudge(_WholeRoundJudge):
    """A gradient cannot be taken back out, so a round with a fault in it is rolled back."""

    def _assess(self, deliveries: Deliveries) -> Assessment:
        context, self._model = self._context, None
        try:
            built = self._executor.run(assemble, context, deliveries, context.stores.models)
        except FormatError as error:
            excused = isinstance(error, UncoveredError) and len(deliveries) < len(context.workers)
            return Assessment() if excused else self._suspect_all(str(error))
        if built.answered_for:
            self._model = built.model
        try:
            after = self._score(built.model, [self._fold]).loss
        except TdmlError:  # hostile weights can make an operator raise; the audit says whose fault
            after = None
        before = self._start_score.result().loss
        if after is None or (before is not None and after > before + REGRESSION * abs(before)):
            return self._suspect_all(f"the validation loss went from {before} to {after}")
        return Assessment() if built.unanimous else self._suspect_all("the replicas disagree")

    def _conclude(
        self, assessment: Assessment, audits: Mapping[Address, Audit], deliveries: Deliveries
    ) -> Report:
        if self._model is None or any(audit.failure for audit in audits.values()):
            return self._report(deliveries, None, None)
        score = self._score_for_report(self._model)
        return self._report(deliveries, self._model, None if score.loss is None else score)

    def _suspect_all(self, reason: str) -> Assessment:
        pipelines = self._context.attempt.pipelines
        return Assessment(suspicions=tuple(Suspicion(p.index, None, reason) for p in pipelines))


def judge_for(context: RoundContext, secret: bytes, executor: Executor) -> Judge:
    kind = GradientJudge if context.spec.sharing else MapJudge if context.spec.maps else Judge
    return kind(context, secret, executor)
