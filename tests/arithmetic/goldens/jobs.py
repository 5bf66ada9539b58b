"""Playing the stored portable jobs. Their graphs, weights and rows are all data."""

from functools import cache
from pathlib import Path

from msgspec import structs

from tdml.core import digest_record
from tdml.judging.context import RoundContext, Stores
from tdml.proof.executor import InlineExecutor
from tdml.protocol.state import AttemptState
from tests.saved import golden

FOLDER = Path(__file__).parent


@cache
def stored_jobs():
    """The jobs by name, and the blobs that they refer to."""
    return golden.read_inputs(FOLDER)


class _UnpinnedExecutor(InlineExecutor):
    """Portable results must not depend on pinning, whose imports take a minute under qemu."""

    def run(self, function, *arguments, profile=None):
        return function(*arguments)


class Play(golden.Play):
    """A job's rounds, with its optimizer state carried, scored and aggregated as a judge would."""

    def __init__(self, stored, blobs, arithmetic):
        super().__init__(stored, blobs)
        name = None if arithmetic == "native" else arithmetic
        recipe = structs.replace(self._spec.recipe, arithmetic=name)
        self._spec, self._previous = structs.replace(self._spec, recipe=recipe), {}
        self._executor = _UnpinnedExecutor()

    def _round(self, number, model):
        store = self._store
        attempt = AttemptState(number, 1, self._pipelines, model, "", 0, 0, golden._STAMP)
        attempt = structs.replace(attempt, previous_updates=self._previous)
        shards = dict.fromkeys(range(len(self._spec.shards)), store)
        stores = Stores(store, store, shards, store, carried=store)
        context = RoundContext(golden._DOMAIN, 1, self._notice, self._spec, attempt, stores)
        deliveries = {}
        for pipeline in self._pipelines:
            if pipeline.trainers[0] not in deliveries:  # in gradient mode, all are one crew
                deliveries |= self._work(context, pipeline.index)
        self._previous = {address: each.gradient_hash for address, each in deliveries.items()}

        combiner = context.mode.combiner_type(context, self._executor)
        found = {p.index: combiner.inspect(deliveries, p.index, 0) for p in self._pipelines}
        inspections = {index: each for index, each in found.items() if each}
        assessment = combiner.assess(deliveries, inspections, combiner.score(model, [context.fold]))
        report = combiner.conclude(deliveries, assessment, failed=())
        assert report.advanced, f"Round {number} did not advance, so it would pin too little."
        in_order = [deliveries[seat.address] for seat in context.workers]
        return {
            "probes": digest_record([each.numerics.probe for each in in_order]),
            "traces": digest_record([each.leaves for each in in_order]),
            "scores and norms of updates": digest_record([assessment.scores, assessment.norms]),
            "next model": report.model,
            "score": digest_record(report.score),
        }
