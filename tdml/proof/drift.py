"""How far the change that a segment claims lies from its replay, where bits cannot be compared."""

import math
from typing import NamedTuple

import torch

from tdml.training.work import Tensors


class NoisyDrift(NamedTuple):
    drift: float
    shared: float
    """How much of their change the replays have in common. Near zero, a guess would pass."""


def drift(claimed: Tensors, replayed: Tensors) -> float:
    """The distance between the two, over the replay's length."""
    gap = math.hypot(*(_length(claimed[name] - value) for name, value in replayed.items()))
    return _ratio(gap, math.hypot(*map(_length, replayed.values())))


def drift_beyond_chance(claimed: Tensors, first: Tensors, second: Tensors) -> NoisyDrift:
    """Like `drift`, from two replays whose random numbers are not the trainer's or each other's.

    An honest claim is then a third sample of one distribution. It lies as far from the mean of the
    other two as their spread predicts, and its inner product with that mean is theirs with each
    other. Distance alone would pass a claim of no change, which is nearer than a noisy sample.
    """
    squares = torch.zeros(3, 3, dtype=torch.float64)
    for name, value in first.items():
        rows = [each.flatten() for each in (claimed[name], value, second[name])]
        for pieces in zip(*(row.split(2**18) for row in rows), strict=True):
            block = torch.stack(pieces).to(torch.promote_types(value.dtype, torch.float64))
            squares += (block @ block.mH).real
    if not squares.isfinite().all():
        return NoisyDrift(math.inf, 0)
    (cc, ca, cb), (_, aa, ab), (_, _, bb) = squares.tolist()
    with_mean, length_squared = (ca + cb) / 2, (aa + bb) / 2
    distance = math.sqrt(max(0, cc - 2 * with_mean + (length_squared + ab) / 2))
    expected = math.sqrt(max(0, 1.5 * (length_squared - ab)))
    too_far = _ratio(max(0, distance - expected), math.sqrt(length_squared))
    astray = _ratio(abs(with_mean - ab), length_squared)
    return NoisyDrift(max(too_far, astray), _ratio(ab, length_squared))


def _ratio(gap: float, length: float) -> float:
    if gap == 0:
        return 0.0
    return gap / length if length and math.isfinite(gap / length) else math.inf


def _length(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))
