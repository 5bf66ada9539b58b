"""Exact products from int8 ones, for machines on which those are far faster than float64's.

Each whole number is cut into slices of 7 bits, so the sum of two slices still fits in an int8.
Karatsuba's method then takes 3 products for two slices, and 6 for three.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tdml.arithmetic.portable.definition.products import whole_product
from tdml.arithmetic.portable.examples import noise
from tdml.core.torch_internals import int8_product

_SLICE_BITS = 7
_MOST_TERMS = 1 << 16
"""So many products of int8s fit in an int32."""
_ALIGNMENT = 32
"""cuBLAS takes more than 16 rows, and other sizes in multiples of 8."""
_LEAST_WORK = 1 << 25
"""Multiplications in one matrix of a stack. Fewer take less time than so many calls do."""


class Costs(NamedTuple):
    """Seconds for a multiplication in float64 and in int8, and to slice or add up one value."""

    wide: float
    narrow: float
    value: float


def _examples() -> Iterator[tuple[Any, ...]]:
    """Some libraries add pairs of products in 16 bits, which only full-range slices reveal."""
    for magnitude in (13, 19):
        rows, columns = (
            (noise(64 + extra, 129, seed=extra) * 2**magnitude).round().double() for extra in (0, 1)
        )
        for line, value in enumerate((2**magnitude, -(2**magnitude), 8127, -8128)):
            rows[line], columns[line] = value, value
        yield rows, columns.T, magnitude
        # Each layout has a kernel of its own.
        yield rows.T.contiguous().T if magnitude == 19 else rows, columns.T.contiguous(), magnitude


def is_faster(rows: Tensor, columns: Tensor, magnitude: int) -> bool:
    (height, terms), width = rows.shape[-2:], columns.shape[-1]
    if (work := height * terms * width) < _LEAST_WORK or not rows.numel():
        return False
    wide, narrow, value = costs_on(rows.device)
    each = work * narrow + (height * width + terms * (height + width)) * value
    return len(_weights(_slice_count(magnitude))) * each < work * wide


@whole_product.backend("int8", devices=("cpu", "cuda"), examples=_examples, when=is_faster)
def _whole_product(rows: Tensor, columns: Tensor, magnitude: int) -> Any:
    if columns.shape[:-1] != (*rows.shape[:-2], rows.shape[-1]):
        return NotImplemented
    return sliced_product(rows, columns, magnitude, aligned=not rows.is_cpu)


def sliced_product(rows: Tensor, columns: Tensor, magnitude: int, *, aligned: bool) -> Tensor:
    """With `aligned`, every int8 product has the sizes and the layout that cuBLAS needs."""
    count, shape = _slice_count(magnitude), (*rows.shape[:-1], columns.shape[-1])
    sums = rows.new_zeros((math.prod(shape[:-2]), *shape[-2:]), dtype=torch.int64)
    rows, columns = (x.reshape(len(sums), *x.shape[-2:]) for x in (rows, columns))
    for start in range(0, rows.shape[-1], _MOST_TERMS):
        some = slice(start, start + _MOST_TERMS)
        # PyTorch misreads the stride of a dimension of size 1.
        padded = aligned or 1 in (*shape[-2:], rows.shape[-1] - start)
        left, right = (_planes(x[..., some], count, padded) for x in (rows, columns.mT))
        for first, second, weight in zip(left, right, _weights(count), strict=True):
            for total, a, b in zip(sums, first, second, strict=True):
                total.add_(int8_product(a, b.T)[: shape[-2], : shape[-1]], alpha=weight)
    return sums.view(shape).double()


def _slice_count(magnitude: int) -> int:
    return 2 if magnitude < 2 * _SLICE_BITS else 3


def _planes(whole: Tensor, count: int, aligned: bool) -> list[Tensor]:
    """Its slices from the lowest, and then the sum of each two."""
    rest, slices = whole.to(torch.int32), []
    if aligned:
        lines, terms = rest.shape[1:]
        rest = F.pad(rest, (0, -terms % _ALIGNMENT, 0, -lines % _ALIGNMENT)).contiguous()
    for _ in range(count - 1):
        higher = (rest + (1 << (_SLICE_BITS - 1))).bitwise_right_shift_(_SLICE_BITS)
        slices.append(rest.sub_(higher, alpha=1 << _SLICE_BITS).to(torch.int8))
        rest = higher
    slices.append(rest.to(torch.int8))
    return slices + [a + b for a, b in combinations(slices, 2)]


@cache
def _weights(count: int) -> list[int]:
    """The product of two sums holds both slices' own products, which are taken out again."""
    bases = [1 << (_SLICE_BITS * place) for place in range(count)]
    return [a * (2 * a - sum(bases)) for a in bases] + [a * b for a, b in combinations(bases, 2)]


@cache
def costs_on(device: torch.device) -> Costs:
    size = 256 if device.type == "cpu" else 2048
    square = torch.ones(size, size, dtype=torch.float64, device=device)
    small = square.to(torch.int8)
    wide = _seconds(lambda: square @ square.T, device)
    narrow = _seconds(lambda: int8_product(small, small.T), device)
    sliced = _seconds(lambda: _whole_product(square, square.T, 13), device)
    return Costs(wide / size**3, narrow / size**3, max(sliced / 3 - narrow, 0) / (3 * size**2))


def _seconds(multiply: Callable[[], Tensor], device: torch.device) -> float:
    clock, found = time.thread_time if device.type == "cpu" else time.perf_counter, []
    for _ in range(3):
        start = clock()
        multiply()[0, 0].item()  # which waits for a GPU
        found.append(clock() - start)
    return min(found)
