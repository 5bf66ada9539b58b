"""A gradient cannot be taken back out, so a round with a fault in it is rolled back."""

from collections.abc import Mapping

from tdml.blobs import Blobs
from tdml.errors import FormatError, TdmlError
from tdml.judging.combiner import Assessment, Combination, Combiner, Inspection
from tdml.judging.context import Deliveries
from tdml.modes.parameter_server.assembly import Assembly, UncoveredError, assemble
from tdml.training.evaluation import Score

REGRESSION = 0.1
"""A loss that rises by more than this share of itself in one round has every seat replayed."""


class ParameterServerCombiner(Combiner):
    def combine(
        self, deliveries: Deliveries, losses: Mapping[int, float], sink: Blobs
    ) -> Combination | str:
        built = self.executor.run(assemble, self.context, deliveries, sink)
        untraced = "the model holds gradients from a trainer that left no trace"
        return self._if_traced(built, deliveries) or untraced

    def assess(
        self, deliveries: Deliveries, inspections: Mapping[int, Inspection], start: Score
    ) -> Assessment:
        context = self.context
        try:
            built = self.executor.run(assemble, context, deliveries, context.stores.models)
        except FormatError as error:
            excused = isinstance(error, UncoveredError) and len(deliveries) < len(context.workers)
            return Assessment() if excused else self.suspect_all(str(error))
        candidate, before = self._if_traced(built, deliveries), start.loss
        try:
            after = self.score(built.model, [context.fold]).loss
        except TdmlError:  # hostile weights can make an operator raise; the audit says whose fault
            after = None
        if after is None or (before is not None and after > before + REGRESSION * abs(before)):
            return self.suspect_all(f"the validation loss went from {before} to {after}", candidate)
        if not built.unanimous:
            return self.suspect_all("the replicas disagree", candidate)
        return Assessment(candidate=candidate)

    def _if_traced(self, built: Assembly, deliveries: Deliveries) -> Combination | None:
        pipelines = self.delivered_pipelines(deliveries)
        return Combination(pipelines, built.model) if built.answered_for else None
