"""Where a direct convolution reads and writes, as tables of pixels."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.support import Array, array
from tdml.arithmetic.portable.definition.windows import Axis


class Frame(NamedTuple):
    """An image within its padding."""

    pixels: int
    """With the padding."""
    row_starts: Array


class Sweep(NamedTuple):
    """Pixel `targets[i]` is a sum over j of tap `taps[j]` times pixel `starts[i] + offsets[j]`."""

    targets: Array
    starts: Array
    taps: Array
    offsets: Array


def pixels_of(x: Tensor) -> Array:
    """As (sample, pixel, channel)."""
    return array(x.movedim(1, -1), len(x), -1, x.shape[1])


@lru_cache(maxsize=64)
def forward_plan(axes: tuple[Axis, ...]) -> tuple[Frame, tuple[Sweep, ...]]:
    padded = [max(axis.extent, axis.padding + axis.size) for axis in axes]
    starts = _flat([np.arange(axis.windows) * axis.stride for axis in axes], padded)
    offsets = _flat([np.arange(axis.taps) * axis.dilation for axis in axes], padded)
    sweep = Sweep(np.arange(len(starts)), starts, np.arange(len(offsets)), offsets)
    return _frame([axis.size for axis in axes], [axis.padding for axis in axes], padded), (sweep,)


@lru_cache(maxsize=64)
def transposed_plan(axes: tuple[Axis, ...]) -> tuple[Frame, tuple[Sweep, ...]]:
    """A sweep for each remainder by the strides, of only the taps that reach such pixels."""
    before, padded, phases = [], [], []
    for axis in axes:
        margin = max((axis.span - 1) // axis.stride - axis.padding // axis.stride, 0)
        window, remainder = divmod(np.arange(axis.size) + axis.padding, axis.stride)
        back, reached = divmod(np.arange(axis.taps) * axis.dilation, axis.stride)
        before.append(margin)
        padded.append(margin + max(axis.windows, int(window[-1]) + 1))
        unreached = np.flatnonzero(~np.isin(remainder, reached))
        pixels = [*(np.flatnonzero(remainder == each) for each in np.unique(reached)), unreached]
        taps = [*(np.flatnonzero(reached == each) for each in np.unique(reached)), back[:0]]
        phases.append(
            [
                Sweep(own, window[own] + margin, used, -back[used])
                for own, used in zip(pixels, taps, strict=True)
                if len(own) or len(used)
            ]
        )
    sizes = [axis.size for axis in axes], padded, [axis.taps for axis in axes], padded
    sweeps = (
        Sweep(*map(_flat, zip(*each, strict=True), sizes)) for each in itertools.product(*phases)
    )
    return _frame([axis.windows for axis in axes], before, padded), tuple(sweeps)


def _frame(sizes: Sequence[int], before: Sequence[int], padded: Sequence[int]) -> Frame:
    rows = [np.arange(n) + start for n, start in zip((*sizes[:-1], 1), before, strict=True)]
    return Frame(math.prod(padded), _flat(rows, padded))


def _flat(coordinates: Sequence[Array], sizes: Sequence[int]) -> Array:
    """The flat place of each combination of one coordinate on every axis, in C order."""
    flat = np.zeros(1, np.int64)
    for along, size in zip(coordinates, sizes, strict=True):
        flat = (flat[:, None] * size + along).reshape(-1)
    return flat
