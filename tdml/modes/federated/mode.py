"""What differs from local SGD when nobody else sees the rows."""

from collections.abc import Collection

from tdml.aggregation.divergence import Findings, Suspicion
from tdml.core import JobError
from tdml.graph.weighting import data_counts
from tdml.judging.context import Deliveries
from tdml.modes.base import Layout, Settings
from tdml.modes.local_sgd.mode import LocalSgd, LocalSgdCombiner, capped
from tdml.modes.placement import Pipelines, Placement
from tdml.proof.probe import Probe
from tdml.protocol.metadata import Notice
from tdml.protocol.state import Seat
from tdml.protocol.terms import Terms
from tdml.training.batching import micro_shapes
from tdml.training.spec import Cuts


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
        if data_counts(self.context.spec.graph):
            return capped(self.claims(deliveries, pipelines))
        rows = {n: deliveries[self.context.group(n)[0].address].update.rows for n in pipelines}
        return capped({pipeline: min(max(1, count), 2**53) for pipeline, count in rows.items()})

    def large_claims(self, deliveries: Deliveries, pipelines: Collection[int]) -> list[Suspicion]:
        return []

    def comparable(self, findings: Findings) -> Findings:
        """Two that differ are both suspect, and only a replay could clear the honest one."""
        return {} if len(findings) == 2 else findings


class Federated(LocalSgd):
    label, private_rows = "a federated job", True
    settings = frozenset(
        {"aggregator", "top_k", "outer_momentum", "outer_lr", "optimizer_state", "max_update_norm"}
        | {"quorum"}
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
        varies = any(column.lengths for column in self.spec.program.columns)
        return super().rules(terms, notice) | {
            "is federated, yet split into stages": notice.stages == 1,
            "is federated, yet has rows of several shapes": not varies,
        }
