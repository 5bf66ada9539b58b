"""The default mode. Pipelines are scored and compared, and a round goes on with the sound ones."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from statistics import median_low

from msgspec import structs

from tdml.aggregation.divergence import (
    FALL_FLOOR,
    Findings,
    Suspicion,
    compare,
    divergence,
    find_suspects,
    start_loss_matters,
)
from tdml.aggregation.rules import select, squared_norm
from tdml.core import Blobs, Digest, TdmlError
from tdml.core.defaults import is_given
from tdml.judging.combiner import Assessment, Combination, Combiner, Inspection
from tdml.judging.consistency import eligible_losses
from tdml.judging.context import Deliveries
from tdml.judging.report import Report
from tdml.modes.base import Layout, Mode, Settings
from tdml.modes.local_sgd.aggregate import aggregate, aggregation_of
from tdml.modes.local_sgd.config import LocalSgdConfig, default_momenta, gain_of
from tdml.modes.local_sgd.inspection import inspect_update, update_norm
from tdml.modes.volumes import Volumes, boundary_bytes, bytes_of, mutable_bytes, optimizer_bytes
from tdml.proof.executor import LOCAL_FAULTS
from tdml.proof.trace import Delivery
from tdml.protocol.metadata import Notice
from tdml.protocol.state import Outcome
from tdml.protocol.terms import Terms
from tdml.training.batch_scaling import rescaled_for_gain, scaled_for_shares
from tdml.training.batching import shapes_at
from tdml.training.evaluation import Score
from tdml.training.increments import saved_bytes
from tdml.training.recipe import Recipe
from tdml.training.sizes import carried_state_bytes, update_bytes
from tdml.training.spec import Cuts, Task
from tdml.training.stage_round import StageRound
from tdml.training.updates import Update, layers_in
from tdml.training.work import Tensors, Work
from tdml.wallet import Address

SUSPECT_WEIGHT, MAX_UNPROVEN_WEIGHT = 1.5, 2
"""As multiples of the median pipeline's weight."""
MIN_ROUND_STEPS, ROUNDS = 30, 100
"""Pipelines drift apart in a long round. So rounds are short, until a job would have too many."""


