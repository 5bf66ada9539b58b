"""The four kinds of dropout."""

import math
from typing import Any

from torch import Tensor

from tdml.arithmetic.portable.definition import random
from tdml.arithmetic.portable.operators.base import Function
from tdml.arithmetic.portable.operators.basic import add, mul
from tdml.arithmetic.portable.random_stream import next_key
from tdml.arithmetic.portable.table import implements

_SATURATION = 1.7580993408473766
"""SELU's value at minus infinity, negated."""


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, key: int) -> Tensor:
        ctx.p, ctx.key = p, key
        return random.dropout(x, p, key)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return random.dropout(gradient, ctx.p, ctx.key), None, None


def _drops(x: Tensor, p: float, train: bool) -> bool:
    if not 0 <= p <= 1:
        raise ValueError(f"A dropout probability must be between 0 and 1, and is {p}.")
    if train and p and not x.is_floating_point():
        raise ValueError(f"Dropout takes floats, and is given {x.dtype}.")
    return bool(train and p)


def _per_channel(x: Tensor) -> list[int]:
    if x.ndim < 2:
        raise ValueError("Dropout of whole channels needs at least two dimensions.")
    return [*x.shape[:2], *[1] * (x.ndim - 2)]


@implements("dropout")
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return _Dropout.of(x, p, next_key()) if _drops(x, p, train) else x


@implements("feature_dropout")
def feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not _drops(x, p, train):
        return x
    return mul(x, random.dropout(x.new_ones(_per_channel(x)), p, next_key()))


@implements("alpha_dropout")
def alpha_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return _saturate(x, p, list(x.shape)) if _drops(x, p, train) else x


@implements("feature_alpha_dropout")
def feature_alpha_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return _saturate(x, p, _per_channel(x)) if _drops(x, p, train) else x


def _saturate(x: Tensor, p: float, shape: list[int]) -> Tensor:
    """It keeps a mean of 0 and a variance of 1. Python's square root is correctly rounded."""
    scale = 1 / math.sqrt((_SATURATION * _SATURATION * p + 1) * (1 - p)) if p < 1 else 0.0
    kept = random.chosen(shape, 1 - p, next_key(), x.device).to(x.dtype)
    return add(mul(x, kept * scale), (kept - 1).add_(p).mul_(_SATURATION * scale))
