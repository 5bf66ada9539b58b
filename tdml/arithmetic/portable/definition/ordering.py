"""The order of values. Zeros of either sign are equal, and every NaN is above everything else."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.dtypes import bits_of
from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel


def _mirrored(bits: Tensor) -> Tensor:
    """Turns sign and magnitude into two's complement, less one if negative, and back again."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def keys_of(x: Tensor, descending: bool = False) -> Tensor:
    """Integers that ascend as `x` does. Devices differ in how they sort floats, but not these."""
    x = x.detach()
    if x.is_floating_point():
        bits = bits_of(x + 0.0)
        x = _mirrored(bits).masked_fill_(x.isnan(), torch.iinfo(bits.dtype).max)
    elif x.dtype == torch.bool:
        x = x.to(torch.uint8)
    return ~x if descending else x


def values_of(keys: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo an ascending `keys_of`."""
    return _mirrored(keys).view(dtype) if dtype.is_floating_point else keys.to(dtype)


def _examples() -> Iterator[tuple[Any, ...]]:
    ties = noise(9, 70, scale=0.6).round()
    for x in (ties, ties.T, edge_values().repeat(2, 3), -edge_values()[None].repeat(2, 3)):
        yield x, 1, True
        yield x, 1, False


@kernel(_examples, "2738b29a74128626")
def first_extreme(x: Tensor, dim: int, largest: bool) -> Tensor:
    """The index of the first NaN, or else of the first largest or least value. `dim` stays."""
    x = x.to(torch.uint8) if x.dtype == torch.bool else x
    return x.argmax(dim, True) if largest else x.argmin(dim, True)


def _rank_examples() -> Iterator[tuple[Any, ...]]:
    for x, dim, descending in _examples():
        yield x, dim, descending, x.shape[dim] if descending else 2


@kernel(_rank_examples, "7321035d6aa0289e")
def ranked(x: Tensor, dim: int, descending: bool, count: int) -> Tensor:
    """The first `count` indices of a stable sort."""
    keys, size = keys_of(x, descending), x.shape[dim]
    if keys.itemsize == 8 or 4 * count > size or size >= 2**32:
        return keys.sort(dim=dim, stable=True).indices.narrow(dim, 0, count).contiguous()
    # With its index in the low bits, no key ties with another.
    unique = (keys.movedim(dim, -1).long() << 32) + torch.arange(size, device=x.device)
    return unique.topk(count, largest=False).indices.movedim(-1, dim).contiguous()
