"""How far an update may move the weights without being replayed in full.

Every number here has the same bits on any machine, since a clipped update enters the model.
"""

import math
from collections.abc import Collection, Mapping
from statistics import median_high

from tdml.aggregation.rules import norm
from tdml.core import Blobs, Digest
from tdml.judging.combiner import Combiner
from tdml.judging.context import Deliveries
from tdml.judging.report import Audit, Report, UpdateNorms
from tdml.training.parts import Snapshot
from tdml.training.recipe import Recipe
from tdml.training.spec import JobSpec
from tdml.wallet import Address

MEDIANS, MEDIANS_WITHOUT_REPLAY = 3, 10
"""The default bound. It is wider in a job where replay may be unable to clear an honest update."""
MAX_GROWTH = 1.5
"""The most that the median rises in a round on the word of updates that were only sampled."""
_FEWEST_FOR_MAJORITY = 3

Audits = Mapping[Address, Audit]


class UpdateBound:
    def __init__(self, combiner: Combiner, median: float | None) -> None:
        """`median` is the one that the round before recorded."""
        self._context, self._executor = combiner.context, combiner.executor
        context = self._context
        median = median if median and median > 0 else None  # another validator may have written it
        growth = _rate_growth(context.spec.recipe, context.attempt.round) if median else math.inf
        expected = (median or 1) * growth
        self._expected = expected if math.isfinite(expected * MEDIANS_WITHOUT_REPLAY) else None

    def apply(self, norms: dict[int, float]) -> UpdateNorms | None:
        """None in a job that bounds no update."""
        if not norms or self._context.spec.execution_version == 1:
            return None
        return UpdateNorms(norms, self._context.mode.max_update_norm or self._default(norms))

    def clipped(
        self,
        norms: UpdateNorms,
        eligible: Collection[int],
        audits: Audits,
        replayed_through: Mapping[Address, int],
    ) -> tuple[int, ...]:
        """Those beyond the bound that were not replayed from a state of the validator's making."""
        context = self._context

        def cleared(pipeline: int) -> bool:
            return self._replayed(pipeline, audits) and all(
                replayed_through.get(seat.address, 0) >= context.attempt.round - 1
                for seat in context.group(pipeline)
                if context.previous_update(seat)
            )

        return tuple(n for n in sorted(norms.oversized) if n in eligible and not cleared(n))

    def median(self, norms: UpdateNorms, eligible: Collection[int], audits: Audits) -> float | None:
        """For the next round. Of two it is the larger, so that neither can shrink the other."""
        most = MAX_GROWTH * self._expected if self._expected else norms.bound or math.inf
        counted = [
            size if self._replayed(pipeline, audits) else min(size, most)
            for pipeline, size in norms.by_pipeline.items()
            if pipeline in eligible
        ]
        return median_high(counted) if counted else None

    def _replayed(self, pipeline: int, audits: Audits) -> bool:
        segments, group = self._context.spec.recipe.segments, self._context.group(pipeline)
        return all(audits.get(seat.address, Audit()).clears(segments) for seat in group)

    def _default(self, norms: Mapping[int, float]) -> float | None:
        """With no round before, it follows from this round's median, or else the model's norm."""
        context = self._context
        replayable = context.notice.replay == "exact" and not context.mode.private_rows
        majority = len(norms) >= _FEWEST_FOR_MAJORITY
        if usual := self._expected or (median_high(norms.values()) if majority else None):
            return usual * (MEDIANS if replayable else MEDIANS_WITHOUT_REPLAY)
        if not replayable:
            return None
        model = context.spec, context.attempt.start_model, context.stores.models
        size = self._executor.run(weights_norm, *model)
        return size if math.isfinite(size) else 0.0


def bound_flaw(
    combiner: Combiner, deliveries: Deliveries, report: Report, median: float | None
) -> str | None:
    """Why the norms, the bound or the clipping of a round that advanced do not hold."""
    rule, said = UpdateBound(combiner, median), report.norms
    scored = [pipeline for pipeline, score in report.scores.items() if score.loss is not None]
    whole = [n for n in scored if all(s.address in deliveries for s in combiner.context.group(n))]
    due = rule.apply(combiner.update_norms(deliveries, whole))
    if due is None or said is None:
        return (
            None if due == said else "the report lacks the updates' norms, or has them needlessly"
        )
    if said.by_pipeline != due.by_pipeline:
        return f"the updates have the norms {due.by_pipeline}, not {said.by_pipeline}"
    if said.bound != due.bound:
        return f"the bound on an update is {due.bound}, not {said.bound}"
    audits = {finding.address: finding.audit for finding in report.findings}
    clipped = rule.clipped(due, report.eligible, audits, report.replayed_through)
    if said.clipped != clipped:
        return f"pipelines {list(clipped)} are to be clipped, not {list(said.clipped)}"
    if report.median_norm != (following := rule.median(due, report.eligible, audits)):
        return f"the median norm is {following}, not {report.median_norm}"
    return None


def weights_norm(spec: JobSpec, model: Digest, models: Blobs) -> float:
    parts = zip(spec.parts, Snapshot.read(model, models).parts, strict=True)
    held = (part.read(digest, models) for part, digest in parts if part.mutable)
    trainable = {tensor.name for tensor in spec.program.tensors if tensor.role == "trainable"}
    weights = (value for tensors in held for name, value in tensors.items() if name in trainable)
    return norm(weights, spec.arithmetic)


def _rate_growth(recipe: Recipe, round: int) -> float:
    """How many times as far as the round before this one can be expected to go, at least 1."""
    growth = 1.0
    for group in recipe.groups:
        before, now = (
            math.fsum(abs(recipe.learning_rate(group, step)) for step in recipe.steps_in(number))
            for number in (round - 1, round)
        )
        if now > before:
            growth = max(growth, now / before if before else math.inf)
    return growth
