"""Finds the updates that look unlike their peers'. A suspicion earns a replay, never a slash.

A stage is compared with the same layers of every other pipeline, however those are cut: as a whole,
and one large layer at a time. Each measure becomes a robust z-score (median and MAD), whose spread
has a floor because a handful of honest peers can agree far more closely than the next one will.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.aggregation.layers import Layer, SparseLayer, dense
from tdml.core import Record, derive_seed

SAMPLE_SIZE = 4096
THRESHOLD = 4.0
"""The z-score above which a stage or a loss is suspect."""
MAX_DIVERGENCE = 1000.0
FALL_FLOOR = 0.03
"""The least spread of the losses, as a share of how far they fell in the round."""

_CHUNK_SIZE = 1 << 17
MAD_TO_DEVIATION = 1.4826
# Floors of the spread. Norm and distance are compared as natural logarithms.
_NORM_FLOOR = 0.08
_DISTANCE_FLOOR = 0.07
_DENSITY_FLOOR = 0.011
_OFFSET_FLOOR = 0.045
_DIRECTION_FLOOR = 0.06
# Late in training honest cosines shrink toward zero, but rarely pass it.
_OPPOSED_FLOOR = 0.022
_FEW_PEERS = 2.5
_LOSS_FLOOR = 0.15
_MAX_LOSS_GROWTH = 4.0
# A layer is judged alone only from this size up, and then more leniently than a whole stage.
_MIN_LAYER_SIZE = 256
_LAYER_LENIENCY = 2.0
_NOISY_SIZE = 1024
# Changes below this share of the model's typical change per coordinate are rounding noise.
_STILL_SHARE = 0.01
_TINY = 1e-30

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Sketch:
    """What is kept of one layer's update: its exact norm, its size and a few coordinates."""

    norm: float
    size: int
    sample: Tensor

    @property
    def finite(self) -> bool:
        return math.isfinite(self.norm) and bool(np.isfinite(self.sample.numpy()).all())


class Suspicion(Record, frozen=True):
    pipeline: int
    stage: int | None
    """None when the pipeline's validation loss is the cause, which points at no one stage."""
    reason: str


@dataclass(frozen=True)
class Finding:
    """A stage's worst z-score, and the measure and layer behind it."""

    score: float
    reason: str = ""


Sketches = Mapping[int, Mapping[str, Sketch]]
Owners = Mapping[int, Mapping[str, int]]
Findings = Mapping[int, Mapping[int, Finding]]
"""By pipeline, and then by stage."""


def sketch(delta: Layer, seed: int) -> Sketch:
    """Summarise a layer in one pass. Trainers must not know `seed` until they have committed."""
    size = delta.shape.numel()
    if isinstance(delta, SparseLayer) and size > SAMPLE_SIZE and delta.exact_squared_norm:
        sample = delta.at(_sampled_coordinates(seed, size).numpy())
        return Sketch(math.sqrt(delta.exact_squared_norm), size, sample)
    flat = dense(delta).detach().reshape(-1)
    squares = sum(float(chunk.dot(chunk)) for chunk in map(Tensor.double, flat.split(_CHUNK_SIZE)))
    sample = flat if size <= SAMPLE_SIZE else flat[_sampled_coordinates(seed, size)]
    return Sketch(math.sqrt(squares), size, sample.to("cpu", torch.float32, copy=True))


def compare(sketches: Sketches, owners: Owners) -> Findings:
    """How far each stage of each pipeline is from the same layers of the others."""
    found: dict[int, dict[int, Finding]] = {pipeline: {} for pipeline in sorted(sketches)}
    for pipeline, stage, finding in _findings(sketches, owners):
        found[pipeline][stage] = finding
    return found


def find_suspects(
    losses: Mapping[int, float],
    findings: Findings,
    *,
    start_loss: float,
    fall_floor: float = FALL_FLOOR,
) -> tuple[Suspicion, ...]:
    """At most one suspicion for each loss and each stage, by pipeline and then stage.

    Two pipelines that differ grossly are both suspect: neither has a majority. A lone pipeline is
    suspect only if it is not finite or it quadruples `start_loss`.
    """
    poor = _poor_losses(losses, start_loss, fall_floor)
    found = [Suspicion(pipeline, None, why) for pipeline, why in poor]
    for pipeline, stages in findings.items():
        for stage, finding in stages.items():
            if finding.score > THRESHOLD:
                found.append(Suspicion(pipeline, stage, finding.reason))
    return tuple(sorted(found, key=lambda s: (s.pipeline, -1 if s.stage is None else s.stage)))


def start_loss_matters(losses: Mapping[int, float]) -> bool:
    """False only if `find_suspects` would suspect none of these, whatever its `start_loss`."""
    values = sorted(losses.values())
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return bool(values)
    # The spread is at its least for a start above the median, and the bar for a start of zero.
    return any(any(_poor_losses(losses, start, fall_floor=0)) for start in (values[-1], 0.0))


