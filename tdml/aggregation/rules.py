"""Chooses the updates that enter a round's aggregate, and combines them.

Anyone who checks a receipt must get the same bits, on any CPU and with any number of threads. So
arithmetic here is element-wise, in a fixed order and never fused, and inputs are never modified.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tdml.aggregation.layers import Layer, SparseLayer, dense
from tdml.arithmetic import NATIVE, Arithmetic
from tdml.core import JobError

RULES = ("top-k", "mean", "median", "trimmed-mean", "multi-krum")

Distances = Mapping[tuple[int, int], float]
"""Squared distances between updates, keyed by two pipelines, the lower first."""

_CHUNK_SIZE = 1 << 15


def select(
    rule: str, losses: Mapping[int, float], top_k: int, distances: Callable[[], Distances]
) -> tuple[int, ...]:
    """The pipelines that enter the aggregate, ascending. Ties go to the lower number.

    `distances` is costly, and is called only when multi-krum has someone to leave out.
    """
    _check(rule)
    if top_k < 1:
        raise JobError(f"top_k is {top_k}, which keeps no update. Make it at least 1.")
    pipelines = sorted(losses)
    if rule not in ("top-k", "multi-krum") or len(pipelines) <= top_k:
        return tuple(pipelines)
    scores = losses if rule == "top-k" else _krum_scores(pipelines, top_k, distances())
    ranked = sorted(pipelines, key=lambda pipeline: _finite_or_last(scores[pipeline]))
    return tuple(sorted(ranked[:top_k]))


def squared_distances(
    tensors: Mapping[int, Layer], arithmetic: Arithmetic = NATIVE
) -> dict[tuple[int, int], float]:
    """One layer's share of `Distances`."""
    pipelines = sorted(tensors)
    totals = np.zeros((len(pipelines), len(pipelines)))
    for chunks in _chunks([dense(tensors[pipeline]) for pipeline in pipelines]):
        rows = [chunk.double().numpy() for chunk in chunks]
        gap = np.empty_like(rows[0])
        for first, second in itertools.combinations(range(len(rows)), 2):
            # NumPy's order of summing does not depend on the CPU; torch's and BLAS's do.
            np.subtract(rows[first], rows[second], out=gap)
            totals[first, second] += arithmetic.array_sum(np.square(gap, out=gap))
    pairs = itertools.combinations(enumerate(pipelines), 2)
    return {(low, high): float(totals[i, j]) for (i, low), (j, high) in pairs}


def norm(tensors: Iterable[Layer], arithmetic: Arithmetic = NATIVE) -> float:
    """The Euclidean norm of all their values together."""
    return math.sqrt(math.fsum(squared_norm(each, arithmetic) for each in tensors))


def squared_norm(layer: Layer, arithmetic: Arithmetic = NATIVE) -> float:
    if isinstance(layer, SparseLayer) and layer.exact_squared_norm:
        return layer.exact_squared_norm
    tensor = dense(layer)
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    with np.errstate(over="ignore"):
        squares = (np.square(chunk.double().numpy()) for (chunk,) in _chunks([real]))
        return float(arithmetic.array_sum(np.array(list(map(arithmetic.array_sum, squares)))))


def combine(
    rule: str, tensors: Iterable[Layer], *, trim: int, weights: Sequence[float] | None = None
) -> Tensor:
    """One layer of the aggregate, with the dtype and shape of its inputs.

    The median and the trimmed mean hold all the inputs; the other rules hold one at a time.
    `trim` values go from each end of a trimmed mean, or as many as leave one. `weights` count only
    in a plain mean of floats. Integers get a floored mean or the lower median, and booleans need a
    strict majority.
    """
    _check(rule)
    if rule in ("median", "trimmed-mean"):
        return _mean_of_middle([*map(dense, tensors)], trim if rule == "trimmed-mean" else None)
    return _mean(iter(tensors), weights)


def shrink(layer: Layer, origin: Tensor | None, scale: float) -> Layer:
    """Keep a share of the way from `origin`, or from zero. Integers and booleans stay whole."""
    if isinstance(layer, SparseLayer) and origin is None:
        return replace(layer, values=layer.values * scale)
    value = dense(layer)
    if not _is_float(value):
        return value
    wide = value.to(_working_dtype(value))
    if origin is None:
        return (wide * scale).to(value.dtype)
    start = origin.to(wide.dtype)
    return torch.where(origin.isfinite(), (wide - start).mul_(scale).add_(start), wide).to(value)


def outer_step(
    start: Tensor, delta: Tensor, velocity: Tensor | None, momentum: float, lr: float = 1
) -> tuple[Tensor, Tensor | None]:
    """Apply an aggregate with Nesterov momentum, and return the new tensor and its velocity.

    The velocity of a half type is float32. Integers and booleans (which `delta` flips) have none.
    Give buffers a momentum of 0, or a variance can overshoot to below zero.
    """
    if start.dtype == torch.bool:
        return start ^ delta, None
    if not _is_float(start):
        return start + delta, None
    working = _working_dtype(start)
    step = delta.to(working) if lr == 1 else delta.to(working) * lr
    if momentum == 0:
        return (start.to(working) + step).to(start.dtype), None
    # Multiply and add apart: a fused kernel rounds differently from one CPU to the next.
    velocity = step.clone() if velocity is None else velocity.to(working).mul(momentum).add_(step)
    return velocity.mul(momentum).add_(step).add_(start.to(working)).to(start.dtype), velocity


