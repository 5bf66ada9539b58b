"""The steps of the commonest optimizers, and the norm that gradients are clipped by.

A Python number is rounded to float32 before it meets a tensor.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdml.arithmetic.portable.definition.functions import sqrt
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel

NORM_BLOCK = 4096
_BLOCKS_AT_ONCE = 256


class SgdStep(NamedTuple):
    lr: float
    momentum: float
    gain: float
    """One less the dampening."""
    decay: float
    nesterov: bool
    first: bool
    """Whether the momentum buffer holds nothing yet."""


class AdamStep(NamedTuple):
    size: float
    """lr / (1 - beta1^t)"""
    beta1: float
    beta2: float
    correction: float
    """1 / sqrt(1 - beta2^t)"""
    eps: float
    decay: float
    """The share of the weight that is added to the gradient."""
    kept: float
    """The share of the weight that decoupled decay leaves."""


def decayed(gradient: Tensor, weight: Tensor, decay: float) -> Tensor:
    return (weight * decay).add_(gradient) if decay else gradient


def average_(mean: Tensor, value: Tensor, beta: float) -> Tensor:
    """mean * beta + value * (1 - beta)"""
    return mean.mul_(beta).add_(value * (1 - beta))


def raise_to_(x: Tensor, floor: Tensor) -> Tensor:
    """The larger of the two. A NaN wins, and a tie goes to `x`, whatever the signs of zeros."""
    return x.copy_(torch.where((floor > x) | floor.isnan(), floor, x))


def _values(seed: int) -> Tensor:
    return torch.cat([noise(300, seed=seed), edge_values().roll(seed)])


def _sgd_examples() -> Iterator[tuple[Any, ...]]:
    yield _values(0), _values(1), None, SgdStep(0.1, 0.0, 1.0, 0.0, False, False)
    yield _values(0), _values(1), None, SgdStep(0.1, 0.0, 1.0, 0.03, False, False)
    yield _values(0), _values(1), _values(2), SgdStep(0.1, 0.9, 0.7, 0.0, False, False)
    yield _values(0), _values(1), _values(2), SgdStep(0.1, 0.9, 1.0, 0.03, True, False)
    yield _values(0), _values(1), _values(2), SgdStep(0.1, 0.9, 0.7, 0.03, True, True)


@kernel(_sgd_examples, "18029d85ad689d6a")
def sgd_(weight: Tensor, gradient: Tensor, velocity: Tensor | None, step: SgdStep) -> None:
    change = decayed(gradient, weight, step.decay)
    if velocity is not None:
        if step.first:
            velocity.copy_(change)
        else:
            velocity.mul_(step.momentum).add_(change if step.gain == 1 else change * step.gain)
        change = (velocity * step.momentum).add_(change) if step.nesterov else velocity
    weight.sub_(change * step.lr)


def _adam_examples() -> Iterator[tuple[Any, ...]]:
    for largest, decay, kept in ((None, 0.0, 0.997), (_values(4).abs(), 0.03, 1.0)):
        step = AdamStep(0.01, 0.9, 0.999, 1.7, 1e-8, decay, kept)
        yield _values(0), _values(1), _values(2), _values(3).abs(), largest, step


@kernel(_adam_examples, "85886ea90b35f200")
def adam_(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    largest: Tensor | None,
    step: AdamStep,
) -> None:
    """`largest` is AMSGrad's running maximum of `square`."""
    gradient = decayed(gradient, weight, step.decay)
    average_(mean, gradient, step.beta1)
    average_(square, gradient * gradient, step.beta2)
    root = sqrt(square if largest is None else raise_to_(largest, square))
    change = (mean / root.mul_(step.correction).add_(step.eps)).mul_(step.size)
    weight.mul_(step.kept).sub_(change)


def _square_examples() -> Iterator[tuple[Any, ...]]:
    yield (noise(3, NORM_BLOCK - 7),)
    yield (noise(50, scale=1e-41),)
    yield (noise(5, 7, scale=3e38).T,)
    yield (edge_values(),)


@kernel(_square_examples, "3b244845f49d6560")
def sum_of_squares(x: Tensor) -> Tensor:
    """In float64: a tree for each block of values, padded with zeros, and a tree over those."""
    sums = []
    for run in x.reshape(-1).split(NORM_BLOCK * _BLOCKS_AT_ONCE):
        blocks = F.pad(run.double(), (0, -len(run) % NORM_BLOCK)).view(-1, NORM_BLOCK)
        sums.append(tree_sum(blocks * blocks, 1))
    return tree_sum(torch.cat(sums), 0).reshape(())