def divergence(findings: Findings) -> dict[int, dict[int, float]]:
    """Each stage's worst z-score, from 0 to `MAX_DIVERGENCE`; above `THRESHOLD` it is suspect."""
    return {
        pipeline: {stage: min(each.score, MAX_DIVERGENCE) for stage, each in stages.items()}
        for pipeline, stages in findings.items()
    }


@lru_cache(maxsize=256)
def _sampled_coordinates(seed: int, size: int) -> Tensor:
    generator = np.random.default_rng(derive_seed("sketch", seed, size))
    return torch.from_numpy(np.sort(generator.choice(size, SAMPLE_SIZE, replace=False)))


def _poor_losses(
    losses: Mapping[int, float], start_loss: float, fall_floor: float
) -> Iterator[tuple[int, str]]:
    finite = {pipeline: loss for pipeline, loss in losses.items() if math.isfinite(loss)}
    for pipeline, loss in losses.items():
        if pipeline not in finite:
            yield pipeline, f"validation loss is {loss}"
    if not finite:
        return
    values = np.array(list(finite.values()))
    median = float(np.median(values))
    start = start_loss if math.isfinite(start_loss) else median
    # When most pipelines end above their start, noise has the upper hand and losses scatter widely.
    floor = _LOSS_FLOOR * abs(median) + max(median - start, 0.0) / 2 + _TINY
    # After a steep fall, what is left of the loss differs severalfold between honest pipelines.
    floor = max(floor, fall_floor * (start - median))
    scores = _z_scores(values, floor) if len(finite) > 2 else np.zeros(len(finite))
    for (pipeline, loss), score in zip(finite.items(), scores, strict=True):
        # This rule needs no honest majority: one peer that held its ground is enough.
        best_peer = min(
            (value for peer, value in finite.items() if peer != pipeline), default=start
        )
        bar = max(start, best_peer)
        if score > THRESHOLD:
            yield pipeline, f"validation loss is {loss:.4g}; the median is {median:.4g}"
        elif loss > bar + (_MAX_LOSS_GROWTH - 1) * abs(bar):
            yield pipeline, f"validation loss rose from {start:.4g} to {loss:.4g}"


def _z_scores(values: Floats, floor: float | Floats) -> Floats:
    """How far each row lies above the median row, in robust deviations."""
    offsets = values - np.median(values, axis=0)
    # The fewer the peers, the less their MAD says and the more the floor must cover.
    floor = floor * (1 + (_FEW_PEERS / len(values)) ** 2)
    spread = np.maximum(MAD_TO_DEVIATION * np.median(np.abs(offsets), axis=0), floor)
    return np.asarray(offsets / spread)


@dataclass(frozen=True)
class _Measure:
    """One way to differ. Arrays are pipelines by layers, and `oddness` grows with suspicion."""

    name: str
    values: Floats
    oddness: Floats
    floor: float
    two_sided: bool = False
    positive_floor: float | None = None
    """Replaces `floor` where the oddness is above zero."""

    def scores(self, oddness: Floats, leniency: Floats) -> Floats:
        floors = np.where(oddness > 0, self.positive_floor or self.floor, self.floor)
        scores = _z_scores(oddness, floors * leniency)
        return np.abs(scores) if self.two_sided else scores


