"""Matrix products that are exact, and so the same in any order of summation.

Each row of the left matrix and each column of the right one is rounded to whole multiples of a
power of two. The products and sums of those whole numbers fit in a float64.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel

LEAST_EXPONENT = 27
"""Of the exponent field that sets a step, so that no step is denormal."""


def magnitude_bits(bits: int, terms: int) -> int:
    """The bits that an operand keeps beside its sign, in a sum of so many products."""
    return min(bits - 1, (53 - max(terms - 1, 0).bit_length()) // 2)


def quantise(x: Tensor, dims: int | list[int], magnitude: int) -> tuple[Tensor, Tensor]:
    """Whole numbers of at most 2**magnitude, and their step, which is shared across `dims`.

    Both are float64. The step is NaN where a value is not finite.
    """
    largest = x.abs().amax(dims, keepdim=True)
    step = _step(largest, magnitude)
    whole = (x * step.reciprocal()).round_().double()
    return whole, torch.where(largest < math.inf, step, math.nan).double()


def remainder(left: Tensor, bits: int) -> Tensor:
    """What `matmul` rounds away from its left matrix."""
    step = _step(left.abs().amax(-1, keepdim=True), magnitude_bits(bits, left.shape[-1]))
    scaled = left * step.reciprocal()
    return scaled.sub_(scaled.round()).mul_(step)


def _step(largest: Tensor, magnitude: int) -> Tensor:
    exponent = ((largest.view(torch.int32) >> 23) & 0xFF).clamp_(LEAST_EXPONENT, 254)
    return ((exponent + (1 - magnitude)) << 23).view(torch.float32)


def finish(sums: Tensor, left_step: Tensor, right_step: Tensor, bias: Tensor | None) -> Tensor:
    """Round once to float32. Adding zero hides the sign that a library gave to a sum of zero."""
    result = sums.mul_(left_step).mul_(right_step).float().add_(0.0)
    return result if bias is None else result.add_(bias)


def _whole_examples() -> Iterator[tuple[Any, ...]]:
    yield (noise(9, 70) * 2**19).round().double(), (noise(70, 9) * 2**19).round().double(), 19


@kernel(_whole_examples, "71896b811a783ba8")
def whole_product(rows: Tensor, columns: Tensor, magnitude: int) -> Tensor:
    """Of matrices, or stacks of one shape, from `quantise`.

    It leaves open the sign of a zero, and any sum with a term that is not finite. `finish` hides
    both.
    """
    return rows @ columns


def _examples() -> Iterator[tuple[Any, ...]]:
    for bits in (14, 20):
        yield noise(33, 70), noise(40, 70, seed=1).T, noise(40, seed=2), bits
        yield noise(3, 17, 40), noise(3, 40, 18, seed=1), None, bits
        yield edge_values()[:, None] * noise(1, 40), noise(40, 24, seed=1), None, bits


def extreme_examples() -> Iterator[tuple[Any, ...]]:
    """For backends: the largest whole numbers and slices, in sums that overflow narrow integers."""
    for bits in (14, 20):
        unit = 2.0 ** (1 - bits)
        sizes = [1 - 2**-24, *(1 - unit * steps for steps in (1, 64, 65, 512, 513))]
        lines = torch.tensor([*sizes, *(-size for size in sizes)] * 3)[:, None].repeat(1, 301)
        yield lines, lines.T, None, bits
        yield noise(67, 64).T, noise(67, 96, seed=1), noise(96, seed=2), bits


@kernel(_examples, "5461af2b3e3ce09f")
def matmul(left: Tensor, right: Tensor, bias: Tensor | None, bits: int) -> Tensor:
    """Two float32 matrices, or two stacks of them of one shape. `bias` has a value per column."""
    if not left.shape[-1]:
        zeros = left.new_zeros((*left.shape[:-1], right.shape[-1]))
        return zeros if bias is None else zeros.add_(bias)
    magnitude = magnitude_bits(bits, left.shape[-1])
    rows, row_step = quantise(left, -1, magnitude)
    columns, column_step = quantise(right, -2, magnitude)
    return finish(whole_product(rows, columns, magnitude), row_step, column_step, bias)
