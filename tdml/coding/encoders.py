"""The ways to turn an assignment into an encoding matrix."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.coding.algebra import Algebra, Draws, Floats, algebra_for
from tdml.coding.assignments import Assignment, as_assignment
from tdml.coding.code import Code
from tdml.core import JobError, derive_seed

SCHEMES = ("stacked", "diagonal", "hadamard")

# A narrow range of magnitudes leaves many columns nearly parallel, which amplifies rounding.
_WIDE_SPREAD = 0.5
_HADAMARD_DRAWS = 20
_MIN_DENOMINATOR = 1e-6


def build(
    assignment: ArrayLike,
    scheme: str = "diagonal",
    m: int = 2,
    seed: int = 0,
    *,
    spread: float | None = None,
    arithmetic: Arithmetic = NATIVE,
) -> Code:
    """A code whose messages are 1/`m` of a gradient. For no bias, use a new `seed` each step.

    "diagonal" picks the best-conditioned weights for the assignment: an evenly spread frame on
    repetition groups, orthogonal twins on coset graphs, and otherwise random signs. A `spread`
    forces random signs, times magnitudes drawn from 1 - `spread` to 1 + `spread`.
    """
    holdings = as_assignment(assignment)
    if scheme not in SCHEMES:
        raise JobError(f"Unknown coding scheme {scheme!r}. Choose one of: {', '.join(SCHEMES)}.")
    check_settings(m, spread or 0.0)
    if spread is not None and scheme != "diagonal":
        raise JobError(f"Only the diagonal scheme has a spread. Leave it out for {scheme!r}.")
    algebra = algebra_for(arithmetic)
    generator = algebra.draws(derive_seed("coding", seed))
    if scheme == "stacked":
        return diagonal_code(holdings, np.ones((m, holdings.shape[1])), arithmetic)
    if scheme == "diagonal":
        diagonals = _draw_diagonals(holdings, m, spread, generator, algebra)
        return diagonal_code(holdings, diagonals, arithmetic)
    for _ in range(_HADAMARD_DRAWS):
        vectors = generator.standard_normal((m, holdings.shape[1]))
        vectors[0] = _signed_magnitudes(holdings.shape[1:], _WIDE_SPREAD, generator)
        if code := hadamard_code(holdings, vectors, arithmetic):
            return code
    parts, workers = holdings.shape
    raise JobError(
        f"This assignment has no hadamard code with m = {m}. It has {workers} workers and a part "
        f"with {holdings.sum(axis=1).min()} holders; aim for over {(m - 1) * parts} workers and at "
        f"least {m} holders. Use a biregular or coset design, or the diagonal scheme."
    )


def check_settings(m: int, spread: float) -> None:
    if m < 1:
        raise JobError(f"m is {m}. Messages are 1/m of a gradient, so it must be at least 1.")
    if not 0 <= spread < 1:
        raise JobError(f"The spread is {spread}. It must be at least 0 and below 1.")


def diagonal_code(
    assignment: Assignment, diagonals: Floats, arithmetic: Arithmetic = NATIVE
) -> Code:
    """Worker j gives block u of each of its parts the weight `diagonals[u, j]`."""
    return Code(
        assignment, np.vstack([assignment * diagonal for diagonal in diagonals]), arithmetic
    )


def hadamard_code(
    assignment: Assignment, vectors: Floats, arithmetic: Arithmetic = NATIVE
) -> Code | None:
    """A code that is exact with no stragglers, or None if these vectors lead to none.

    Each vector is projected onto the null space of the blocks so far. It then decodes its own
    block, and cancels in all the others.
    """
    holdings, algebra = torch.from_numpy(assignment).double(), algebra_for(arithmetic)
    matrix = holdings[:0]
    for vector in torch.from_numpy(vectors):
        image = algebra.product(matrix, vector)
        free = vector - algebra.product(algebra.pseudoinverse(matrix), image)
        denominators = algebra.product(holdings, free * free)
        if denominators.min() < _MIN_DENOMINATOR:
            return None
        matrix = torch.cat([matrix, holdings * free / denominators[:, None]])
    return Code(assignment, matrix.numpy(), arithmetic)


def _draw_diagonals(
    assignment: Assignment, m: int, spread: float | None, generator: Draws, algebra: Algebra
) -> Floats:
    parts, workers = assignment.shape
    if spread is not None:
        return _signed_magnitudes((m, workers), spread, generator)
    twins: dict[bytes, list[int]] = {}
    for worker, hand in enumerate(assignment.T):
        twins.setdefault(hand.tobytes(), []).append(worker)
    if min(map(len, twins.values())) < m:
        return _signed_magnitudes((m, workers), _WIDE_SPREAD if workers > parts else 0, generator)
    # Coset graphs and repetition groups are one case: a frame of m vectors is an orthogonal basis.
    diagonals = np.empty((m, workers))
    for group in twins.values():
        terms = _random_rotation(m, generator, algebra)[:, :, None] * _frame(m, len(group), algebra)
        diagonals[:, group] = algebra.arithmetic.array_sum(terms, 1)
    return diagonals


def _signed_magnitudes(shape: tuple[int, ...], spread: float, generator: Draws) -> Floats:
    signs: Floats = generator.choice([-1.0, 1.0], shape)
    return np.asarray(signs * generator.uniform(1 - spread, 1 + spread, shape))


def _random_rotation(m: int, generator: Draws, algebra: Algebra) -> Floats:
    """Uniform over orthogonal matrices, which is what makes the leaks between blocks cancel."""
    normal = torch.from_numpy(generator.standard_normal((m, m)))
    return np.asarray(algebra.orthonormal(normal).numpy())


def _frame(m: int, count: int, algebra: Algebra) -> Floats:
    """`count` unit columns of which any `m` are independent: harmonics at evenly spaced angles."""
    power = algebra.arithmetic.power
    rows = [torch.full((count,), power(0.5, 0.5), dtype=torch.float64)] if m % 2 else []
    for harmonic in range(1 + m % 2, m, 2):
        rows += algebra.harmonic(harmonic, count)
    return np.asarray((torch.stack(rows) * power(2 / m, 0.5)).numpy())