class LocalSgdCombiner(Combiner):
    def combine(
        self, deliveries: Deliveries, losses: Mapping[int, float], sink: Blobs
    ) -> Combination:
        context, weights = self.context, self.weights(deliveries, losses)
        updates = {pipeline: self._update(deliveries, pipeline) for pipeline in losses}
        job = context.spec, context.notice, context.attempt.round, context.attempt.start_model
        how, model = aggregate(
            self.executor, *job, losses, updates, context.stores, sink, weights, self.scales
        )
        return Combination(how.pipelines, model, how, {n: updates[n] for n in how.pipelines})

    def recall(self, deliveries: Deliveries, report: Report) -> Combination:
        context, selected = self.context, report.aggregated
        losses = {pipeline: _loss(report.scores[pipeline]) for pipeline in report.eligible}
        job = context.spec, context.notice, context.attempt.round
        how = aggregation_of(*job, selected, losses, self.weights(deliveries, losses), self.scales)
        updates = {pipeline: self._update(deliveries, pipeline) for pipeline in selected}
        return Combination(selected, report.model, how, updates)

    def update_norms(self, deliveries: Deliveries, pipelines: Collection[int]) -> dict[int, float]:
        spec, blobs = self.context.spec, self.context.stores.artifacts
        return {
            pipeline: self.executor.run(
                update_norm, spec, self._update(deliveries, pipeline), blobs
            )
            for pipeline in pipelines
        }

    def inspect(self, deliveries: Deliveries, pipeline: int, seed: int) -> Inspection:
        context, executor = self.context, self.executor
        change = context.spec, context.attempt.start_model, self._update(deliveries, pipeline)
        try:
            return executor.run(
                inspect_update, *change, context.fold, seed, context.stores, executor.device
            )
        except LOCAL_FAULTS:
            raise
        except TdmlError:  # hostile weights can make an operator raise; the audit says whose fault
            return Inspection(Score())

    def needs_start_score(self, inspections: Mapping[int, Inspection]) -> bool:
        return len(self.context.attempt.pipelines) == 1 or start_loss_matters(_losses(inspections))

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
        losses, findings = _losses(inspections), compare(sketches, owners)
        # A suspect that nobody can replay is left out, so the rule is part of version 1's bits.
        fall_floor = FALL_FLOOR if spec.execution_version > 1 else 0.0
        odd = find_suspects(
            losses, self.comparable(findings), start_loss=_loss(start), fall_floor=fall_floor
        )
        return Assessment(
            {pipeline: inspections[pipeline].score for pipeline in sorted(inspections)},
            (*odd, *self.large_claims(deliveries, inspections)),
            divergence(findings),
            norms={n: e.norm for n, e in sorted(inspections.items()) if e.norm is not None},
        )

    def anticipate(
        self, deliveries: Deliveries, assessment: Assessment, sink: Blobs
    ) -> Combination | None:
        losses = self._eligible(assessment, failed=())
        return self.combine(deliveries, losses, sink) if losses else None

    def conclude(
        self, deliveries: Deliveries, assessment: Assessment, failed: Collection[Address]
    ) -> Report:
        context, losses = self.context, self._eligible(assessment, failed)
        built = None if failed or self.scales else assessment.candidate
        if losses and not built:
            built = self.combine(deliveries, losses, context.stores.models)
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
            candidates = self.context.mode.config.candidates(losses)
            selected = select(notice.aggregator, candidates, notice.top_k, dict)
            if selected != report.aggregated:
                return f"the rule selects pipelines {list(selected)}, not {list(report.aggregated)}"
        return None

    def weights(self, deliveries: Deliveries, pipelines: Collection[int]) -> dict[int, float]:
        """What each pipeline counts for in the average; empty if all count alike."""
        claims = self.claims(deliveries, pipelines)
        if len(set(claims.values())) == 1:
            return {}
        return claims if self.context.notice.replay == "exact" else capped(claims)

    def claims(self, deliveries: Deliveries, pipelines: Collection[int]) -> dict[int, float]:
        """The loss's denominator over the round, as each last stage gives it."""
        last = {number: self.context.group(number)[-1].address for number in pipelines}
        counts = {number: deliveries[address].update.count for number, address in last.items()}
        return {number: float(min(max(count or 0, 0), 2**53)) for number, count in counts.items()}

    def large_claims(self, deliveries: Deliveries, pipelines: Collection[int]) -> list[Suspicion]:
        """A pipeline that would outweigh the others is replayed, and that checks its claim."""
        claims = self.claims(deliveries, pipelines)
        usual = median_low(claims.values()) if claims else 0
        return [
            Suspicion(
                pipeline, None, f"it claims a weight of {claim:.4g}; the median is {usual:.4g}"
            )
            for pipeline, claim in sorted(claims.items())
            if claim > SUSPECT_WEIGHT * usual
        ]

    def comparable(self, findings: Findings) -> Findings:
        """Those of the updates among which an outlier is sought."""
        return findings

    def _eligible(self, assessment: Assessment, failed: Collection[Address]) -> dict[int, float]:
        """The losses of the pipelines that are finite, and have no seat among `failed`."""
        return {
            pipeline: score.loss
            for pipeline, score in assessment.scores.items()
            if score.loss is not None
            and not any(seat.address in failed for seat in self.context.group(pipeline))
        }

    def _update(self, deliveries: Deliveries, pipeline: int) -> dict[int, Digest]:
        """Of each part, the one that its owner handed in."""
        context = self.context
        return {
            number: digest
            for seat in context.group(pipeline)
            for number, digest in deliveries[seat.address].update.parts.items()
            if number in context.spec.owned_parts(context.cuts(pipeline), seat.stage)
        }


def capped(
    claims: Mapping[int, float], middle: Callable[[Iterable[float]], float] = median_low
) -> dict[int, float]:
    """For claims that no replay can check."""
    limit = MAX_UNPROVEN_WEIGHT * middle(claims.values())
    return {pipeline: float(min(claim, limit)) for pipeline, claim in claims.items()}


def _loss(score: Score) -> float:
    return math.nan if score.loss is None else score.loss


def _losses(inspections: Mapping[int, Inspection]) -> dict[int, float]:
    return {pipeline: _loss(each.score) for pipeline, each in inspections.items()}


