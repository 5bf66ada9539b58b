"""Stochastic rounding to a few bits, for state that is rounded again after every round.

Rounding to the nearest level would hold a slowly moving average at one level for good. Here a value
goes up with the chance that keeps its mean, and one that is on a level, such as zero, stays there.
Every operation is exact or correctly rounded, so all machines give the same bits.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.core import FormatError
from tdml.core.tensors import TensorSpec

Floats = NDArray[np.float32]

BLOCK_SIZE = 256
LARGEST = 2.0**60
"""A tensor with a larger value, or with one that is not finite, cannot be rounded."""

_CHUNK_BLOCKS = 256  # so that all the passes over a chunk find it in the cache
_LARGEST_BITS = int(np.float32(LARGEST).view(np.uint32))
_SHIFTS = np.arange(16, 22, dtype=np.int32)
_DIVISOR_LEVELS = 255


def dither(seed: int) -> NDArray[np.uint16]:
    """For each place in a chunk, a fraction of 2**16 that is added before rounding down.

    Each round needs a seed of its own, or the same places would always go up.
    """
    return _fractions() + np.uint16(seed % 2**16)


@dataclass(frozen=True)
class Signed:
    """Evenly spaced levels of either sign, which reach the largest magnitude in each block."""

    bits: int
    """4 or 8."""

    def specs(self, size: int) -> dict[str, TensorSpec]:
        blocks = _block_count(size)
        return {
            "levels": TensorSpec("uint8", (blocks, BLOCK_SIZE * self.bits // 8)),
            "scales": TensorSpec("bfloat16", (blocks,)),
        }

    def pack(self, values: Floats, dither: NDArray[np.uint16]) -> dict[str, Tensor] | None:
        zero, packed = 1 << self.bits - 1, _empty(self.specs(values.size))
        levels, scales = packed["levels"].numpy(), packed["scales"].view(torch.uint16).numpy()
        offsets = ((dither >> 4).astype(np.float32) + 0.5) / 2**12 + zero  # exact, and never whole
        for rows, blocks in _chunks(values):
            scratch = np.abs(blocks)
            largest = scratch.view(np.uint32).max(1)
            if largest.max() > _LARGEST_BITS:
                return None
            scales[rows] = ((largest.view(np.float32) / (zero - 1)).view(np.uint32) + 2**15) >> 16
            steps = _from_bfloat16(scales[rows])
            np.divide(blocks, np.where(steps > 0, steps, 1)[:, None], out=scratch)
            scratch += offsets[: len(blocks)]
            rounded = scratch.clip(1, 2 * zero - 1, out=scratch).astype(np.uint8)
            pairs = rounded.view("<u2")
            levels[rows] = rounded if self.bits == 8 else pairs | pairs >> 4
        return packed

    def unpack(self, packed: Mapping[str, Tensor], size: int) -> Floats:
        levels, steps = packed["levels"].numpy(), packed["scales"].float().numpy()
        if not ((steps >= 0) & (steps <= LARGEST)).all():
            raise FormatError("a scale is negative, too large or not a number")
        values = np.empty((len(levels), BLOCK_SIZE), np.float32)
        for rows in _rows(len(levels)):
            rounded = levels[rows]
            if self.bits == 4:
                pairs = rounded.astype("<u2")
                rounded = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
            values[rows] = (rounded - np.uint8(1 << self.bits - 1)).view(np.int8)
            values[rows] *= steps[rows, None]
        return values.reshape(-1)[:size]


@dataclass(frozen=True)
class Logarithmic:
    """A byte for each value that is not negative. One that is positive stays so.

    The levels are the floats whose last `shift` bits are zero: 4 to 128 for each power of two, as
    many as a block's range allows. Level 0 is zero, and level 1 is the block's `floor << shift`.
    A value more than 2**63 times below its block's largest is raised to that floor.
    """

    def specs(self, size: int) -> dict[str, TensorSpec]:
        blocks = _block_count(size)
        return {
            "levels": TensorSpec("uint8", (blocks, BLOCK_SIZE)),
            "floors": TensorSpec("int16", (blocks,)),
            "shifts": TensorSpec("uint8", (blocks,)),
        }

    def pack(self, values: Floats, dither: NDArray[np.uint16]) -> dict[str, Tensor] | None:
        packed, offsets = _empty(self.specs(values.size)), dither.astype(np.int32)
        levels, floors, shifts = (packed[key].numpy() for key in ("levels", "floors", "shifts"))
        for rows, blocks in _chunks(values):
            unsigned, bits = blocks.view(np.uint32), blocks.view(np.int32)
            if (largest := unsigned.max(1)).max() > _LARGEST_BITS:  # as a negative one is
                return None
            least = (unsigned - 1).min(1) + 1  # zero wraps around, and so is passed over
            floor, shift = _finest_levels(least.view(np.int32), largest.view(np.int32))
            floors[rows], shifts[rows] = floor, shift
            scratch = bits >> (shift - 16)[:, None]
            scratch += offsets[: len(blocks)]
            scratch >>= 16
            scratch -= (floor - 1)[:, None]
            scratch.clip(1, _DIVISOR_LEVELS, out=scratch)
            levels[rows] = np.minimum(scratch, bits, out=scratch)  # which restores the zeros
        return packed

    def unpack(self, packed: Mapping[str, Tensor], size: int) -> Floats:
        levels = packed["levels"].numpy()
        floors, shifts = (packed[key].int().numpy()[:, None] for key in ("floors", "shifts"))
        if not np.isin(shifts, _SHIFTS).all():
            raise FormatError("a shift is out of range")
        if ((floors < 1) | (floors > _LARGEST_BITS >> shifts)).any():
            raise FormatError("a floor is out of range")
        bits = np.empty(levels.shape, np.int32)
        for rows in _rows(len(levels)):
            chunk = bits[rows]
            chunk[:] = levels[rows]
            chunk += floors[rows] - 1
            chunk <<= shifts[rows]
            if not levels[rows].min():
                chunk *= levels[rows] > 0
        return bits.view(np.float32).reshape(-1)[:size]


Rounding = Signed | Logarithmic


def _finest_levels(
    least: NDArray[np.int32], largest: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each block's floor and shift, from the bits of its least and largest positive values."""
    finer = _SHIFTS[:-1, None]
    too_fine = -(-largest >> finer) - (least >> finer) >= _DIVISOR_LEVELS
    shift = _SHIFTS[too_fine.sum(0)]
    floor = np.maximum(least >> shift, -(-largest >> shift) - _DIVISOR_LEVELS + 1)
    return np.maximum(floor, 1), shift


