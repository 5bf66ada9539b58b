"""Nearest, linear and cubic resampling, one axis at a time."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from torch import Tensor

from tdml.arithmetic.portable.definition.windows import Terms, numbered
from tdml.arithmetic.portable.operators.base import require_float32
from tdml.arithmetic.portable.operators.windows import Sizes, batched, per_axis, through
from tdml.arithmetic.portable.table import implements

CUBIC = -0.75
"""The free parameter of Keys's cubic kernel."""

Scale = float | Sequence[float] | None
"""ATen gives a list of scale factors in place of a size, or else a size and a scale per axis."""


def _nearest(rank: int, x: Tensor, size: Sizes | None, *scales: Scale, **named: Scale) -> Tensor:
    axes = _axes(x, rank, size, scales, named)
    return through(x, [_nearest_terms(*axis) for axis in axes], copies=True)


def _interpolated(
    rank: int,
    cubic: bool,
    x: Tensor,
    size: Sizes | None,
    align_corners: bool,
    *scales: Scale,
    **named: Scale,
) -> Tensor:
    require_float32(x)
    axes = _axes(x, rank, size, scales, named)
    return through(x, [_weighted_terms(*axis, align_corners, cubic) for axis in axes])


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    implements(f"upsample_nearest{_rank}d")(partial(_nearest, _rank))
    implements(f"upsample_{_linear}{_rank}d")(partial(_interpolated, _rank, False))
implements("upsample_bicubic2d")(partial(_interpolated, 2, True))


def _axes(
    x: Tensor, rank: int, size: Sizes | None, scales: Sequence[Scale], named: dict[str, Scale]
) -> list[tuple[int, int, float]]:
    """For each axis: its inputs, its outputs, and how many inputs apart two outputs are."""
    if batched(x, rank) is not x:
        raise ValueError(f"Its input has {x.ndim} dimensions, and must have {rank + 2}.")
    sizes, names = x.shape[2:], ("scales_d", "scales_h", "scales_w")[-rank:]
    given = [*scales, *(named.get(name, named.get("scales")) for name in names[len(scales) :])]
    if isinstance(factors := given[0], Sequence):
        if size is not None or len(factors) != rank or not all(map(math.isfinite, factors)):
            raise ValueError(f"It needs either an output size or {rank} scale factors.")
        given, size = list(factors), [int(n * f) for n, f in zip(sizes, factors, strict=True)]
    counts = per_axis("output size", size or 0, rank)
    return [
        (inputs, outputs, 1 / f if isinstance(f, int | float) and f > 0 else inputs / outputs)
        for inputs, outputs, f in zip(sizes, counts, given, strict=True)
    ]


@lru_cache(maxsize=64)
def _nearest_terms(inputs: int, outputs: int, spacing: float) -> Terms:
    """In float32, as PyTorch works it out."""
    spacing = inputs / outputs if outputs in (inputs, 2 * inputs) else min(spacing, inputs)
    places = numbered(outputs).astype(np.float32) * np.float32(spacing)
    return Terms.of(inputs, places.astype(np.int64).clip(max=inputs - 1)[:, None])


@lru_cache(maxsize=64)
def _weighted_terms(
    inputs: int, outputs: int, spacing: float, align_corners: bool, cubic: bool
) -> Terms:
    numbers = numbered(outputs, 4 if cubic else 2).astype(np.float64)
    if inputs == outputs and not cubic:
        centres = numbers
    elif align_corners:
        centres = numbers * ((inputs - 1) / max(outputs - 1, 1))
    else:
        centres = (numbers + 0.5) * min(spacing, 2 * inputs) - 0.5
    centres = centres if cubic else centres.clip(min=0)
    below = np.floor(centres).clip(max=inputs - 1)
    t = (centres - below).clip(0, 1)
    if cubic:
        near = [((CUBIC + 2) * d - (CUBIC + 3)) * d * d + 1 for d in (t, 1 - t)]
        far = [((CUBIC * d - 5 * CUBIC) * d + 8 * CUBIC) * d - 4 * CUBIC for d in (t + 1, 2 - t)]
        offsets, weights = [-1, 0, 1, 2], [far[0], *near, far[1]]
    else:
        offsets, weights = [0, 1], [1 - t, t]
    places = (below.astype(np.int64)[:, None] + offsets).clip(0, inputs - 1)
    return Terms.of(inputs, places, np.stack(weights, 1))
