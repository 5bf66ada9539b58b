"""Inputs for known-answer tests, which are the same on every machine, and digests of results."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.dtypes import with_plain_nans
from tdml.core import digest_of
from tdml.core.tensors import pack

Examples = Callable[[], Iterable[tuple[Any, ...]]]
"""Gives fresh arguments for some calls of a kernel."""

_EDGES = (0.0, 1.0, 0.5, 1e-45, 1e-40, 1.1754944e-38, 1e-20, 87.5, 1e10, 3.4028235e38, math.inf)


def noise(*shape: int, seed: int = 0, scale: float = 1.0) -> Tensor:
    """Values in [-scale, scale) that use every bit of a float32."""
    prime, index = 2**31 - 1, torch.arange(math.prod(shape)) + seed * 7919 + 1
    mixed = (index * 1_103_515_245 % prime) * (index * 48_271 % prime) % prime
    return (mixed - 2**30).float().mul_(2.0**-30).mul_(scale).view(shape)


def edge_values() -> Tensor:
    """Zeros, denormals, huge values and infinities, of either sign, and NaN."""
    return torch.tensor([*_EDGES, *(-value for value in _EDGES), math.nan])


def on_device(
    examples: Iterable[tuple[Any, ...]], device: torch.device
) -> Iterator[tuple[Any, ...]]:
    for args in examples:
        yield tuple(each.to(device) if isinstance(each, Tensor) else each for each in args)


def answer_of(function: Callable[..., Any], examples: Iterable[tuple[Any, ...]]) -> str:
    """A digest of its results, and of its arguments afterwards, since it may change those."""
    tensors: list[Tensor] = []
    for args in examples:
        result = function(*args)
        found = (*(result if isinstance(result, tuple | list) else [result]), *args)
        tensors += [with_plain_nans(each) for each in found if isinstance(each, Tensor)]
    return digest_of(pack({str(number): each for number, each in enumerate(tensors)}))[:16]
