"""Powers."""

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import activations, functions, wide_functions
from tdml.arithmetic.portable.dtypes import common_dtype
from tdml.arithmetic.portable.operators.base import pointwise
from tdml.arithmetic.portable.operators.basic import Operand, promoted
from tdml.arithmetic.portable.operators.functions import binary, rsqrt, sqrt
from tdml.arithmetic.portable.table import implements

MOST_FACTORS = 8
"""A higher power than this is not a repeated product, whose error grows with each factor."""


@implements("pow")
def power(base: Operand, exponent: Operand) -> Tensor:
    dtype = common_dtype(base, exponent)
    if not dtype.is_floating_point:
        return _whole_power(base, exponent)
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor):
        if abs(exponent) == 0.5:
            return sqrt(base) if exponent > 0 else rsqrt(base)
        if abs(exponent) <= MOST_FACTORS and exponent == int(exponent):
            return pointwise(base.to(dtype), _product, _product_backward, int(exponent))
    return binary(base, exponent, wide_functions.power, _by_base, _by_exponent)


@implements("square")
def square(x: Tensor) -> Tensor:
    return power(x, 2)


def _whole_power(base: Operand, exponent: Operand) -> Tensor:
    if not isinstance(exponent, Tensor) and exponent < 0:
        raise ValueError("Whole numbers have no negative powers. Call .float() on them first.")
    a, b = promoted(base, exponent)
    return torch.pow(a.long(), b.long()).to(a.dtype)


def _product(x: Tensor, n: int) -> Tensor:
    if n < 0:
        return _product(x, -n).reciprocal_()
    if n < 2:
        return x.clone() if n else torch.ones_like(x)
    y = x * x if n == 2 else activations.cube(x)
    for _ in range(3, n):
        y.mul_(x)
    return y


def _product_backward(gradient: Tensor, x: Tensor, n: int) -> Tensor:
    if n == 2:
        return activations.square_backward(gradient, x)
    if n == 3:
        return activations.cube_backward(gradient, x)
    return _product(x, n - 1).mul_(n).mul_(gradient) if n else torch.zeros_like(x)


def _by_base(base: Tensor, exponent: Tensor) -> Tensor:
    return wide_functions.power(base, exponent - 1).mul_(exponent).masked_fill_(exponent == 0, 0)


def _by_exponent(base: Tensor, exponent: Tensor) -> Tensor:
    slope = wide_functions.power(base, exponent).mul_(functions.log(base))
    return slope.masked_fill_((base == 0) & (exponent >= 0), 0)