def apply_update(start: Tensor, delta: Layer) -> Tensor:
    """What a plain `outer_step` gives. `start` must be contiguous, and may be overwritten."""
    if not isinstance(delta, SparseLayer) or start.dtype != delta.dtype:
        return outer_step(start, dense(delta), None, 0)[0]
    flat = start.view(-1).numpy()
    changed = torch.from_numpy(flat[delta.positions]).add_(delta.values)
    start.add_(0.0)  # as the zeros of a dense update would turn -0.0 into 0.0
    flat[delta.positions] = changed.numpy()
    return start


def _check(rule: str) -> None:
    if rule not in RULES:
        raise JobError(f"Unknown aggregator {rule!r}. Choose one of: {', '.join(RULES)}.")


def _finite_or_last(score: float) -> float:
    return score if math.isfinite(score) else math.inf


def _krum_scores(pipelines: Sequence[int], top_k: int, distances: Distances) -> dict[int, float]:
    """Each update's distance from as many of its nearest neighbours as it has honest peers."""
    hostile = min(len(pipelines) - top_k, (len(pipelines) - 1) // 2)
    scores = {}
    for pipeline in pipelines:
        pairs = [(min(pipeline, p), max(pipeline, p)) for p in pipelines if p != pipeline]
        nearest = sorted(_finite_or_last(distances[pair]) for pair in pairs)
        scores[pipeline] = math.fsum(nearest[: len(pairs) - hostile])
    return scores


def _is_float(layer: Layer) -> bool:
    return layer.dtype.is_floating_point or layer.dtype.is_complex


def _working_dtype(layer: Layer) -> torch.dtype:
    dtype = layer.dtype
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _chunks(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.detach().reshape(-1).split(_CHUNK_SIZE) for tensor in tensors), strict=True)


class _FloatSum:
    def __init__(self, like: Layer, weights: Sequence[float] | None) -> None:
        self._total = torch.zeros(like.shape, dtype=_working_dtype(like))
        self._weights = weights

    def add(self, layer: Layer, index: int) -> None:
        weight = 1.0 if self._weights is None else self._weights[index]
        if isinstance(layer, SparseLayer):  # a sum that starts at 0.0 is not changed by zeros
            with np.errstate(over="ignore", invalid="ignore"):
                values = (layer.values * weight).numpy()
                np.add.at(self._total.view(-1).numpy(), layer.positions, values)
        elif self._weights is None and layer.dtype == self._total.dtype:
            self._total.add_(layer.detach())
        else:
            for total, chunk in _chunks([self._total, layer]):
                total.add_(chunk.to(total.dtype) * weight)

    def mean(self, count: int) -> Tensor:
        if self._weights is not None and len(self._weights) != count:
            raise ValueError(f"Got {len(self._weights)} weights for {count} updates.")
        divisor = count if self._weights is None else math.fsum(self._weights)
        return self._total.div_(self._total.new_tensor(divisor))


class _IntegerSum:
    """Adds high and low words apart, so that a hostile counter cannot overflow the sum."""

    def __init__(self, like: Layer) -> None:
        self._high = torch.zeros(like.shape, dtype=torch.int64)
        self._low = torch.zeros(like.shape, dtype=torch.int64)
        self._votes = like.dtype == torch.bool

    def add(self, layer: Layer, index: int) -> None:
        wide = dense(layer).long()
        self._high += wide >> 32
        self._low += wide & 0xFFFFFFFF

    def mean(self, count: int) -> Tensor:
        if self._votes:
            return self._low * 2 > count
        carried = (self._high % count) * 2**32 + self._low
        return (self._high // count) * 2**32 + carried // count


def _mean(tensors: Iterator[Layer], weights: Sequence[float] | None) -> Tensor:
    tensor = next(tensors, None)
    if tensor is None:
        raise ValueError("There is no update to combine.")
    dtype, shape, count = tensor.dtype, tensor.shape, 0
    total = _FloatSum(tensor, weights) if _is_float(tensor) else _IntegerSum(tensor)
    while tensor is not None:
        _check_alike(tensor, dtype, shape)
        total.add(tensor, count)
        count += 1
        del tensor  # Free this input before the next one is loaded.
        tensor = next(tensors, None)
    return total.mean(count).to(dtype)


def _mean_of_middle(tensors: Sequence[Tensor], trim: int | None) -> Tensor:
    if not tensors:
        raise ValueError("There is no update to combine.")
    like, middle = tensors[0], (len(tensors) - 1) // 2
    for tensor in tensors:
        _check_alike(tensor, like.dtype, like.shape)
    first = middle if trim is None else min(max(trim, 0), middle)
    stop = first + 1 if trim is None and not _is_float(like) else len(tensors) - first
    result = torch.empty(like.shape, dtype=like.dtype)
    for out, *chunks in _chunks([result, *tensors]):
        columns = torch.stack(chunks, dim=1).to(_working_dtype(like))
        # Sorts differ only in how they order 0.0 and -0.0, and a sum that starts at 0.0 hides that.
        columns.numpy().sort(axis=1)
        out.copy_(_mean(iter(columns[:, first:stop].unbind(1)), None))
    return result


def _check_alike(tensor: Layer, dtype: torch.dtype, shape: torch.Size) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise ValueError(
            f"Cannot combine {tensor.dtype}{list(tensor.shape)} with {dtype}{list(shape)}."
        )
