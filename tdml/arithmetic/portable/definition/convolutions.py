"""Convolutions as exact products. Operands are rounded before they are cut into windows.

A convolution takes an *image* to a *map*, which has a value for each window of the image and each
filter. The transposed convolution takes a map to an image. Each is the other's gradient.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.products import (
    finish,
    magnitude_bits,
    quantise,
    whole_product,
)
from tdml.arithmetic.portable.definition.windows import Axis
from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import kernel

_CHUNK_VALUES = 2**18
_DEVICE_CHUNK_VALUES = 2**24


class Geometry(NamedTuple):
    axes: tuple[Axis, ...]
    channels: int
    filters: int
    groups: int

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.filters, self.channels // self.groups, *(axis.taps for axis in self.axes)

    def image_shape(self, samples: int) -> tuple[int, ...]:
        return samples, self.channels, *(axis.size for axis in self.axes)

    def map_shape(self, samples: int) -> tuple[int, ...]:
        return samples, self.filters, *(axis.windows for axis in self.axes)


def examples_of(geometries: Sequence[Geometry], operands: str) -> Iterator[tuple[Any, ...]]:
    """For the kernel whose operands are "image weight", "map weight" or "image map"."""
    for geometry, bits in itertools.product(geometries, (14, 20)):
        image, map_ = noise(*geometry.image_shape(3)), noise(*geometry.map_shape(3), seed=1)
        weight = noise(*geometry.weight_shape, seed=2)
        for each in (image, map_):
            each[0].mul_(1e-36)
            each[2, 0].view(-1)[0] = math.inf if bits == 20 else 3.0
        if operands == "image map":
            yield image, map_, geometry, bits
        elif operands == "image weight":
            yield image, weight, noise(geometry.filters), geometry, bits
        else:
            yield map_, weight, noise(geometry.channels), geometry, bits


_GEOMETRIES = (
    Geometry((Axis(6, 3, 3, 2, 1, 1), Axis(5, 5, 2, 1, 1, 2)), channels=6, filters=10, groups=2),
    Geometry((Axis(9, 9, 3, 1, 1, 1),), channels=5, filters=5, groups=5),
)


def hard_examples(operands: str) -> Iterator[tuple[Any, ...]]:
    """For backends: wide and narrow results, and the largest whole numbers in long sums."""
    wide = Geometry((Axis(7, 4, 3, 2, 1, 1), Axis(9, 9, 3, 1, 1, 1)), 35, 37, groups=1)
    yield from examples_of([wide, wide._replace(channels=8, filters=70, groups=2)], operands)
    for first, second, *rest in examples_of([wide], operands):
        yield first.fill_(1 - 2**-24), second.fill_(2**-24 - 1), *rest


@kernel(lambda: examples_of(_GEOMETRIES, "image weight"), "0ec2d5771db913e7")
def convolve(
    image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, bits: int
) -> Tensor:
    """There is one step for each sample and group of the image, and one for each filter."""
    groups, rank = geometry.groups, len(geometry.axes)
    if not len(image):
        return image.new_zeros(geometry.map_shape(0))
    magnitude = magnitude_bits(bits, weight[0].numel())
    whole, step = quantise(_grouped(image, groups), list(range(2, rank + 3)), magnitude)
    filters, filter_step = quantise(weight.movedim(1, -1).flatten(1), 1, magnitude)
    filters = filters.unflatten(0, (groups, -1)).mT
    windows = _windows(whole, geometry)
    sums = whole.new_empty((*windows.shape[: rank + 2], filters.shape[-1]))
    for chunk in _chunks(windows, rank):
        part = whole_product(
            windows[chunk].reshape(groups, -1, filters.shape[1]), filters, magnitude
        )
        sums[chunk] = part.reshape(sums[chunk].shape)
    return _finished(sums, step, filter_step, bias)


@kernel(lambda: examples_of(_GEOMETRIES, "map weight"), "c2a1f11958521698")
def convolve_transposed(
    map_: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, bits: int
) -> Tensor:
    """There is one step for each sample and group of the map, and one for each image channel."""
    groups, axes = geometry.groups, geometry.axes
    if not len(map_):
        return map_.new_zeros(geometry.image_shape(0))
    magnitude = magnitude_bits(bits, geometry.filters // groups * geometry.taps)
    whole, step = quantise(_grouped(map_, groups), list(range(2, len(axes) + 3)), magnitude)
    by_tap = weight.flatten(2).unflatten(0, (groups, -1)).permute(3, 0, 1, 2)
    filters, channel_step = quantise(by_tap, [0, 2], magnitude)
    filters, rows = filters.contiguous(), whole.flatten(1, -2)
    sizes = (max(axis.extent, axis.padding + axis.size) for axis in axes)
    sums = whole.new_zeros((groups, len(map_), *sizes, weight.shape[1]))
    places = itertools.product(*([axis.of_tap(tap) for tap in range(axis.taps)] for axis in axes))
    for place, of_tap in zip(places, filters, strict=True):
        part = rows * of_tap if rows.shape[-1] == 1 else whole_product(rows, of_tap, magnitude)
        sums[:, :, *place].add_(part.reshape(*whole.shape[:-1], -1))
    inside = (slice(axis.padding, axis.padding + axis.size) for axis in axes)
    return _finished(sums[:, :, *inside], step, channel_step, bias)


@kernel(lambda: examples_of(_GEOMETRIES, "image map"), "3e835c6ff0fbff40")
def weight_gradient(image: Tensor, map_: Tensor, geometry: Geometry, bits: int) -> Tensor:
    """There is one step for each channel of the image, and one for each of the map."""
    groups, rank = geometry.groups, len(geometry.axes)
    if not len(image):
        return image.new_zeros(geometry.weight_shape)
    magnitude, dims = magnitude_bits(bits, map_[:, 0].numel()), list(range(1, rank + 2))
    whole, channel_step = quantise(_grouped(image, groups), dims, magnitude)
    whole_map, filter_step = quantise(_grouped(map_, groups), dims, magnitude)
    windows = _windows(whole, geometry)
    filters, channels, *taps = geometry.weight_shape
    sums = whole.new_zeros((groups, filters // groups, geometry.taps * channels))
    for chunk in _chunks(windows, rank):
        rows = windows[chunk].reshape(groups, -1, sums.shape[-1])
        sums.add_(whole_product(whole_map[chunk].flatten(1, -2).mT, rows, magnitude))
    sums = sums.unflatten(-1, (-1, channels))
    steps = filter_step.reshape(groups, -1, 1, 1), channel_step.reshape(groups, 1, 1, -1)
    return finish(sums, *steps, None).reshape(filters, *taps, channels).movedim(-1, 1)


def _grouped(x: Tensor, groups: int) -> Tensor:
    """As (group, sample, *place, channel in the group)."""
    return torch.unflatten(x, 1, (groups, -1)).movedim((1, 2), (0, -1)).contiguous()


def _finished(sums: Tensor, step: Tensor, channel_step: Tensor, bias: Tensor | None) -> Tensor:
    """Undo `_grouped`, with the channels left last in memory."""
    shape = (len(sums), *[1] * (sums.ndim - 2), -1)
    bias = None if bias is None else bias.reshape(shape)
    result = finish(sums, step, channel_step.reshape(shape), bias)
    return result.movedim(0, -2).flatten(-2).contiguous().movedim(-1, 1)


def _windows(whole: Tensor, geometry: Geometry) -> Tensor:
    """A view of the padded image, as (group, sample, *window, *tap, channel in the group)."""
    pads = [0, 0]
    for axis in reversed(geometry.axes):
        pads += [axis.padding, max(axis.extent - axis.padding - axis.size, 0)]
    windows = torch.constant_pad_nd(whole, pads) if any(pads) else whole
    for dim, axis in enumerate(geometry.axes, 2):
        windows = windows.narrow(dim, 0, axis.extent).unfold(dim, axis.span, axis.stride)
        windows = windows[..., :: axis.dilation]
    return windows.movedim(len(geometry.axes) + 2, -1)


def _chunks(windows: Tensor, rank: int) -> Iterator[tuple[slice, ...]]:
    """Parts that are small enough to copy, or single windows. No bit depends on their size."""
    budget = _CHUNK_VALUES if windows.is_cpu else _DEVICE_CHUNK_VALUES
    values, cuts = windows.numel(), []
    for size in windows.shape[1 : rank + 2]:
        values //= size
        length = size if windows.is_meta else max(budget // values, 1)
        cuts.append([slice(start, start + length) for start in range(0, size, length)])
    return itertools.product([slice(None)], *cuts)
