"""Softmax and its logarithm, along the rows of a float32 matrix that has at least one column."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.functions import exp, log
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel


def _scores() -> Iterator[Tensor]:
    yield noise(5, 77, scale=50)
    yield edge_values()[:, None].repeat(1, 2)
    yield torch.cat([edge_values()[:, None], noise(23, 20)], 1)


def _largest(x: Tensor) -> Tensor:
    """Adding zero settles a tie between zeros of either sign."""
    return x.amax(1, keepdim=True).add_(0.0)


@kernel(lambda: ((x, zeros) for x in _scores() for zeros in (False, True)), "a5acb6510d6991f0")
def softmax(x: Tensor, zero_masked_rows: bool) -> Tensor:
    """A row of nothing but -inf gives NaN, or zeros if `zero_masked_rows`."""
    largest = _largest(x)
    powers = exp(x - largest)
    powers.mul_(tree_sum(powers, 1).reciprocal_())
    return powers.masked_fill_(largest == -math.inf, 0) if zero_masked_rows else powers


@kernel(lambda: ((noise(*x.shape, seed=1), x) for x in _scores()), "6409a3cbfba28ef3")
def softmax_gradient(gradient: Tensor, y: Tensor) -> Tensor:
    return (gradient - tree_sum(gradient * y, 1)).mul_(y)


@kernel(lambda: ((x,) for x in _scores()), "766884d46799a840")
def log_softmax(x: Tensor) -> Tensor:
    shifted = x - _largest(x)
    return shifted.sub_(log(tree_sum(exp(shifted), 1)))


@kernel(lambda: ((x, noise(len(x), 1, seed=1)) for x in _scores()), "31774471cc303d28")
def scaled_exp(y: Tensor, scale: Tensor) -> Tensor:
    """The main term of the gradient of `log_softmax`. `scale` is a column."""
    return exp(y).mul_(scale)