class LocalSgd(Mode):
    label, first_version = "local-steps mode", 1
    settings = frozenset(
        {"mode", "stages", "aggregator", "top_k", "outer_momentum", "replay", "audit_rate"}
        | {"outer_lr", "optimizer_state", "epochs", "global_batch_size", "max_update_norm"}
        | {"audit", "quorum"}
    )
    combiner_type, config_type = LocalSgdCombiner, LocalSgdConfig
    config: LocalSgdConfig
    shares_updates = True
    retries = 1  # a fault costs one pipeline its round, and the others go on

    @classmethod
    def round_steps(cls, steps: int, pipelines: int) -> int | None:
        return max(MIN_ROUND_STEPS, steps // ROUNDS) if pipelines > 1 else None

    @classmethod
    def adapt(
        cls, job: Settings, layout: Layout, recipe: Recipe, state: Tensors
    ) -> tuple[Layout, Recipe, Tensors]:
        chosen = layout.shards > 1 and job.outer_lr is None and not is_given(job.outer_momentum)
        config = LocalSgdConfig(
            outer_lr=None if job.outer_lr == 1 else job.outer_lr,
            outer_momenta=default_momenta(recipe.rounds) if chosen else (),
            drop_worse=job.aggregator == "top-k" and job.top_k is None,
            max_update_norm=job.max_update_norm,
        )
        if (keeps := job.optimizer_state == "keep") or recipe.sparse:
            interval = cls.state_interval(recipe, job.audit_rate)
            recipe = structs.replace(
                recipe, carry_state=True, reset_optimizer=not keeps, state_interval=interval
            )
        scaled = scaled_for_shares(recipe, state, gain_of(config.outer_momenta))
        return replace(layout, config=config), *scaled

    def extended(self, recipe: Recipe) -> tuple[LocalSgdConfig, Recipe]:
        before = self.config.outer_momenta
        momenta = default_momenta(recipe.rounds) if before else ()
        recipe = rescaled_for_gain(recipe, gain_of(momenta) / gain_of(before))
        return structs.replace(self.config, outer_momenta=momenta), recipe

    def default_top_k(self, pipelines: int) -> int:
        return pipelines if self.config.drop_worse else super().default_top_k(pipelines)

    def rules(self, terms: Terms, notice: Notice) -> dict[str, bool]:
        scheduled = len(self.config.outer_momenta) in (0, self.spec.recipe.rounds)
        known = self.spec.execution_version > 1 or not self.spec.config
        return super().rules(terms, notice) | {
            "lacks an outer momentum for some round": scheduled,
            "has an outer optimizer that its execution version lacks": known,
        }

    @property
    def max_update_norm(self) -> float | None:
        return self.config.max_update_norm

    def trainer_volumes(self, cuts: Cuts, stage: int, notice: Notice, pipelines: int) -> Volumes:
        spec, held = self.spec, self.spec.held_parts(cuts, stage)
        changing, model = [n for n in held if spec.parts[n].mutable], mutable_bytes(spec, held)
        others = min(pipelines - 1, notice.top_k)
        saved = [max(0, saved_bytes(spec, n, others)) for n in changing if self.shares_updates]
        tied = [n for n in changing if len(spec.holders(spec.parts[n], cuts)) > 1]
        tied_bytes = spec.recipe.steps_per_round * bytes_of(spec, tied, "trainable")
        exchanged = sum(boundary_bytes(spec, cuts, stage)) + tied_bytes
        return Volumes(
            update=update_bytes(spec, spec.owned_parts(cuts, stage)),
            download=model - sum(saved),
            model=model + any(saved) * self._velocity_bytes(notice, held),
            state=carried_state_bytes(spec, held),
            checkpoint=model + optimizer_bytes(spec, held),
            sent=exchanged,
            received=exchanged,
        )

    def round_model_bytes(self, notice: Notice) -> int:
        return mutable_bytes(self.spec) + self._velocity_bytes(notice)

    def _velocity_bytes(self, notice: Notice, parts: list[int] | None = None) -> int:
        moves = notice.outer_momentum or any(self.config.outer_momenta)
        return bytes_of(self.spec, parts, "trainable") if moves else 0

    def steps_before(self, task: Task, segment: int) -> int:
        recipe, place = self.spec.recipe, task.assignment
        steps = (step for each in range(segment) for step in recipe.steps_of(place.round, each))
        return sum(bool(shapes_at(recipe, self.spec.shards[place.pipeline], s)) for s in steps)

    def round_change(self, task: Task, update: Update) -> dict[str, float]:
        changes = layers_in(self.spec, update.parts, task.artifacts)
        return {name: squared_norm(change, self.spec.arithmetic) for name, change in changes}

    def trace_flaw(self, delivery: Delivery, round: int) -> str | None:
        recipe, update = self.spec.recipe, delivery.update
        if recipe.carry_state and update.carried is None:
            return "its update binds no optimizer state"
        if recipe.hands_in_state(round) and not update.state_handed_in:
            return "its update lacks the optimizer state that was due"
        return None

    def work(self, task: Task, device: str) -> Work:
        return StageRound(task, device)
