"""Operators that change their first argument. No result depends on the order of writes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def guarded(call: Callable[..., Tensor], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Every argument is read as it was before the first write."""
    if not target.is_contiguous() and overlaps_itself(target):
        raise ValueError(
            "It changes a tensor in which several items share memory, as after expand or unfold. "
            "Call .clone() on that first."
        )
    storage = target.untyped_storage()
    named = {name: _apart(each, storage) for name, each in kwargs.items()}
    return call(target, *[_apart(each, storage) for each in args], **named)


def through(pure: Callable[..., Tensor], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The in-place form of any operator."""
    # The gradient may need the values that are about to be overwritten.
    before = target.clone() if torch.is_grad_enabled() else target
    return target.copy_(fitting(pure, before, *args, **kwargs))


def fitting(pure: Callable[..., Tensor], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """What the in-place form would leave in `target`, as a new tensor."""
    result = pure(target, *args, **kwargs)
    if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
        raise ValueError("Its result does not fit the tensor that it changes in place.")
    return result if result.dtype == target.dtype else result.to(target.dtype)


def _apart(argument: Any, storage: torch.UntypedStorage) -> Any:
    if isinstance(argument, list):
        return [_apart(each, storage) for each in argument]
    shared = isinstance(argument, Tensor) and argument.untyped_storage() is storage
    return argument.clone() if shared else argument


def overlaps_itself(x: Tensor) -> bool:
    extent = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= extent:
            return True
        extent += stride * (size - 1)
    return False