class _Comparison:
    """Measures every layer of every pipeline once, then scores any set of layers as a stage."""

    def __init__(self, sketches: Sequence[Mapping[str, Sketch]], layers: Sequence[str]) -> None:
        self._layers, self._count = layers, len(sketches)
        self._columns = {layer: column for column, layer in enumerate(layers)}
        self._sizes = np.array([sketches[0][layer].size for layer in layers], dtype=np.float64)
        norms = np.array([[pipeline[layer].norm for layer in layers] for pipeline in sketches])
        changes = np.median(norms, axis=0) / np.sqrt(self._sizes)
        typical = float(np.median(changes[changes > 0])) if changes.any() else 0.0
        still = _STILL_SHARE * typical * np.sqrt(self._sizes) + _TINY
        # Layers that hardly move for anyone must not water down the ones that do.
        moving = norms.max(axis=0) > still
        self._weights = np.minimum(self._sizes, SAMPLE_SIZE) * moving
        figures = [_measure_layer([pipeline[layer] for pipeline in sketches]) for layer in layers]
        distances, cosines, offsets, densities = np.stack(figures, axis=-1)
        log_distances = np.log(distances + still + 0.1 * np.median(norms, axis=0))
        self._measures = (
            _Measure("norm", norms, np.log(norms + still), _NORM_FLOOR, two_sided=True),
            _Measure("distance to the median", distances, log_distances, _DISTANCE_FLOOR),
            _Measure("cosine", cosines, -cosines, _DIRECTION_FLOOR, positive_floor=_OPPOSED_FLOOR),
            _Measure("mean over RMS", offsets, offsets, _OFFSET_FLOOR, two_sided=True),
            _Measure("density", densities, densities, _DENSITY_FLOOR),
        )

    def judge(self, layers: Sequence[str]) -> list[Finding]:
        """Of each pipeline in turn, if those layers were one of its stages."""
        columns = np.array([self._columns[x] for x in layers if x in self._columns], dtype=np.intp)
        columns = columns[self._weights[columns] > 0]
        if not len(columns):
            return [Finding(0.0)] * self._count
        rows = zip(*(self._judge_by(measure, columns) for measure in self._measures), strict=True)
        worst = (max(row, key=lambda each: each[0]) for row in rows)
        return [self._finding(row, *each) for row, each in enumerate(worst)]

    def _judge_by(
        self, measure: _Measure, columns: NDArray[np.intp]
    ) -> Iterator[tuple[float, _Measure, int]]:
        """For each pipeline its score, and the column of its oddest layer."""
        oddness, weights = measure.oddness[:, columns], self._weights[columns]
        pooled = oddness @ weights / weights.sum()
        alone = measure.scores(oddness, _LAYER_LENIENCY * _noise(weights))
        large = weights >= _MIN_LAYER_SIZE
        if len(oddness) == 2:
            # Each of two lies one MAD from their median, so only the floor can tell.
            gap = abs(pooled[0] - pooled[1]) if measure.two_sided else 0.0
            scores = [gap / (_LAYER_LENIENCY * measure.floor * _noise(weights.sum()))] * 2
            alone = np.abs(oddness - oddness[::-1])
        else:
            together = measure.scores(pooled, _noise(weights.sum()))
            scores = list(map(max, together, alone[:, large].max(axis=1, initial=0.0)))
        oddest = np.argmax(np.where(large, alone, -np.inf) if large.any() else alone, axis=1)
        for score, column in zip(scores, columns[oddest], strict=True):
            yield float(score), measure, int(column)

    def _finding(self, row: int, score: float, measure: _Measure, worst: int) -> Finding:
        values = measure.values[:, worst]
        return Finding(
            score,
            f"{self._layers[worst]}: {measure.name} is {values[row]:.3g}; the peers' is "
            f"{np.median(np.delete(values, row)):.3g} (z = {min(score, MAX_DIVERGENCE):.1f})",
        )


def _noise(coordinates: Floats) -> Floats:
    """The factor by which a floor widens when a measure rests on few coordinates."""
    return np.sqrt(1 + _NOISY_SIZE / coordinates)


def _measure_layer(layer: Sequence[Sketch]) -> Floats:
    """Four rows, with a column for each pipeline.

    They are its distance to the median, its median cosine with the others, its mean over its RMS,
    and its density: the mean magnitude over the RMS, which added noise raises.
    """
    samples = np.stack([each.sample.numpy() for each in layer]).astype(np.float64)
    count, sampled = samples.shape
    distances = np.linalg.norm(samples - np.median(samples, axis=0), axis=1)
    units = samples / (np.linalg.norm(samples, axis=1, keepdims=True) + _TINY)
    cosines = (units @ units.T)[~np.eye(count, dtype=bool)].reshape(count, count - 1)
    offsets = units.sum(axis=1) / math.sqrt(sampled)
    densities = np.abs(units).sum(axis=1) / math.sqrt(sampled)
    distances *= math.sqrt(layer[0].size / sampled)
    return np.stack([distances, np.median(cosines, axis=1), offsets, densities])


def _findings(sketches: Sketches, owners: Owners) -> Iterator[tuple[int, int, Finding]]:
    broken = {
        pipeline: {layer for layer, each in layers.items() if not each.finite}
        for pipeline, layers in sketches.items()
    }
    sound = [pipeline for pipeline in sorted(sketches) if not broken[pipeline]]
    judge = None
    if len(sound) > 1:
        filled = [{name for name, each in sketches[p].items() if each.size} for p in sound]
        if shared := sorted(set.intersection(*filled)):
            judge = cache(_Comparison([sketches[pipeline] for pipeline in sound], shared).judge)
    for pipeline in sorted(sketches):
        stages: dict[int, list[str]] = {}
        for layer, stage in sorted(owners[pipeline].items()):
            stages.setdefault(stage, []).append(layer)
        for stage, layers in sorted(stages.items()):
            if bad := broken[pipeline].intersection(layers):
                yield pipeline, stage, Finding(math.inf, f"{min(bad)}: not finite")
            elif judge is None or broken[pipeline]:
                yield pipeline, stage, Finding(0.0)
            else:
                yield pipeline, stage, judge(tuple(layers))[sound.index(pipeline)]
