"""Random words, and dropout in one pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.backends.fused.scalar import F32, ZERO
from tdml.arithmetic.portable.backends.fused.support import (
    Array,
    are_float32,
    array,
    compiled,
    in_parallel,
    inlined,
)
from tdml.arithmetic.portable.definition import random

_FIRST, _SECOND = np.uint32(random.FIRST_FACTOR), np.uint32(random.SECOND_FACTOR % 2**32)


@inlined
def word(place: int, low: int, high: int) -> np.int32:
    """numba widens every result to 64 bits. Narrowed at once, the lanes stay 32 bits wide."""
    x = np.uint32(np.uint32(place + low) * _FIRST)
    x = np.uint32(np.uint32(x ^ np.uint32(x >> 16) ^ np.uint32(high)) * _SECOND)
    x = np.uint32(np.uint32(x ^ np.uint32(x >> 15)) * _FIRST)
    return np.int32(x ^ np.uint32(x >> 16))


@compiled
def _words(out: Array, low: int, high: int, start: int, stop: int) -> None:
    part = out[start:stop]
    for i in range(len(part)):
        part[i] = word(start + i, low, high)


@random.random_words.backend("fused")
def random_words(place: Tensor, count: int, key: int) -> Any:
    if count > random.MOST_WORDS:
        return NotImplemented
    result = torch.empty(count, dtype=torch.int32)
    in_parallel(_words, count, count, array(result), *random.key_halves(key))
    return result


@compiled
def _dropout(
    x: Array, out: Array, limit: np.int32, scale: F32, low: int, high: int, start: int, stop: int
) -> None:
    values, part = x[start:stop], out[start:stop]
    for i in range(len(part)):
        part[i] = (scale if word(start + i, low, high) < limit else ZERO) * values[i]


@random.dropout.backend("fused")
def dropout(x: Tensor, p: float, key: int) -> Any:
    limit, count = random.word_limit(1 - p), x.numel()
    if not are_float32(x) or count > random.MOST_WORDS or not -(2**31) <= limit < 2**31:
        return NotImplemented
    result = torch.empty(x.shape, dtype=torch.float32)
    settings = np.int32(limit), F32(random.dropout_scale(p)), *random.key_halves(key)
    in_parallel(_dropout, count, count, array(x, count), array(result, count), *settings)
    return result
