"""Judging updates that carry DP-SGD's noise, of which a member with fewer rows adds more.

A member is allowed the noise that goes with the rows that it claims. Claiming fewer buys nothing:
its weight in the mean falls faster than its allowance grows.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from statistics import median, median_high

import torch
from torch import Tensor

from tdml.aggregation.divergence import MAX_DIVERGENCE, THRESHOLD, Suspicion
from tdml.aggregation.layers import dense
from tdml.aggregation.rules import apply_update
from tdml.core import Digest, derive_seed
from tdml.judging.combiner import Assessment
from tdml.judging.context import Stores
from tdml.privacy.plan import Privacy
from tdml.training.evaluation import evaluate
from tdml.training.parts import Snapshot
from tdml.training.recipe import Recipe
from tdml.training.spec import JobSpec
from tdml.training.updates import read_layers

MAX_EXCESS = 2.0
"""How many times larger than its peers' an update may be, beyond what noise accounts for."""
_LENIENCY = 6.0
"""No measure's z-score grows by more than so many thresholds, for each e-fold of noise."""
_CONTROLS, _CONTROL_GAIN, _LOSS_MARGIN = 8, 2.0, 0.25


def typical_noise(recipe: Recipe, privacy: Privacy, rows: int) -> float:
    """About a member's noise multiplier, which only ratios need, so a validator has no accountant.

    It is the central limit of Bu, Dong, Long and Su (2020) for the budget's Gaussian mechanism.
    """
    log = -math.log(privacy.delta)
    mu = math.sqrt(2) * privacy.epsilon / (math.sqrt(log + privacy.epsilon) + math.sqrt(log))
    rate = min(1.0, recipe.batch_size / rows)
    return 1 / math.sqrt(max(math.log1p((mu / rate) ** 2 / recipe.total_steps), 1e-12))


class NoiseAllowance:
    """For one attempt. `noises` are by pipeline, for all that were assessed."""

    def __init__(self, plain: Assessment, noises: Mapping[int, float], adaptive: bool) -> None:
        """`plain` takes no account of noise. An `adaptive` optimizer goes further with less."""
        self._plain, self._noises, self._adaptive = plain, noises, adaptive

    def assessment(self, explains: Callable[[int, float | None], bool]) -> Assessment:
        """`explains` says whether noise of up to some norm accounts for a pipeline's loss.

        That norm is None for a member without peers.
        """
        plain = self._plain
        divergence = {
            pipeline: {stage: z / self._leniency(pipeline) for stage, z in stages.items()}
            for pipeline, stages in plain.divergence.items()
        }

        def stands(suspicion: Suspicion) -> bool:
            pipeline, stage = suspicion.pipeline, suspicion.stage
            if stage is not None:
                return divergence[pipeline][stage] > THRESHOLD
            if pipeline not in plain.norms:  # it is malformed, or not finite
                return True
            return not explains(pipeline, self._allowed_norm(pipeline))

        suspicions = list(filter(stands, plain.suspicions))
        for pipeline, norm, allowed in self._oversized():
            score = THRESHOLD * math.log(norm / allowed, MAX_EXCESS)
            divergence[pipeline][0] = min(max(divergence[pipeline][0], score), MAX_DIVERGENCE)
            reason = f"its update has a norm of {norm:.4g}, and its noise explains {allowed:.4g}"
            suspicions.append(Suspicion(pipeline, 0, reason))
        return replace(plain, suspicions=tuple(suspicions), divergence=divergence)

    def _leniency(self, pipeline: int) -> float:
        usual = median(map(math.log, self._noises.values()))
        return 1 + _LENIENCY * abs(math.log(self._noises[pipeline]) - usual)

    def _oversized(self) -> Iterator[tuple[int, float, float]]:
        """Those too large for most of their peers. One peer alone cannot make another suspect."""
        norms = self._plain.norms
        for pipeline, norm in norms.items() if len(norms) > 2 else ():
            allowed = self._allowed_norm(pipeline)
            if allowed and norm > MAX_EXCESS * allowed:
                yield pipeline, norm, allowed

    def _allowed_norm(self, pipeline: int) -> float | None:
        """What its peers' norms would come to with its noise."""

        def growth(ratio: float) -> float:
            return max(1.0, ratio, min(1 / ratio, MAX_EXCESS) if self._adaptive else 1.0)

        peers = [
            norm * growth(self._noises[pipeline] / self._noises[peer])
            for peer, norm in self._plain.norms.items()
            if peer != pipeline
        ]
        return median_high(peers) if peers else None


def noise_explains(
    spec: JobSpec,
    start: Digest,
    update: Mapping[int, Digest],
    scale: float,
    loss: float,
    fold: int,
    stores: Stores,
    device: str,
) -> bool:
    """Whether the update, scaled and with random signs, can score about as badly as `loss`.

    Noise does the same harm whatever its signs. An update that is aimed does far more.
    """
    snapshot = Snapshot.read(start, stores.models)

    def control_loss(draw: int) -> float:
        def part_of(number: int) -> dict[str, Tensor]:
            part = spec.parts[number]
            tensors = part.read(snapshot.parts[number], stores.models)
            if not part.mutable:
                return tensors
            layers = read_layers(part, update[number], stores.artifacts, spec.recipe.compression)
            # The seed follows from the update, so no update can be fitted to its signs.
            seed = derive_seed("control", draw, number, *update.values())
            generator = torch.Generator().manual_seed(seed)
            for name in (each.name for each in part.tensors if each.role == "trainable"):
                change = dense(layers.pop(name)) * (_CONTROL_GAIN * scale)
                flipped = torch.rand(change.shape, generator=generator) < 0.5
                tensors[name] = apply_update(tensors[name], change.where(flipped, -change))
            return tensors

        found = evaluate(spec, part_of, [spec.folds[fold]], stores.folds, device).loss
        return -math.inf if found is None else found + _LOSS_MARGIN * abs(found)

    return any(loss <= control_loss(draw) for draw in range(_CONTROLS))
