"""Comparisons, tests of single values, logic, and operations on bits. None has a gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tdml.arithmetic.portable.dtypes import as_number, bits_of, common_dtype
from tdml.arithmetic.portable.operators.basic import Operand, as_floats, promoted
from tdml.arithmetic.portable.table import exact, implements

exact("""
    isfinite isinf isnan isneginf isposinf bitwise_not
    logical_and logical_not logical_or logical_xor
""")


def _compare(relation: Callable[..., Tensor], a: Tensor, other: Operand) -> Tensor:
    if isinstance(other, Tensor):
        return relation(*promoted(a.detach(), other.detach()))
    dtype = common_dtype(a, other)
    if not dtype.is_floating_point and as_number(other, dtype) != other:
        dtype = torch.int64  # releases of PyTorch differ in whether the number wraps around
    return relation(a.detach().to(dtype), as_number(other, dtype))


@implements("eq")
def equal(a: Tensor, other: Operand) -> Tensor:
    return _compare(torch.eq, a, other)


def _on_bits(operation: Callable[..., Tensor], a: Operand, other: Operand) -> Tensor:
    return operation(*promoted(a, other))


def _shift_left(x: Tensor, count: Tensor) -> Tensor:
    outside = _is_outside(count)
    return (x << count.masked_fill(outside, 0)).masked_fill_(outside, 0)


def _shift_right(x: Tensor, count: Tensor) -> Tensor:
    outside = _is_outside(count)
    return torch.where(outside, -(x < 0).to(x.dtype), x >> count.masked_fill(outside, 0))


def _is_outside(count: Tensor) -> Tensor:
    """Such a count shifts every bit out."""
    return (count < 0) | (count >= 8 * count.element_size())


for _names, _function in {
    "ne not_equal": partial(_compare, torch.ne),
    "lt less": partial(_compare, torch.lt),
    "le less_equal": partial(_compare, torch.le),
    "gt greater": partial(_compare, torch.gt),
    "ge greater_equal": partial(_compare, torch.ge),
    "bitwise_and __and__": partial(_on_bits, torch.bitwise_and),
    "bitwise_or __or__": partial(_on_bits, torch.bitwise_or),
    "bitwise_xor __xor__": partial(_on_bits, torch.bitwise_xor),
    "bitwise_left_shift __lshift__": partial(_on_bits, _shift_left),
    "bitwise_right_shift __rshift__": partial(_on_bits, _shift_right),
}.items():
    implements(_names)(_function)


@implements("signbit")
def signbit(x: Tensor) -> Tensor:
    """False for NaN, whose sign differs between machines."""
    if not common_dtype(x).is_floating_point:
        return x < 0
    return (bits_of(x) < 0) & ~x.isnan()


@implements("isclose")
def isclose(
    a: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    a, b = as_floats(a.detach(), other.detach())
    gap = (a - b).abs_()
    close = (a == b) | (gap.isfinite() & (gap <= (b * rtol).abs_().add_(atol)))
    return close | (a.isnan() & b.isnan()) if equal_nan else close


@implements("isin")
def isin(
    elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """It never assumes that they are unique: if they were not, the result would be arbitrary."""
    values, candidates = (x.detach() for x in promoted(elements, test_elements))
    if values.is_meta:
        return torch.empty_like(values, dtype=torch.bool)
    if values.is_floating_point():  # a sort may tell -0 from +0
        values, candidates = values + 0.0, candidates + 0.0
    return torch.isin(values, candidates[~candidates.isnan()], invert=invert)
