"""A member's secret draws. None comes from PyTorch's generator, which the job seeds."""

import math
import os
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

GRID_BITS = 8
"""A noised value is rounded to about this many bits below the noise's standard deviation."""
_BLOCK = 2**16
_GAPS = 1024


class SecretRandom:
    """Draws from the operating system's generator. Only a test has reason to give another."""

    def __init__(self, random_bytes: Callable[[int], bytes] = os.urandom) -> None:
        self._bytes = random_bytes

    def seeds(self, count: int) -> list[int]:
        """Of 63 bits each."""
        seeds: list[int] = (self._words(count) & (2**63 - 1)).tolist()
        return seeds

    def sample(self, rows: int, rate: float) -> list[int]:
        """Poisson sampling: in order, the numbers of the rows that were each drawn at `rate`."""
        if rate >= 1:
            return list(range(rows))
        drawn: list[int] = []
        last = -1.0
        while last < rows:  # by the gaps between them, so that a step's cost follows its batch
            gaps = np.floor(np.log(_uniform(self._words(_GAPS))) / math.log1p(-rate))
            numbers = last + np.cumsum(gaps + 1)
            drawn += numbers[numbers < rows].astype(np.int64).tolist()
            last = numbers[-1]
        return drawn

    def add_noise(self, values: Tensor, deviation: float) -> None:
        """Add Gaussian noise, in place, to a contiguous tensor of float64.

        Floating-point noise can take only some values, so the low bits of a plain sum tell what
        it was added to (Mironov, 2012). The sum is therefore rounded to a grid that depends on
        `deviation` alone, and that is far coarser than the noise's own values.
        """
        grid = 2.0 ** (math.floor(math.log2(deviation)) - GRID_BITS)
        for block in values.view(-1).split(_BLOCK):
            block.add_(self._normal(len(block)).to(block.device), alpha=deviation)
            block.div_(grid).round_().mul_(grid).add_(0.0)  # which turns -0 into 0

    def _normal(self, count: int) -> Tensor:
        """By the inverse of the lower half's distribution, where doubles resolve the tail."""
        words = self._words(count)
        lower: Tensor = torch.special.ndtri(torch.from_numpy(_uniform(words) / 2))
        return lower.mul_(torch.from_numpy((words & 1) * 2.0 - 1))

    def _words(self, count: int) -> NDArray[np.int64]:
        return np.frombuffer(self._bytes(8 * count), dtype="<i8")


def noised_count(rows: int, deviation: float, random: SecretRandom | None = None) -> int:
    """A row count that can be released. It is at least 1."""
    count = torch.tensor([rows], dtype=torch.float64)
    (random or SecretRandom()).add_noise(count, deviation)
    return max(1, round(float(count)))


def _uniform(words: NDArray[np.int64]) -> NDArray[np.float64]:
    """Above 0 and at most 1, from all but each word's lowest bit."""
    return (((words >> 1) & (2**63 - 1)) + 0.5) * 2.0**-63
