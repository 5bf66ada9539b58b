"""The default mode. Pipelines are scored and compared, and a round goes on with the sound ones."""

import math
from collections.abc import Collection, Mapping

from tdml.aggregation.divergence import Sketch, divergence, find_suspects
from tdml.aggregation.rules import select
from tdml.core import Blobs, Digest, TdmlError
from tdml.judging.combiner import Assessment, Combination, Combiner, Inspection
from tdml.judging.consistency import eligible_losses
from tdml.judging.context import Deliveries
from tdml.judging.report import Report
from tdml.modes.base import Mode
from tdml.modes.local_sgd.aggregate import aggregate
from tdml.modes.local_sgd.inspection import inspect_update
from tdml.protocol.state import Outcome
from tdml.training.evaluation import Score
from tdml.training.spec import Task
from tdml.training.stage_round import StageRound
from tdml.training.work import Work
from tdml.wallet import Address

Sketches = dict[int, dict[str, Sketch]]


class LocalSgdCombiner(Combiner):
    def combine(
        self, deliveries: Deliveries, losses: Mapping[int, float], sink: Blobs
    ) -> Combination:
        context, weights = self.context, self.weights(deliveries, losses)
        updates = {pipeline: self._update(deliveries, pipeline) for pipeline in losses}
        job = context.spec, context.notice, context.attempt.start_model
        return Combination(
            *self.executor.run(aggregate, *job, losses, updates, context.stores, sink, weights)
        )

    def inspect(self, deliveries: Deliveries, pipeline: int, seed: int) -> Inspection:
        context, executor = self.context, self.executor
        change = context.spec, context.attempt.start_model, self._update(deliveries, pipeline)
        try:
            return executor.run(
                inspect_update, *change, context.fold, seed, context.stores, executor.device
            )
        except TdmlError:  # hostile weights can make an operator raise; the audit says whose fault
            return Inspection(Score())

    def assess(
        self, deliveries: Deliveries, inspections: Mapping[int, Inspection], start: Score
    ) -> Assessment:
        spec, cuts = self.context.spec, self.context.cuts
        sketches = {number: each.sketches for number, each in inspections.items() if each.sketches}
        trainable = [(t.name, p) for p in spec.parts for t in p.tensors if t.role == "trainable"]
        owners = {
            pipeline: {name: spec.holders(part, cuts(pipeline))[0] for name, part in trainable}
            for pipeline in sketches
        }
        losses = {pipeline: _loss(each.score) for pipeline, each in inspections.items()}
        return Assessment(
            {pipeline: inspections[pipeline].score for pipeline in sorted(inspections)},
            find_suspects(losses, self.comparable(sketches), owners, start_loss=_loss(start)),
            divergence(sketches, owners),
        )

    def conclude(
        self, deliveries: Deliveries, assessment: Assessment, failed: Collection[Address]
    ) -> Report:
        context = self.context
        losses = {
            pipeline: score.loss
            for pipeline, score in assessment.scores.items()
            if score.loss is not None
            and not any(seat.address in failed for seat in context.group(pipeline))
        }
        built = self.combine(deliveries, losses, context.stores.models) if losses else None
        score = self.score_for_report(built.model) if built else None
        if not (built and score):
            built = Combination((), context.attempt.start_model)
        return Report(
            built.model, score, context.fold, assessment.scores, tuple(losses), built.pipelines, ()
        )

    def selection_flaw(self, outcome: Outcome, report: Report) -> str | None:
        losses, notice = eligible_losses(self.context, outcome, report), self.context.notice
        if tuple(losses) != report.eligible:
            return f"pipelines {list(losses)} are eligible, not {list(report.eligible)}"
        if not losses:
            return "the round advanced with no eligible pipeline"
        if notice.aggregator != "multi-krum":  # which chooses by the updates themselves
            selected = select(notice.aggregator, losses, notice.top_k, dict)
            if selected != report.aggregated:
                return f"the rule selects pipelines {list(selected)}, not {list(report.aggregated)}"
        return None

    def weights(self, deliveries: Deliveries, pipelines: Collection[int]) -> dict[int, float]:
        """What each pipeline counts for in the average; empty if all count alike."""
        return {}

    def comparable(self, sketches: Sketches) -> Sketches:
        """The updates among which an outlier is sought."""
        return sketches

    def _update(self, deliveries: Deliveries, pipeline: int) -> dict[int, Digest]:
        """Of each part, the one that its owner handed in."""
        context = self.context
        return {
            number: digest
            for seat in context.group(pipeline)
            for number, digest in deliveries[seat.address].update.parts.items()
            if number in context.spec.owned_parts(context.cuts(pipeline), seat.stage)
        }


def _loss(score: Score) -> float:
    return math.nan if score.loss is None else score.loss


class LocalSgd(Mode):
    label, first_version = "local-steps mode", 1
    settings = frozenset(
        {"mode", "stages", "aggregator", "top_k", "outer_momentum", "replay", "audit_rate"}
    )
    combiner_type = LocalSgdCombiner
    retries = 1  # a fault costs one pipeline its round, and the others go on

    def work(self, task: Task, device: str) -> Work:
        return StageRound(task, device)
