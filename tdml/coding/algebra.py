"""The linear algebra and the random draws behind a code, for each kind of arithmetic."""

import math
import random
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.arithmetic import Arithmetic
from tdml.arithmetic.portable import scalars

Floats = NDArray[np.float64]
Shape = tuple[int, ...]

RANK_TOLERANCE = 1e-10


class Draws(Protocol):
    """What a code uses of `numpy.random.Generator`."""

    def choice(self, options: Sequence[float], shape: Shape, /) -> Any: ...

    def uniform(self, low: float, high: float, shape: Shape, /) -> Any: ...

    def standard_normal(self, shape: Shape, /) -> Any: ...


class Algebra:
    """Through torch, because a node's numeric profile pins torch's kernels and not NumPy's.

    Every tensor is float64.
    """

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic

    def draws(self, seed: int) -> Draws:
        return np.random.default_rng(seed)

    def product(self, matrix: Tensor, other: Tensor) -> Tensor:
        return matrix @ other

    def total(self, values: Tensor) -> float:
        return float(values.sum())

    def pseudoinverse(self, matrix: Tensor) -> Tensor:
        inverse: Tensor = torch.linalg.pinv(matrix, rtol=RANK_TOLERANCE)
        return inverse

    def orthonormal(self, square: Tensor) -> Tensor:
        """Its columns, each made orthogonal to those before it, and of length 1."""
        orthogonal, triangular = torch.linalg.qr(square)
        signed: Tensor = orthogonal * triangular.diagonal().sign()
        return signed

    def harmonic(self, number: int, count: int) -> list[Tensor]:
        """The cosines and the sines of `number` times `count` angles that part a half turn."""
        angles = torch.arange(count, dtype=torch.float64) * (torch.pi / count)
        return [(number * angles).cos(), (number * angles).sin()]


class _PortableAlgebra(Algebra):
    """No LAPACK and no C library: products are rounded one by one, and summed as trees."""

    def draws(self, seed: int) -> Draws:
        return _PortableDraws(seed)

    def product(self, matrix: Tensor, other: Tensor) -> Tensor:
        if other.ndim == 1:
            return torch.from_numpy(self.arithmetic.array_sum((matrix * other).numpy(), 1))
        columns = [self.product(matrix, column) for column in other.T]
        return torch.stack(columns, 1) if columns else matrix.new_zeros(len(matrix), 0)

    def total(self, values: Tensor) -> float:
        return float(self.arithmetic.array_sum(values.numpy()))

    def pseudoinverse(self, matrix: Tensor) -> Tensor:
        """With orthonormal bases Q and Z of its columns and rows, it is Z (Q'AZ)^-1 Q'."""
        columns = self._basis(matrix)
        reduced = self.product(columns.T, matrix)
        rows = self.orthonormal(reduced.T)
        lower, solved = self.product(reduced, rows), columns.T.clone()
        for row in range(len(lower)):  # it is triangular, since `rows` were made in order
            solved[row] /= lower[row, row]
            solved[row + 1 :] -= lower[row + 1 :, row, None] * solved[row]
        return self.product(solved.T, rows.T).T

    def orthonormal(self, square: Tensor) -> Tensor:
        basis = square[:, :0]
        for column in square.T:
            basis = self._extended(basis, column)
        return basis

    def harmonic(self, number: int, count: int) -> list[Tensor]:
        turns = [number * place / count for place in range(count)]
        waves = ([scalars.cos_pi(turn - shift) for turn in turns] for shift in (0, 0.5))
        return [torch.tensor(wave, dtype=torch.float64) for wave in waves]

    def _basis(self, matrix: Tensor) -> Tensor:
        """Gram-Schmidt, each time on the first of the columns of which the most is left."""
        basis, rest, least = matrix[:, :0], matrix, None
        for _ in range(min(matrix.shape)):
            squares = self.arithmetic.array_sum((rest * rest).numpy(), 0)
            longest = int(squares.argmax())
            least = least or squares[longest] * RANK_TOLERANCE * RANK_TOLERANCE
            if not squares[longest] > least:
                break
            basis = self._extended(basis, rest[:, longest])
            rest = rest - basis[:, -1:] * self.product(rest.T, basis[:, -1])
        return basis

    def _extended(self, basis: Tensor, vector: Tensor) -> Tensor:
        for _ in range(2):  # the second time removes what rounding left of the first
            vector = vector - self.product(basis, self.product(basis.T, vector))
        unit = vector * (1 / math.sqrt(self.total(vector * vector)))
        return torch.cat([basis, unit[:, None]], 1)


class _PortableDraws:
    """From `random.Random.random`, whose stream Python promises never to change."""

    def __init__(self, seed: int) -> None:
        self._next = random.Random(seed).random

    def choice(self, options: Sequence[float], shape: Shape, /) -> Floats:
        return np.array(options)[self.uniform(0, len(options), shape).astype(np.intp)]

    def uniform(self, low: float, high: float, shape: Shape, /) -> Floats:
        values = [low + (high - low) * self._next() for _ in range(math.prod(shape))]
        return np.array(values).reshape(shape)

    def standard_normal(self, shape: Shape, /) -> Floats:
        return np.array([self._normal() for _ in range(math.prod(shape))]).reshape(shape)

    def _normal(self) -> float:
        """Box and Muller's."""
        return math.sqrt(-2 * scalars.log(1 - self._next())) * scalars.cos_pi(2 * self._next())


def algebra_for(arithmetic: Arithmetic) -> Algebra:
    return _PortableAlgebra(arithmetic) if arithmetic.portable else Algebra(arithmetic)
