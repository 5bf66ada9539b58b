"""What differs from local SGD when nobody else sees the rows."""

from collections.abc import Collection, Mapping
from functools import partial
from statistics import median_high

from tdml.aggregation.divergence import Findings, Suspicion
from tdml.core import JobError, TdmlError
from tdml.graph.weighting import data_counts
from tdml.judging.combiner import Assessment, Inspection
from tdml.judging.context import Deliveries
from tdml.judging.update_bound import weights_norm
from tdml.modes.base import Layout, Settings
from tdml.modes.federated.noise_allowance import NoiseAllowance, noise_explains, typical_noise
from tdml.modes.federated.private_round import PrivateRound
from tdml.modes.local_sgd.mode import LocalSgd, LocalSgdCombiner, capped
from tdml.modes.placement import Pipelines, Placement
from tdml.proof.executor import LOCAL_FAULTS
from tdml.proof.probe import Probe
from tdml.protocol.metadata import Notice
from tdml.protocol.state import Seat
from tdml.protocol.terms import Terms
from tdml.training.batching import micro_shapes
from tdml.training.evaluation import Score
from tdml.training.spec import Cuts, Task
from tdml.training.work import Work


class _Placement(Placement):
    def shard_count(self, pipelines: int) -> int:
        return 0

    def shards(self, seat: Seat, present: Pipelines) -> tuple[int, ...]:
        return ()

    def probe(self, seat: Seat, cuts: Cuts) -> Probe:
        recipe = self.spec.recipe
        return Probe(cuts, seat.stage, (tuple(micro_shapes(recipe, recipe.batch_size)),))


class _Combiner(LocalSgdCombiner):
    def weights(self, deliveries: Deliveries, pipelines: Collection[int]) -> dict[int, float]:
        """No claim of rows can be checked, so none counts above twice the median."""
        spec = self.context.spec
        if spec.recipe.privacy:
            # The upper median, or of two members a tiny one would add its noise at a third.
            return capped(self._rows(deliveries, pipelines), median_high)
        if data_counts(spec.graph):
            return capped(self.claims(deliveries, pipelines))
        return capped(self._rows(deliveries, pipelines))

    def assess(
        self, deliveries: Deliveries, inspections: Mapping[int, Inspection], start: Score
    ) -> Assessment:
        plain, recipe = super().assess(deliveries, inspections, start), self.context.spec.recipe
        if recipe.privacy is None:
            return plain
        rows = self._rows(deliveries, inspections)
        noises = {n: typical_noise(recipe, recipe.privacy, count) for n, count in rows.items()}
        allowance = NoiseAllowance(plain, noises, adaptive=recipe.optimizers != {"SGD"})
        return allowance.assessment(partial(self._noise_explains, deliveries, plain))

    def large_claims(self, deliveries: Deliveries, pipelines: Collection[int]) -> list[Suspicion]:
        return []

    def comparable(self, findings: Findings) -> Findings:
        """Two that differ are both suspect, and only a replay could clear the honest one."""
        return {} if len(findings) == 2 else findings

    def _rows(self, deliveries: Deliveries, pipelines: Collection[int]) -> dict[int, int]:
        rows = {n: deliveries[self.context.group(n)[0].address].update.rows for n in pipelines}
        return {pipeline: min(max(1, count), 2**53) for pipeline, count in rows.items()}

    def _noise_explains(
        self, deliveries: Deliveries, plain: Assessment, pipeline: int, most: float | None
    ) -> bool:
        """With no peer to go by, noise may be as large as the weights."""
        context, run, device = self.context, self.executor.run, self.executor.device
        model, stores = (context.spec, context.attempt.start_model), context.stores
        update, norm = self._update(deliveries, pipeline), plain.norms[pipeline]
        try:
            most = run(weights_norm, *model, stores.models) if most is None else most
            scale, loss = most / norm if norm > most else 1.0, plain.scores[pipeline].loss or 0.0
            return run(noise_explains, *model, update, scale, loss, context.fold, stores, device)
        except LOCAL_FAULTS:
            raise
        except TdmlError:  # hostile weights can make an operator raise
            return False


class Federated(LocalSgd):
    label, private_rows = "a federated job", True
    settings = frozenset(
        {"aggregator", "top_k", "outer_momentum", "outer_lr", "optimizer_state", "max_update_norm"}
        | {"quorum", "epsilon", "delta", "max_grad_norm"}
    )
    single_by_default = shares_updates = False
    placement_type, combiner_type = _Placement, _Combiner
    receipt_summary = (
        "This job was federated: the members' rows never left them, so nothing was or can be "
        "replayed. Scores and divergence alone kept updates out, and nobody was slashed on them. "
        "Each member's weight is the row count that it claimed, cut to twice the median claim."
    )

    @classmethod
    def check_settings(cls, job: Settings) -> None:
        if job.validation is None or job.steps_per_round is None or len(job.train) > 100:
            raise JobError(
                "A federated job needs a dataset's name of up to 100 characters, validation "
                "rows of its own, and steps_per_round, since it cannot see the members' rows."
            )

    @classmethod
    def lay_out(cls, job: Settings, pipelines: int, servers: int) -> Layout:
        return Layout(0, pipelines)

    def rules(self, terms: Terms, notice: Notice) -> dict[str, bool]:
        recipe = self.spec.recipe
        varies = any(column.lengths for column in self.spec.program.columns)
        return super().rules(terms, notice) | {
            "is federated, yet split into stages": notice.stages == 1,
            "is federated, yet has rows of several shapes": not varies,
            "clips both rows and batches": not (recipe.privacy and recipe.clip_norm),
        }

    def work(self, task: Task, device: str) -> Work:
        private = task.privacy or self.spec.recipe.privacy
        return PrivateRound(task, device) if private else super().work(task, device)
