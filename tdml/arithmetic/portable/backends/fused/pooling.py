"""Maximum pooling, and sums through a table of terms."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.lanes import (
    LANES,
    first_lanes,
    load_lanes,
    store_lanes,
)
from tdml.arithmetic.portable.backends.fused.support import (
    Array,
    are_float32,
    array,
    compiled,
    in_parallel,
)
from tdml.arithmetic.portable.backends.fused.vectors import FLOAT, I32, I64, Code, Value, generated
from tdml.arithmetic.portable.definition import pooling, windows
from tdml.arithmetic.portable.definition.windows import Terms

_MOST_TERMS = 1 << 25
"""In the table of all the windows of one sample."""
_BLOCK_WINDOWS = 32
_NO_WEIGHTS = np.empty(0, np.float32)


@pooling.max_pool.backend("fused")
def max_pool(x: Tensor, windows: Sequence[Terms]) -> tuple[Tensor, Tensor]:
    sizes = tuple(terms.inputs for terms in windows)
    sound = are_float32(x) and x.numel() and x.shape[1:-1] == sizes
    sound = sound and all(terms.counts.all() for terms in windows)
    if not sound or math.prod(len(terms.sources) for terms in windows) > _MOST_TERMS:
        return NotImplemented  # type: ignore[no-any-return]
    shape = (len(x), *(terms.outputs for terms in windows), x.shape[-1])
    values, indices = x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)
    starts, places = np.arange(2), np.zeros(1, np.int32)
    for terms in windows:
        starts, places = _with_axis(starts, places, terms.inputs, terms.starts, terms.sources)
    arrays = (array(each, len(x), -1, x.shape[-1]) for each in (x, values, indices))
    in_parallel(_max_pool, len(x), x.numel(), *arrays, starts, places)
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
def _with_axis(
    starts: Array, places: Array, size: int, axis_starts: Array, axis_places: Array
) -> tuple[Array, Array]:
    """The table of windows over some axes and one more."""
    count, filled = len(axis_starts) - 1, 0
    all_starts = np.zeros((len(starts) - 1) * count + 1, np.int64)
    all_places = np.empty(len(places) * len(axis_places), np.int32)
    for outer in range(len(starts) - 1):
        for inner in range(count):
            for i in range(starts[outer], starts[outer + 1]):
                for j in range(axis_starts[inner], axis_starts[inner + 1]):
                    all_places[filled] = places[i] * size + axis_places[j]
                    filled += 1
            all_starts[outer * count + inner + 1] = filled
    return all_starts, all_places


@compiled
def _max_pool(
    x: Array, values: Array, indices: Array, starts: Array, places: Array, start: int, stop: int
) -> None:
    _, windows, channels = values.shape
    for n in range(start, stop):
        for first in range(0, windows, _BLOCK_WINDOWS):
            count = min(_BLOCK_WINDOWS, windows - first)
            for c in range(0, channels, LANES):
                results = values[n, first, c:], indices[n, first, c:]
                _pool(x[n, 0, c:], channels, channels - c, starts[first:], count, places, *results)


@generated
def _pool(
    code: Code,
    x: Value,
    stride: Value,
    lanes: Value,
    starts: Value,
    count: Value,
    places: Value,
    values: Value,
    indices: Value,
) -> None:
    emit, mask = code.emit, first_lanes(code, lanes)
    with code.loop(0, count) as window:
        first, stop = (code.load(starts, I64, skip=emit.add(window, I64(n))) for n in (0, 1))
        best = code.variable(code.splat(FLOAT(-math.inf), LANES))
        index = code.variable(code.splat(code.load(places, I32, skip=first), LANES))
        with code.loop(first, stop) as term:
            place = code.load(places, I32, skip=term)
            skip = emit.mul(emit.sext(place, I64), stride), 4
            value = load_lanes(code, code.offset(x, skip), mask)
            larger = emit.fcmp_ordered(">", value, emit.load(best))
            wins = emit.or_(larger, emit.fcmp_unordered("uno", value, value))
            for held, found in ((best, value), (index, code.splat(place, LANES))):
                emit.store(emit.select(wins, found, emit.load(held)), held)
        for held, target in ((best, values), (index, indices)):
            address = code.offset(target, (emit.mul(window, stride), 4))
            store_lanes(code, emit.load(held), address, mask)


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
