"""Random numbers. Each is a function of a key and of its place, so any machine can draw it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import functions
from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel

FIRST_FACTOR, SECOND_FACTOR = 0x7FEB352D, 0x846CA68B - 2**32
MOST_WORDS = 2**31 - 1
_KEYS = (0, 0x5DEECE66DFFFFFF0)


def key_halves(key: int) -> tuple[int, int]:
    """Its low and its high 32 bits, as signed numbers."""
    return (key + 2**31) % 2**32 - 2**31, ((key >> 32) + 2**31) % 2**32 - 2**31


def _word_examples() -> Iterator[tuple[Any, ...]]:
    for key in _KEYS:
        yield torch.empty(0), 300, key


@kernel(_word_examples, "ca10bdbdf40d6e60")
def random_words(place: Tensor, count: int, key: int) -> Tensor:
    """So many int32 values, on the device of `place`."""
    if count > MOST_WORDS:
        raise NotPortableError(f"It draws {count} random words, and the most is {MOST_WORDS}.")
    low, high = key_halves(key)
    x = torch.arange(count, dtype=torch.int32, device=place.device).add_(low).mul_(FIRST_FACTOR)
    x = _folded(x, 16).bitwise_xor_(high).mul_(SECOND_FACTOR)
    return _folded(_folded(x, 15).mul_(FIRST_FACTOR), 16)


def _folded(x: Tensor, shift: int) -> Tensor:
    return x.bitwise_xor_((x >> shift).bitwise_and_(2 ** (32 - shift) - 1))


def words(shape: Sequence[int], key: int, device: torch.device | None) -> Tensor:
    return random_words(torch.empty(0, device=device), math.prod(shape), key).view(tuple(shape))


def word_limit(probability: float) -> int:
    """A word is below it with this probability. It is 2**31, and so no int32, for certainty."""
    return int(probability * 2**32) - 2**31


def chosen(shape: Sequence[int], probability: float, key: int, device: torch.device) -> Tensor:
    """Booleans, each true with this probability."""
    limit = word_limit(probability)
    if limit >= 2**31:
        return torch.ones(tuple(shape), dtype=torch.bool, device=device)
    return words(shape, key, device) < limit


def dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _dropout_examples() -> Iterator[tuple[Any, ...]]:
    for p, key in zip((0.1, 0.6), _KEYS, strict=True):
        yield noise(5, 61).T, p, key
        yield edge_values().repeat(3), p, key


@kernel(_dropout_examples, "4f838cbc8c493c4b")
def dropout(x: Tensor, p: float, key: int) -> Tensor:
    """It is its own gradient, so no mask is kept."""
    return chosen(x.shape, 1 - p, key, x.device).to(x.dtype).mul_(dropout_scale(p)).mul_(x)


def unit(drawn: Tensor) -> Tensor:
    """Words as float32 multiples of 2**-24 in [0, 1)."""
    return (drawn >> 8).add_(2**23).float().mul_(2.0**-24)


def open_unit(drawn: Tensor) -> Tensor:
    """Words as float64 odd multiples of 2**-33 in (0, 1)."""
    return drawn.double().add_(2**31 + 0.5).mul_(2.0**-32)


def normal(first: Tensor, second: Tensor) -> Tensor:
    """Two words as one float32, by the Box-Muller transform."""
    radius = functions.sqrt(functions.log(open_unit(first).float()).mul_(-2).add_(0.0))
    return radius.mul_(functions.sin_pi(open_unit(second).mul_(2)).float())


def long_words(first: Tensor, second: Tensor) -> Tensor:
    """Two words as one int64."""
    return (first.long() << 32).bitwise_or_(second.long() & 0xFFFFFFFF)
