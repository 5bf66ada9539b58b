"""Scoring a stored model on folds of the validation set."""

from collections.abc import Sequence

from tdml.core import Digest
from tdml.judging.context import Stores
from tdml.training.evaluation import Score, evaluate
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec

_MONITOR_FOLDS = 4


def report_folds(spec: JobSpec, round: int) -> list[int]:
    """Those of a round's reported score: the same few each time, and all in the last round."""
    folds = list(range(len(spec.folds)))
    return folds if round == spec.recipe.rounds else folds[:_MONITOR_FOLDS]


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
