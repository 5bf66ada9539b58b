"""A mode's way from one attempt's updates to the next model. The judge and the review share it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tdml.aggregation.divergence import Sketch, Suspicion
from tdml.core import Blobs, Digest
from tdml.judging.context import Deliveries, RoundContext, Stores
from tdml.judging.report import Report
from tdml.proof.executor import Executor
from tdml.protocol.state import Outcome
from tdml.protocol.terms import Verdict
from tdml.training.aggregate import Aggregation, Updates
from tdml.training.evaluation import Score, evaluate
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec
from tdml.wallet import Address

_MONITOR_FOLDS = 4


@dataclass(frozen=True)
class Inspection:
    score: Score
    """Without a loss if the update is malformed or not finite."""
    sketches: dict[str, Sketch] = field(default_factory=dict)
    norm: float | None = None


@dataclass(frozen=True)
class Combination:
    pipelines: tuple[int, ...]
    model: Digest
    aggregation: Aggregation | None = None
    """With `updates`, what `aggregate_parts` builds the model from, if it can."""
    updates: Updates = field(default_factory=dict)


@dataclass(frozen=True)
class Assessment:
    """What statistics say of an attempt, before any audit."""

    scores: dict[int, Score] = field(default_factory=dict)
    suspicions: tuple[Suspicion, ...] = ()
    divergence: dict[int, dict[int, float]] = field(default_factory=dict)
    candidate: Combination | None = None
    """The next model, if it is known already and only the audits stand in its way."""
    norms: dict[int, float] = field(default_factory=dict)
    """Of the finite updates, if the mode's updates are changes in the weights."""


class Combiner(ABC):
    """As it stands, a round holds or falls as a whole, and a mode need only write `combine`."""

    def __init__(
        self, context: RoundContext, executor: Executor, scales: Mapping[int, float] = {}
    ) -> None:
        """`scales` are those of the updates that are clipped."""
        self.context, self.executor, self.scales = context, executor, scales

    @abstractmethod
    def combine(
        self, deliveries: Deliveries, losses: Mapping[int, float], sink: Blobs
    ) -> Combination | str:
        """The next model, with the same bits anywhere, or why none follows. It goes to `sink`.

        `losses` are those of the eligible pipelines, if `inspect` scores them.
        """

    def recall(self, deliveries: Deliveries, report: Report) -> Combination | None:
        """What `combine` gave for a round that advanced, if that had an `aggregation`.

        It reads no tensor.
        """
        return None

    def inspect(self, deliveries: Deliveries, pipeline: int, seed: int) -> Inspection | None:
        """Score a whole pipeline's own model, if it has one."""
        return None

    def update_norms(self, deliveries: Deliveries, pipelines: Collection[int]) -> dict[int, float]:
        """The norms that `assess` gives, computed anew."""
        return {}

    def needs_start_score(self, inspections: Mapping[int, Inspection]) -> bool:
        """Whether `assess` could depend on its `start`. With no inspections, whether it must."""
        return True

    def assess(
        self, deliveries: Deliveries, inspections: Mapping[int, Inspection], start: Score
    ) -> Assessment:
        """`start` is the starting model's score on this round's fold, if that is needed."""
        if any(seat.address not in deliveries for seat in self.context.workers):
            return Assessment()
        built = self.combine(deliveries, {}, self.context.stores.models)
        return self.suspect_all(built) if isinstance(built, str) else Assessment(candidate=built)

    def anticipate(
        self, deliveries: Deliveries, assessment: Assessment, sink: Blobs
    ) -> Combination | None:
        """The next model if every audit passes, where seats may begin on it before they do."""
        return None

    def conclude(
        self, deliveries: Deliveries, assessment: Assessment, failed: Collection[Address]
    ) -> Report:
        """The report, but for its findings. `failed` are the seats that failed their audits."""
        context, built = self.context, None if failed else assessment.candidate
        if built and (score := self.score_for_report(built.model)):
            used = built.pipelines
            return Report(built.model, score, context.fold, {}, used, used, ())
        return Report(context.attempt.start_model, None, context.fold, {}, (), (), ())

    def selection_flaw(self, outcome: Outcome, report: Report) -> str | None:
        """Why a round that advanced should not have, or not so. It reads no tensor."""
        allowed = [Verdict.ACCEPTED] + [Verdict.ABSENT] * self.context.mode.elastic
        workers = (seat.address for seat in self.context.workers)
        faulty = [address for address in workers if outcome.verdicts[address] not in allowed]
        return f"the round advanced in spite of {faulty[0]}" if faulty else None

    def suspect_all(self, reason: str, candidate: Combination | None = None) -> Assessment:
        pipelines = self.context.attempt.pipelines
        suspicions = tuple(Suspicion(each.index, None, reason) for each in pipelines)
        return Assessment(suspicions=suspicions, candidate=candidate)

    def delivered_pipelines(self, deliveries: Deliveries) -> tuple[int, ...]:
        return tuple(sorted({s.pipeline for s in self.context.workers if s.address in deliveries}))

    def score(self, model: Digest, folds: Sequence[int]) -> Score:
        """Without a loss if the job has no validation rows."""
        spec, stores, executor = self.context.spec, self.context.stores, self.executor
        if not spec.folds:
            return Score()
        return executor.run(score_model, spec, model, folds, stores, executor.device)

    def score_for_report(self, model: Digest) -> Score | None:
        """On a few folds, or all in the last round or if the job asks. None if it is not finite."""
        spec, recipe = self.context.spec, self.context.spec.recipe
        every = recipe.scores_all or self.context.attempt.round == recipe.rounds
        # Sparing one fold saves little, and makes the last round's loss unlike the others.
        every |= spec.execution_version > 1 and len(spec.folds) == _MONITOR_FOLDS + 1
        score = self.score(model, range(len(spec.folds))[: None if every else _MONITOR_FOLDS])
        return None if spec.folds and score.loss is None else score


def score_model(
    spec: JobSpec, model: Digest, folds: Sequence[int], stores: Stores, device: str
) -> Score:
    snapshot = Snapshot.read(model, stores.models)
    return evaluate(
        spec,
        lambda number: spec.parts[number].read(snapshot.parts[number], stores.models),
        [spec.folds[fold] for fold in folds],
        stores.folds,
        device,
    )
