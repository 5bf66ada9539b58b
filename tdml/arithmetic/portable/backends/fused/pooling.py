"""Maximum pooling, and sums through a table of terms."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.support import (
    Array,
    are_float32,
    array,
    compiled,
    in_parallel,
)
from tdml.arithmetic.portable.definition import pooling, windows
from tdml.arithmetic.portable.definition.windows import Axis, Terms, sliding

_SINGLE = sliding(Axis(1, 1, 1, 1, 0, 1))
_NO_WEIGHTS = np.empty(0, np.float32)


@pooling.max_pool.backend("fused")
def max_pool(x: Tensor, windows: Sequence[Terms]) -> tuple[Tensor, Tensor]:
    sizes = tuple(terms.inputs for terms in windows)
    if not (are_float32(x) and x.numel() and x.shape[1:-1] == sizes and len(sizes) <= 3):
        return NotImplemented  # type: ignore[no-any-return]
    shape = (len(x), *(terms.outputs for terms in windows), x.shape[-1])
    values, indices = x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)
    axes = (*[_SINGLE] * (3 - len(sizes)), *windows)
    tables = (each for terms in axes for each in (terms.starts, terms.sources))
    arrays = (array(each, len(x), -1, x.shape[-1]) for each in (x, values, indices))
    in_parallel(_max_pool, len(x), x.numel(), *arrays, axes[1].inputs, axes[2].inputs, *tables)
    return values, indices


@pooling.max_pool_gradient.backend("fused")
def max_pool_gradient(gradient: Tensor, indices: Tensor, windows: Sequence[Terms]) -> Tensor:
    fits = indices.shape == gradient.shape and indices.dtype == torch.int32
    if not (are_float32(gradient) and gradient.numel() and fits):
        return NotImplemented  # type: ignore[no-any-return]
    samples, channels = len(gradient), gradient.shape[-1]
    out = gradient.new_empty((samples, *(terms.inputs for terms in windows), channels))
    arrays = (array(each, samples, -1, channels) for each in (gradient, indices, out))
    in_parallel(_scatter, samples, out.numel(), *arrays)
    return out


@windows.sum_terms.backend("fused")
def sum_terms(x: Tensor, dim: int, terms: Terms) -> Tensor:
    if not (are_float32(x) and x.numel() and terms.outputs and x.shape[dim] == terms.inputs):
        return NotImplemented  # type: ignore[no-any-return]
    out = x.new_empty((*x.shape[:dim], terms.outputs, *x.shape[dim + 1 :]))
    outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    arrays = (array(each, outer, -1, inner) for each in (x, out))
    weights = _NO_WEIGHTS if terms.weights is None else terms.weights
    in_parallel(_sum_terms, outer, out.numel(), *arrays, terms.starts, terms.sources, weights)
    return out


@compiled
def _max_pool(
    x: Array,
    values: Array,
    indices: Array,
    height: int,
    width: int,
    plane_starts: Array,
    planes: Array,
    row_starts: Array,
    rows: Array,
    column_starts: Array,
    columns: Array,
    start: int,
    stop: int,
) -> None:
    channels = x.shape[2]
    for n in range(start, stop):
        window = 0
        for d, h, w in np.ndindex(
            len(plane_starts) - 1, len(row_starts) - 1, len(column_starts) - 1
        ):
            best, index, first = values[n, window], indices[n, window], True
            for i in range(plane_starts[d], plane_starts[d + 1]):
                for j in range(row_starts[h], row_starts[h + 1]):
                    for k in range(column_starts[w], column_starts[w + 1]):
                        place = np.int32((planes[i] * height + rows[j]) * width + columns[k])
                        found = x[n, place]
                        for c in range(channels):
                            value, held, held_at = found[c], best[c], index[c]
                            wins = first | (value > held) | (value != value)
                            best[c] = value if wins else held
                            index[c] = place if wins else held_at
                        first = False
            window += 1


@compiled
def _scatter(gradient: Array, indices: Array, out: Array, start: int, stop: int) -> None:
    for n in range(start, stop):
        total = out[n]
        total.reshape(-1)[:] = 0
        for window in range(gradient.shape[1]):
            for c in range(gradient.shape[2]):
                place = np.uint32(indices[n, window, c])
                if place < len(total):
                    total[place, c] += gradient[n, window, c]


@compiled
def _sum_terms(
    x: Array, out: Array, starts: Array, sources: Array, weights: Array, start: int, stop: int
) -> None:
    for n in range(start, stop):
        out[n].reshape(-1)[:] = 0
        for output in range(out.shape[1]):
            for term in range(starts[output], starts[output + 1]):
                source = np.uint64(sources[term])
                weight = weights[term] if len(weights) else np.float32(1)
                for i in range(out.shape[2]):
                    out[n, output, i] += x[n, source, i] * weight
