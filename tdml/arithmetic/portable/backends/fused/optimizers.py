"""An optimizer's step, or a norm, in one pass over memory."""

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
from tdml.arithmetic.portable.definition import optimizers
from tdml.arithmetic.portable.definition.optimizers import NORM_BLOCK, AdamStep, SgdStep

_ABSENT = np.empty(0, np.float32)


def _flat(weight: Tensor, gradient: Tensor, *state: Tensor | None) -> list[Array] | None:
    """Each as a vector, if the loop can change the weight and its state where they lie."""
    held = [weight, *(each for each in state if each is not None)]
    if not are_float32(gradient, *held) or gradient.shape != weight.shape:
        return None
    if not all(each.shape == weight.shape and each.is_contiguous() for each in held):
        return None
    return [_ABSENT if each is None else array(each, -1) for each in (weight, gradient, *state)]


@compiled
def _sgd(
    weights: Array,
    gradients: Array,
    velocities: Array,
    lr: float,
    momentum: float,
    gain: float,
    decay: float,
    nesterov: bool,
    first: bool,
    start: int,
    stop: int,
) -> None:
    w, g, v = weights[start:stop], gradients[start:stop], velocities[start:stop]
    rate, mu, share, pull = (
        np.float32(lr),
        np.float32(momentum),
        np.float32(gain),
        np.float32(decay),
    )
    if not len(velocities):
        for i in range(len(w)):
            w[i] -= (w[i] * pull + g[i] if decay else g[i]) * rate
        return
    for i in range(len(w)):
        change = w[i] * pull + g[i] if decay else g[i]
        moved = v[i] * mu + change * share
        v[i] = velocity = change if first else moved
        w[i] -= (velocity * mu + change if nesterov else velocity) * rate


@optimizers.sgd_.backend("fused")
def sgd_(weight: Tensor, gradient: Tensor, velocity: Tensor | None, step: SgdStep) -> None:
    if not weight.numel() or (arrays := _flat(weight, gradient, velocity)) is None:
        return NotImplemented  # type: ignore[no-any-return]
    return in_parallel(_sgd, weight.numel(), weight.numel(), *arrays, *step)


@compiled
def _adam(
    weights: Array,
    gradients: Array,
    means: Array,
    squares: Array,
    maxima: Array,
    size: float,
    beta1: float,
    beta2: float,
    correction: float,
    eps: float,
    decay: float,
    kept: float,
    start: int,
    stop: int,
) -> None:
    w, g, m, v = weights[start:stop], gradients[start:stop], means[start:stop], squares[start:stop]
    b1, rest1, b2, rest2 = (
        np.float32(beta1),
        np.float32(1 - beta1),
        np.float32(beta2),
        np.float32(1 - beta2),
    )
    rate, scale, floor = np.float32(size), np.float32(correction), np.float32(eps)
    pull, share = np.float32(decay), np.float32(kept)
    largest, amsgrad = maxima[start:stop], len(maxima) > 0
    for i in range(len(w)):
        gradient = w[i] * pull + g[i] if decay else g[i]
        m[i] = mean = m[i] * b1 + gradient * rest1
        v[i] = square = v[i] * b2 + (gradient * gradient) * rest2
        if amsgrad:
            largest[i] = square = square if square > largest[i] or np.isnan(square) else largest[i]
        w[i] = w[i] * share - mean / (np.sqrt(square) * scale + floor) * rate


@optimizers.adam_.backend("fused")
def adam_(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    largest: Tensor | None,
    step: AdamStep,
) -> None:
    if not weight.numel() or (arrays := _flat(weight, gradient, mean, square, largest)) is None:
        return NotImplemented  # type: ignore[no-any-return]
    return in_parallel(_adam, weight.numel(), weight.numel(), *arrays, *step)


@compiled
def _tree(sums: Array, count: int) -> float:
    while count > 1:
        half = (count + 1) // 2
        low, high = sums[: count - half], sums[half:count]
        for i in range(len(low)):
            low[i] += high[i]
        count = half
    return float(sums[0])


@compiled
def _block_squares(values: Array, sums: Array, start: int, stop: int) -> None:
    half = NORM_BLOCK // 2
    pairs = np.empty(half, np.float64)
    for number in range(start, stop):
        block = values[number * NORM_BLOCK : (number + 1) * NORM_BLOCK]
        low, high = block[:half], block[half:]
        for i in range(len(low)):
            pairs[i] = np.float64(low[i]) * np.float64(low[i])
        pairs[len(low) :] = 0
        for i in range(len(high)):
            pairs[i] += np.float64(high[i]) * np.float64(high[i])
        sums[number] = _tree(pairs, half)


@optimizers.sum_of_squares.backend("fused")
def sum_of_squares(x: Tensor) -> Tensor:
    if not x.numel() or not are_float32(x):
        return NotImplemented  # type: ignore[no-any-return]
    sums = np.empty(-(-x.numel() // NORM_BLOCK))
    in_parallel(_block_squares, len(sums), x.numel(), array(x, -1), sums)
    return torch.tensor(_tree(sums, len(sums)), dtype=torch.float64)
