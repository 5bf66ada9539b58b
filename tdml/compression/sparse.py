"""Keeps a layer's largest entries, at about seven bits each.

Positions are Elias-Fano coded, which comes within a bit an entry of their entropy and yet has a
size that is known in advance. An entry's value is its sign; a run of entries shares one magnitude.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.compression.base import Codec, Entries, Form, Lossy
from tdml.compression.dense import Quantised
from tdml.core import FormatError
from tdml.core.tensors import TensorSpec

DEFAULT_SHARE = 1 / 16
# Small layers cost little and matter much: they keep every entry, or more than their share.
MAX_DENSE_SIZE = 2048
MIN_KEPT = 1024

_RUN_SIZE = 32
_SAMPLE_STRIDE = 61  # a prime, so that the sample does not keep to a few columns


@dataclass(frozen=True)
class Sparse(Lossy):
    share: float = DEFAULT_SHARE
    max_gain: float = math.inf
    """The kept entries are enlarged to the norm of the whole, so that training is not slowed, but
    by no more than this."""
    arithmetic: Arithmetic = NATIVE

    def for_feedback(self, max_gain: float = 1) -> Codec:
        return replace(self, max_gain=max_gain)

    def _weight_form(self, spec: TensorSpec) -> Form:
        size = math.prod(spec.shape)
        if size <= MAX_DENSE_SIZE:
            return Quantised()
        capacity = max(MIN_KEPT, math.ceil(self.share * size))
        return _Largest(size, capacity, self.max_gain, self.arithmetic)


@dataclass(frozen=True)
class _Largest(Form):
    """Bit planes: the signs, each low bit of the positions, then their high bits in unary."""

    size: int
    capacity: int
    max_gain: float
    arithmetic: Arithmetic

    @property
    def _low_bits(self) -> int:
        return (self.size // self.capacity).bit_length() - 1

    @property
    def _low_dtype(self) -> type[np.integer[Any]]:
        return np.uint8 if self._low_bits <= 8 else np.intp

    @property
    def _plane_bits(self) -> int:
        return self.capacity * (1 + self._low_bits)

    @property
    def _total_bits(self) -> int:
        return self._plane_bits + self.capacity + ((self.size - 1) >> self._low_bits)

    @property
    def _runs(self) -> int:
        return -(-self.capacity // _RUN_SIZE)

    def specs(self, name: str, spec: TensorSpec) -> dict[str, TensorSpec]:
        return {
            name: TensorSpec("uint8", (-(-self._total_bits // 8),)),
            f"{name}.scales": TensorSpec("bfloat16", (self._runs,)),
        }

    def pack(self, name: str, delta: Tensor) -> dict[str, Tensor]:
        values = delta.to("cpu", torch.float32).reshape(-1).numpy()
        squares = self.arithmetic.sum_of_squares(values)
        finite = math.isfinite(squares)
        positions = _largest_positions(values, self.capacity) if finite else np.zeros(1, np.intp)
        kept, count = values[positions], len(positions)
        scales = self._scales(np.abs(kept), squares) if finite else np.full(self._runs, np.nan)
        bits = np.zeros(self._total_bits, np.uint8)
        planes = bits[: self._plane_bits].reshape(-1, self.capacity)
        planes[0, :count] = kept < 0
        low = positions.astype(self._low_dtype)
        for bit in range(self._low_bits):
            planes[1 + bit, :count] = (low >> bit) & 1
        bits[self._plane_bits + (positions >> self._low_bits) + np.arange(count)] = 1
        return {
            name: torch.from_numpy(np.packbits(bits)),
            f"{name}.scales": torch.from_numpy(scales).float().to(torch.bfloat16),
        }

    def unpack(self, name: str, encoded: Mapping[str, Tensor], spec: TensorSpec) -> Tensor:
        positions, kept = self.entries(name, encoded)
        values = np.zeros(self.size, np.float32)
        values[positions] = kept
        return torch.from_numpy(values)

    def entries(self, name: str, encoded: Mapping[str, Tensor]) -> Entries:
        bits = np.unpackbits(encoded[name].cpu().numpy())
        marks = np.flatnonzero(bits[self._plane_bits :].view(bool))
        count = len(marks)
        if count > self.capacity:
            raise FormatError(f"{name} lists {count} entries; it may keep {self.capacity}.")
        planes = bits[: self._plane_bits].reshape(-1, self.capacity)[:, :count]
        low: NDArray[Any] = np.zeros(count, self._low_dtype)
        for plane in planes[:0:-1]:
            low += low + plane
        positions = (marks - np.arange(count)) << self._low_bits | low
        if (positions[1:] <= positions[:-1]).any():
            raise FormatError(f"{name} lists its entries out of order, or one of them twice.")
        if count and positions[-1] >= self.size:
            raise FormatError(f"{name} lists entry {positions[-1]}, but has only {self.size}.")
        magnitudes = encoded[f"{name}.scales"].cpu().float().numpy().repeat(_RUN_SIZE)[:count]
        signs = planes[0].astype(np.uint32) << 31
        return positions, (magnitudes.view(np.uint32) ^ signs).view(np.float32)

    def _scales(self, magnitudes: NDArray[np.float32], squares: float) -> NDArray[np.float64]:
        runs = np.arange(len(magnitudes)) // _RUN_SIZE
        counts = (len(magnitudes) - _RUN_SIZE * np.arange(self._runs)).clip(0, _RUN_SIZE)
        sums = np.bincount(runs, magnitudes, self._runs)
        scales: NDArray[np.float64] = sums / np.maximum(counts, 1)
        kept_squares = float(self.arithmetic.array_sum(np.square(scales) * counts))
        if self.max_gain > 1 and kept_squares:
            scales *= min(math.sqrt(squares / kept_squares), self.max_gain)
        return scales


def _largest_positions(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Ascending. Ties go to the lower position, and zeros are left out: a sign cannot say zero.

    A sample suggests a bound that a few more than `count` reach. It saves time and decides nothing.
    """
    sample = np.abs(values[::_SAMPLE_STRIDE])
    rank = math.ceil(1.1 * count / _SAMPLE_STRIDE) + 16
    if 2 * rank < len(sample) and (bound := np.partition(sample, -rank)[-rank]):
        candidates = np.flatnonzero((values >= bound) | (values <= -bound))
        if len(candidates) >= count:
            return candidates[_select(np.abs(values[candidates]), count)]
    return _select(np.abs(values), count)


def _select(magnitudes: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    if np.count_nonzero(magnitudes) <= count:
        return np.flatnonzero(magnitudes)
    threshold = np.partition(magnitudes, -count)[-count]
    kept = magnitudes > threshold
    ties = np.flatnonzero(magnitudes == threshold)
    kept[ties[: count - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)
