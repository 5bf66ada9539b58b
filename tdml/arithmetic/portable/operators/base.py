"""What every portable operator is written with."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.dtypes import unsupported
from tdml.core.torch_internals import base_of


class Function(torch.autograd.Function):
    """PyTorch's own gradient formulas fuse operations, and change from release to release."""

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls):
            cls.forward = staticmethod(_without_views(cls.forward))  # type: ignore[method-assign]

    @classmethod
    def of(cls, *args: Any) -> Tensor:
        result: Tensor = cls.apply(*args)  # type: ignore[no-untyped-call]
        return result


def _without_views(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd lets nothing change a view that a function returns.

    Whether a kernel's fresh result is a view depends on the backend, so it must not matter.
    """

    def plain(result: Any, args: tuple[Any, ...]) -> Any:
        if not isinstance(result, Tensor) or (base := base_of(result)) is None:
            return result
        given = (each for each in args if isinstance(each, Tensor))
        return result if any(x is base or base_of(x) is base for x in given) else result.detach()

    @wraps(forward)
    def call(ctx: Any, *args: Any) -> Any:
        result = forward(ctx, *args)
        if isinstance(result, tuple):
            return tuple(plain(each, args) for each in result)
        return plain(result, args)

    return call


class _Pointwise(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        function: Callable[..., Tensor],
        backward: Callable[..., Tensor],
        from_result: bool,
        settings: tuple[Any, ...],
    ) -> Tensor:
        y = function(x, *settings)
        ctx.save_for_backward(y if from_result else x)
        ctx.formula, ctx.settings = backward, settings
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.formula(gradient, *ctx.saved_tensors, *ctx.settings), None, None, None, None


def pointwise(
    x: Tensor,
    function: Callable[..., Tensor],
    backward: Callable[..., Tensor],
    *settings: Any,
    from_result: bool = False,
) -> Tensor:
    """`y = function(x, *settings)`, whose gradient is `backward(gradient, x, *settings)`.

    With `from_result`, that gets y in place of x.
    """
    if x.requires_grad and torch.is_grad_enabled():
        return _Pointwise.of(x, function, backward, from_result, settings)
    return function(x, *settings)


def as_float32(x: Tensor) -> Tensor:
    """The argument of an elementary function, which may be given whole numbers."""
    if x.dtype is torch.float32:
        return x
    if x.is_floating_point() or x.is_complex():
        require_float32(x)
    return x.float()


def require_float32(*tensors: Tensor | None) -> None:
    for each in tensors:
        if each is not None and each.dtype != torch.float32:
            raise unsupported(each.dtype)


def axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """The dimensions that a reduction names, ascending. None, or an empty list, names them all."""
    named = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
    count = max(x.ndim, 1)
    found = sorted({each % count for each in named})
    if len(found) < len(named) or not all(-count <= each < count for each in named):
        raise IndexError(f"A tensor of shape {tuple(x.shape)} has no dimensions {named}.")
    return found if x.ndim else []
