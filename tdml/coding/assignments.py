"""Who holds which data: 0/1 arrays with a row for each part and a column for each worker."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tdml.core import JobError

Assignment = NDArray[np.int64]

MAX_WORKERS = 1024

_DIFFERENCE_SETS = {
    7: (0, 1, 3),
    11: (1, 3, 4, 5, 9),
    13: (0, 1, 3, 9),
    15: (0, 1, 2, 4, 5, 8, 10),
    21: (0, 1, 4, 14, 16),
    31: (0, 1, 3, 8, 12, 18),
    57: (0, 1, 3, 13, 32, 36, 43, 52),
    73: (0, 1, 3, 7, 15, 31, 36, 54, 63),
    91: (0, 1, 3, 9, 27, 49, 56, 61, 77, 81),
}


def as_assignment(array: ArrayLike) -> Assignment:
    """A checked copy of the caller's array."""
    try:
        values = np.asarray(array)
    except ValueError:
        values = np.empty(0)
    if values.ndim != 2 or not values.size or not np.isin(values, (0, 1)).all():
        raise JobError("An assignment must be a parts by workers array of zeros and ones.")
    for axis, fault in enumerate(("Worker {} holds no part", "No worker holds part {}")):
        if len(empty := np.flatnonzero(~values.any(axis=axis))):
            raise JobError(f"{fault.format(empty[0])}. Every row and column needs a 1.")
    return values.astype(np.int64)


def circulant(size: int, offsets: Iterable[int]) -> Assignment:
    """Worker j holds part (j + offset) mod `size`, for each offset."""
    gaps = np.subtract.outer(np.arange(size), np.arange(size)) % size
    return np.isin(gaps, [offset % size for offset in offsets]).astype(np.int64)


def bibd(workers: int) -> Assignment:
    """A balanced incomplete block design: any two workers share the same number of parts."""
    return design("bibd", workers, m=1)


def paley(workers: int) -> Assignment:
    """The strongly regular Paley graph, in which each worker holds almost half of the parts."""
    return design("paley", workers, m=1)


def biregular(parts: int, *offsets: Iterable[int]) -> Assignment:
    """Circulants side by side, one for each set of offsets."""
    return np.hstack([circulant(parts, each) for each in offsets])


def coset(parts: int, offsets: Iterable[int], m: int = 2) -> Assignment:
    """`m` copies of one circulant, so that workers j, j + `parts`, ... are twins."""
    block = circulant(parts, offsets)
    if np.linalg.matrix_rank(block) < parts:
        raise JobError(
            f"These offsets give a singular circulant on {parts} parts, so the code would be "
            "inexact even with no stragglers. The offsets (0, 1, 3) suit any size from 4 up."
        )
    return np.tile(block, m)


def repetition(parts: int, copies: int) -> Assignment:
    """Groups of `copies` workers that hold the same single part."""
    return np.tile(np.eye(parts, dtype=np.int64), copies)


def design(family: str, workers: int, m: int = 2) -> Assignment:
    """The family's assignment for this many workers, with at least `m` holders of every part."""
    if family not in _RECIPES:
        raise JobError(f"Unknown design {family!r}. Choose one of: {', '.join(FAMILIES)}.")
    if m < 1:
        raise JobError(f"m is {m}. Messages are 1/m of a gradient, so it must be at least 1.")

    def first_that_works(sizes: range) -> Iterator[Assignment]:
        made = (_RECIPES[family](size, m) for size in sizes if m <= size <= MAX_WORKERS)
        return itertools.islice((x for x in made if x is not None and x[0].sum() >= m), 1)

    for assignment in first_that_works(range(workers, workers + 1)):
        return assignment
    nearest = [
        *first_that_works(range(min(workers, MAX_WORKERS), 0, -1)),
        *first_that_works(range(max(workers, 1), MAX_WORKERS + 1)),
    ]
    sizes = " or ".join(str(assignment.shape[1]) for assignment in nearest)
    raise JobError(
        f"There is no {family} design for {workers} workers with m = {m}. "
        + (f"Use {sizes} workers, or another family." if nearest else "Lower m.")
    )


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


def _bibd(workers: int, m: int) -> Assignment | None:
    if workers in _DIFFERENCE_SETS:
        return circulant(workers, _DIFFERENCE_SETS[workers])
    order = math.isqrt(workers)
    if order**2 + order + 1 != workers or not _is_prime(order):
        return None
    # The projective plane: its points and lines are the triples that lead with a 1.
    field = range(order)
    triples = [(0, 0, 1), *((0, 1, z) for z in field), *itertools.product([1], field, field)]
    points = np.array(triples)
    return np.asarray(points @ points.T % order == 0, dtype=np.int64)


def _paley(workers: int, m: int) -> Assignment | None:
    if workers % 4 != 1 or not _is_prime(workers):
        return None
    return circulant(workers, (root**2 for root in range(1, workers)))


def _biregular(workers: int, m: int) -> Assignment | None:
    if workers % m:
        return None
    parts = workers // m
    # Offsets that are shifts of one another would give the same hands to different workers.
    by_gaps: dict[tuple[int, int, int], tuple[int, int, int]] = {}
    for last in range(3, parts):
        for middle in range(1, last):
            a, b, c = middle, last - middle, parts - last
            by_gaps.setdefault(min((a, b, c), (b, c, a), (c, a, b)), (0, middle, last))
            if len(by_gaps) == m:
                return biregular(parts, *by_gaps.values())
    return None


def _coset(workers: int, m: int) -> Assignment | None:
    parts = workers // m
    if workers % m or parts < 3:
        return None
    # 1 + x + x^3 has no root on the unit circle, so its circulant is well conditioned at any size.
    return coset(parts, (0, 1) if parts in (3, 5) else (0, 1, 3), m)


def _repetition(workers: int, m: int) -> Assignment | None:
    # A group of m would survive no straggler, and a very large one is mostly wasted compute.
    for copies in range(m + 1, 2 * m + 2):
        if workers % copies == 0:
            return repetition(workers // copies, copies)
    return None


_RECIPES: dict[str, Callable[[int, int], Assignment | None]] = {
    "bibd": _bibd,
    "paley": _paley,
    "biregular": _biregular,
    "coset": _coset,
    "repetition": _repetition,
}
FAMILIES = tuple(_RECIPES)
