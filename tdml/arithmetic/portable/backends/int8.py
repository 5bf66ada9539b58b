"""Exact products from int8 ones, for machines on which those are far faster than float64's.

Each whole number is cut into slices of 7 bits, so the sum of two slices still fits in an int8.
Karatsuba's method then takes 3 products for two slices, and 6 for three.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tdml.arithmetic.portable.definition.products import whole_product
from tdml.arithmetic.portable.examples import noise

_SLICE_BITS = 7
_MOST_TERMS = 1 << 16
"""So many products of int8s fit in an int32."""
_ALIGNMENT = 32
"""cuBLAS takes more than 16 rows, and other sizes in multiples of 8."""
_LEAST_LINES, _LEAST_TERMS = {2: 64, 3: 128}, {2: 128, 3: 256}
"""By the count of slices. Below these, slicing and adding up take longer than they save."""
_LEAST_STACKED_WORK = 1 << 26
"""There is no int8 product of stacks, so each matrix takes calls of its own."""


def _examples() -> Iterator[tuple[Any, ...]]:
    """Some libraries add pairs of products in 16 bits, which only full-range slices reveal."""
    for magnitude, slices in ((13, 2), (19, 3)):
        lines, terms = _LEAST_LINES[slices], _LEAST_TERMS[slices]
        rows, columns = (
            (noise(lines + extra, terms + 1, seed=extra) * 2**magnitude).round().double()
            for extra in (0, 1)
        )
        for line, value in enumerate((2**magnitude, -(2**magnitude), 8127, -8128)):
            rows[line], columns[line] = value, value
        yield rows, columns.T, magnitude
        if slices == 2:  # each layout has a kernel of its own
            yield rows, columns.T.contiguous(), magnitude
            yield rows.T.contiguous().T, columns.T.contiguous(), magnitude


@whole_product.backend("int8", devices=("cpu", "cuda"), examples=_examples)
def _whole_product(rows: Tensor, columns: Tensor, magnitude: int) -> Any:
    *stack, height, terms = rows.shape
    slices, width = _slice_count(magnitude), columns.shape[-1]
    if (
        columns.shape != (*stack, terms, width)
        or min(height, width) < _LEAST_LINES[slices]
        or terms < _LEAST_TERMS[slices]
        or (math.prod(stack) != 1 and height * terms * width < _LEAST_STACKED_WORK)
        or speedup(rows.device) < slices * (slices + 1)  # twice the count of products
    ):
        return NotImplemented
    return sliced_product(rows, columns, magnitude, aligned=not rows.is_cpu)


def sliced_product(rows: Tensor, columns: Tensor, magnitude: int, *, aligned: bool) -> Tensor:
    """With `aligned`, every int8 product has the sizes and the layout that cuBLAS needs."""
    count, shape = _slice_count(magnitude), (*rows.shape[:-1], columns.shape[-1])
    sums = rows.new_zeros((math.prod(shape[:-2]), *shape[-2:]), dtype=torch.int64)
    rows, columns = (x.reshape(len(sums), *x.shape[-2:]) for x in (rows, columns))
    for start in range(0, rows.shape[-1], _MOST_TERMS):
        some = slice(start, start + _MOST_TERMS)
        # `_int_mm` misreads the stride of a dimension of size 1.
        padded = aligned or 1 in (*shape[-2:], rows.shape[-1] - start)
        left, right = (_planes(x[..., some], count, padded) for x in (rows, columns.mT))
        for first, second, weight in zip(left, right, _weights(count), strict=True):
            for total, a, b in zip(sums, first, second, strict=True):
                total.add_(torch._int_mm(a, b.T)[: shape[-2], : shape[-1]], alpha=weight)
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
def speedup(device: torch.device) -> float:
    """Of an int8 product over a float64 one. Without int8 hardware it is about 1, or far less."""
    size = 512 if device.type == "cpu" else 2048
    narrow = torch.ones(size, size, dtype=torch.int8, device=device)
    wide = narrow.double()
    return _seconds(lambda: wide @ wide.T) / _seconds(lambda: torch._int_mm(narrow, narrow.T))


def _seconds(multiply: Callable[[], Tensor]) -> float:
    found = []
    for _ in range(3):
        start = time.perf_counter()
        multiply()[0, 0].item()  # which waits for a GPU
        found.append(time.perf_counter() - start)
    return min(found)
