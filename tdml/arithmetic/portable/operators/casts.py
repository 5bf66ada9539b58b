"""Changes of dtype, and copies of one tensor or number into another."""

from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.casts import to_whole
from tdml.arithmetic.portable.dtypes import as_number
from tdml.arithmetic.portable.operators.basic import Operand, broadcast
from tdml.arithmetic.portable.table import implements


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype is dtype:
        return x
    if x.is_floating_point() and not dtype.is_floating_point and dtype is not torch.bool:
        return to_whole(x.detach(), dtype)
    return x.to(dtype)


@implements("to.dtype to.dtype_layout")
def to(
    x: Tensor,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: torch.memory_format | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """A stage has one device, so nothing moves."""
    result = cast(x, dtype or x.dtype)
    if memory_format is None:
        return x.clone() if copy and result is x else result
    return result.to(result.dtype, copy=copy and result is x, memory_format=memory_format)


@implements("to.device")
def to_device(x: Tensor, device: torch.device, *args: Any, **kwargs: Any) -> Tensor:
    return to(x, *args, **kwargs)


@implements("to.other type_as")
def to_other(x: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return to(x, other.dtype, *args, **kwargs)


@implements("_to_copy")
def to_copy(x: Tensor, **options: Any) -> Tensor:
    return to(x, copy=True, **options)


@implements("copy_")
def copy_(target: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor):
        return target.fill_(as_number(src, target.dtype))
    return target.copy_(broadcast(cast(src, target.dtype), target.shape))


@implements("copy")
def copy(x: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    return copy_(x.clone(), src)


@implements("fill_")
def fill_(target: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise ValueError(f"It fills with one value, and is given the shape {tuple(value.shape)}.")
    return copy_(target, value)


@implements("fill")
def fill(x: Tensor, value: Operand) -> Tensor:
    return fill_(x.clone(), value)


@implements("zero_")
def zero_(target: Tensor) -> Tensor:
    return target.zero_()


@implements("zero")
def zero(x: Tensor) -> Tensor:
    return x.clone().zero_()