@cache
def _fractions() -> NDArray[np.uint16]:
    """`RandomState`'s stream is frozen."""
    order = np.random.RandomState(0).permutation(_CHUNK_BLOCKS * BLOCK_SIZE)
    return order.astype(np.uint16).reshape(_CHUNK_BLOCKS, BLOCK_SIZE)


def _block_count(size: int) -> int:
    return -(-size // BLOCK_SIZE)


def _rows(blocks: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK_BLOCKS) for start in range(0, blocks, _CHUNK_BLOCKS))


def _chunks(values: Floats) -> Iterator[tuple[slice, Floats]]:
    """The last block is filled up with zeros."""
    for rows in _rows(_block_count(values.size)):
        chunk = values[rows.start * BLOCK_SIZE : rows.stop * BLOCK_SIZE]
        if padding := -chunk.size % BLOCK_SIZE:
            chunk = np.pad(chunk, (0, padding))
        yield rows, chunk.reshape(-1, BLOCK_SIZE)


def _empty(specs: Mapping[str, TensorSpec]) -> dict[str, Tensor]:
    return {key: torch.empty(spec.shape, dtype=spec.torch_dtype) for key, spec in specs.items()}


def _from_bfloat16(bits: NDArray[Any]) -> Floats:
    return (bits.astype(np.uint32) << 16).view(np.float32)
