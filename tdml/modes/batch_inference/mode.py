"""The modes behind `Client.predict`, `transform` and `evaluate`."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial

from msgspec import structs

from tdml.aggregation.divergence import Suspicion
from tdml.core import Blobs, Digest, JobError, digest_of
from tdml.core.tensors import pack
from tdml.graph.independence import changes_alone
from tdml.graph.ir import Program
from tdml.graph.operators import is_random
from tdml.judging.combiner import Assessment, Combination, Combiner, Inspection
from tdml.judging.context import Deliveries
from tdml.modes.base import Mode
from tdml.modes.batch_inference.results import MapConfig, ResultSpec, results_flaw
from tdml.modes.batch_inference.work import MapRound, checkpoint_of
from tdml.modes.placement import Pipelines, Placement
from tdml.modes.volumes import Volumes, boundary_bytes, mutable_bytes
from tdml.proof.probe import Probe
from tdml.proof.trace import Delivery
from tdml.protocol.metadata import Notice
from tdml.protocol.state import Seat
from tdml.protocol.terms import Terms
from tdml.training.data import Batch, join
from tdml.training.evaluation import Score, tally
from tdml.training.partition import Partition
from tdml.training.spec import Assignment, Cuts, Task
from tdml.training.work import Tensors, Work

Forward = Callable[[Batch], Batch]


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
        return self._probe(cuts, seat.stage, range(len(self.spec.shards)))

    def _epoch(self, rows: int) -> Partition:
        size = self.spec.recipe.batch_size
        return Partition(rows, -(-rows // size), size)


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
    label, first_version, single_by_default = "a map job", 1, False
    settings = frozenset({"stages", "audit_rate"})
    placement_type, combiner_type, config_type = _Placement, _Combiner, MapConfig
    config: MapConfig

    @staticmethod
    @abstractmethod
    def results(program: Program, outputs: Tensors, batch: Batch) -> Tensors:
        """What is kept of the graph's outputs for a batch."""

    @classmethod
    def configure(cls, program: Program, forward: Forward, sample: Batch) -> MapConfig:
        """Try the model on a few rows, and raise `JobError` if it cannot be mapped."""
        row = {name: column[:1] for name, column in sample.items()}
        results = cls.results(program, forward(row), row)
        return MapConfig({name: ResultSpec.of(value) for name, value in results.items()})

    def rules(self, terms: Terms, notice: Notice) -> dict[str, bool]:
        return super().rules(terms, notice) | {
            "has graphs that do not suit its mode": self.spec.program.train is None,
            "has no validation set": True,
            "has validation rows, and trains nothing": not self.spec.folds,
        }

    def work(self, task: Task, device: str) -> Work:
        return MapRound(task, device, partial(self.results, self.spec.program))

    def trainer_volumes(self, cuts: Cuts, stage: int, notice: Notice, pipelines: int) -> Volumes:
        spec, last = self.spec, stage == len(cuts) - 1
        received, sent = boundary_bytes(spec, cuts, stage)
        return Volumes(
            update=last * spec.recipe.steps_per_round * self._batch_bytes,
            model=mutable_bytes(spec, spec.held_parts(cuts, stage)),
            sent=sent,
            received=received,
        )

    def round_model_bytes(self, notice: Notice) -> int:
        return 0

    @property
    def _batch_bytes(self) -> int:
        rows = self.spec.recipe.batch_size
        return sum(each.for_rows(rows).size_bytes for each in self.config.results.values())

    def max_update_blobs(self, task: Task) -> int:
        return self.spec.recipe.segments

    def blob_limit_bytes(self) -> int:
        """A segment's results come from every shard, if one pipeline is left."""
        recipe = self.spec.recipe
        batches = len(self.spec.shards) * (recipe.steps_per_round // recipe.segments + 1)
        return max(super().blob_limit_bytes(), 2 * batches * (self._batch_bytes + 1024) + 2**20)

    def trace_flaw(self, delivery: Delivery, round: int) -> str | None:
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

    @classmethod
    def configure(cls, program: Program, forward: Forward, sample: Batch) -> MapConfig:
        row = {name: column[:1] for name, column in sample.items()}
        one, two = (forward(batch)["output"].shape for batch in (row, join([row, row])))
        if (one[0], two) != (1, (2, *one[1:])):
            raise JobError(
                f"The output for 2 rows has the shape {list(two)}. "
                "A map job needs one entry for each row, along the first dimension."
            )
        if not any(map(is_random, program.eval.nodes)) and changes_alone(forward, sample):
            raise JobError(
                "A row's output depends on the other rows in its batch, and a map job batches "
                "them as it likes. Compute statistics such as a mean first, and close over them."
            )
        return super().configure(program, forward, sample)


class Evaluate(BatchInference):
    @staticmethod
    def results(program: Program, outputs: Tensors, batch: Batch) -> Tensors:
        return tally(program, outputs, batch)
