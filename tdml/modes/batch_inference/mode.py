"""The modes behind `Client.predict`, `transform` and `evaluate`."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial

from msgspec import structs

from tdml.aggregation.divergence import Suspicion
from tdml.blobs import Blobs
from tdml.digests import Digest, digest_of
from tdml.graph.ir import Program
from tdml.judging.combiner import Assessment, Combination, Combiner, Inspection
from tdml.judging.context import Deliveries
from tdml.modes.base import Mode
from tdml.modes.batch_inference.results import MapConfig, results_flaw
from tdml.modes.batch_inference.work import MapRound, checkpoint_of
from tdml.modes.placement import Pipelines, Placement
from tdml.proof.probe import Probe
from tdml.proof.trace import Delivery
from tdml.protocol.metadata import Notice
from tdml.protocol.state import Seat
from tdml.protocol.terms import Terms
from tdml.tensors import pack
from tdml.training.data import Batch
from tdml.training.evaluation import Score, tally
from tdml.training.spec import Assignment, Cuts, Task
from tdml.training.work import Tensors, Work


class _Placement(Placement):
    def shards(self, seat: Seat, present: Pipelines) -> tuple[int, ...]:
        """No row may be left out, so the shards of missing pipelines are dealt to the rest."""
        own, indices = super().shards(seat, present), [each.index for each in present]
        if not own or seat.pipeline not in indices:
            return own
        orphans = [shard for shard in range(len(self.spec.shards)) if shard not in indices]
        return (*own, *orphans[indices.index(seat.pipeline) :: len(indices)])

    def assignment(
        self, seat: Seat, cuts: Cuts, present: Pipelines, round: int, model: Digest
    ) -> Assignment:
        usual = super().assignment(seat, cuts, present, round, model)
        return structs.replace(usual, shards=self.shards(seat, present))

    def probe(self, seat: Seat, cuts: Cuts) -> Probe:
        return Probe(cuts, seat.stage, self._batch_rows(range(len(self.spec.shards))))

    def _last_batch_rows(self, rows: int) -> int:
        return (rows - 1) % self.spec.recipe.batch_size + 1


class _Combiner(Combiner):
    """Every row needs its result, so one missing or false result has the round run again."""

    def combine(
        self, deliveries: Deliveries, losses: Mapping[int, float], sink: Blobs
    ) -> Combination:
        return Combination(self.delivered_pipelines(deliveries), self.context.attempt.start_model)

    def assess(
        self, deliveries: Deliveries, inspections: Mapping[int, Inspection], start: Score
    ) -> Assessment:
        context = self.context
        suspicions = tuple(
            Suspicion(last.pipeline, last.stage, flaw)
            for last in (context.group(each.index)[-1] for each in context.attempt.pipelines)
            if last.address in deliveries
            and (flaw := self.executor.run(results_flaw, context, deliveries, last))
        )
        if suspicions:
            return Assessment(suspicions=suspicions)
        return super().assess(deliveries, inspections, start)


class BatchInference(Mode):
    label, first_version = "a map job", 1
    settings = frozenset({"stages", "audit_rate"})
    placement_type, combiner_type, config_type = _Placement, _Combiner, MapConfig
    config: MapConfig

    @staticmethod
    @abstractmethod
    def results(program: Program, outputs: Tensors, batch: Batch) -> Tensors:
        """What is kept of the graph's outputs for a batch."""

    def rules(self, terms: Terms, notice: Notice) -> dict[str, bool]:
        return super().rules(terms, notice) | {
            "has graphs that do not suit its mode": self.spec.program.train is None,
            "has no validation set": True,
            "has validation rows, and trains nothing": not self.spec.folds,
        }

    def work(self, task: Task, device: str) -> Work:
        return MapRound(task, device, partial(self.results, self.spec.program))

    def max_update_blobs(self, task: Task) -> int:
        return self.spec.recipe.segments

    def blob_limit_bytes(self) -> int:
        """A segment's results come from every shard, if one pipeline is left."""
        recipe = self.spec.recipe
        batches = len(self.spec.shards) * (recipe.steps_per_round // recipe.segments + 1)
        size = sum(r.for_rows(recipe.batch_size).size_bytes for r in self.config.results.values())
        return max(super().blob_limit_bytes(), 2 * batches * (size + 1024) + 2**20)

    def trace_flaw(self, delivery: Delivery) -> str | None:
        """Or a trace could be honest up to its last segment, and swap every result there."""
        kept = [digest for _, digest in sorted(delivery.update.by_name(self.spec).results.items())]
        for count, leaf in enumerate(delivery.leaves[1:-1], 1):
            if leaf.state != digest_of(pack(checkpoint_of(kept[:count]))):
                return "its results are not those that its trace lists"
        return None


class Predict(BatchInference):
    @staticmethod
    def results(program: Program, outputs: Tensors, batch: Batch) -> Tensors:
        return {"output": outputs["output"]}


class Evaluate(BatchInference):
    @staticmethod
    def results(program: Program, outputs: Tensors, batch: Batch) -> Tensors:
        return tally(dict(outputs), batch[program.columns[-1].name])
