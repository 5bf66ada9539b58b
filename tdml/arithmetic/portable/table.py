"""Which of a graph's operators are portable, and what runs each."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.modules import import_all

F = TypeVar("F", bound=Callable[..., Any])

_OWN: dict[str, Callable[..., Any]] = {}
_EXACT: set[str] = set()
_FLOATS = (torch.float32, torch.float64)


def implements(names: str) -> Callable[[F], F]:
    """Make a function the operators in `names`: families such as `add`, or `sum.dim_IntList`.

    It gets ATen's arguments, and the optional ones perhaps by ATen's names. If it has a parameter
    `bits`, that is the job's precision. It also serves as the in-place form, unless that has one.
    """

    def register(function: F) -> F:
        for name in names.split():
            if _OWN.setdefault(name, function) is not function:
                raise ValueError(f"{name} has two portable implementations.")
        return function

    return register


def exact(names: str) -> None:
    """PyTorch's own kernels for these round nothing, forwards or backwards."""
    _EXACT.update(names.split())


def is_portable(name: str) -> bool:
    """Whether there is a portable form of an operator. That may yet refuse some arguments."""
    import_all("operators")
    return any(key in _OWN or key in _EXACT for key in (*_keys(name), *_keys(_out_of_place(name))))


def operator(name: str, native: Callable[..., Any], bits: int) -> Callable[..., Any]:
    if not is_portable(name):
        raise NotPortableError(f"{name.partition('.')[0]} has no portable form.")
    call = _find(name, native, bits)
    if call is None:
        pure = _find(_out_of_place(name), native, bits)
        call = native if pure is None or pure is native else partial(_in_place, pure)
    return partial(_in_wide_floats, call)


def _keys(name: str) -> tuple[str, str]:
    return name, name.partition(".")[0]


def _out_of_place(name: str) -> str:
    family, dot, variant = name.partition(".")
    return name if family.endswith("__") else family.removesuffix("_") + dot + variant


def _find(name: str, native: Callable[..., Any], bits: int) -> Callable[..., Any] | None:
    for key in _keys(name):
        if own := _OWN.get(key):
            return partial(own, bits=bits) if "bits" in inspect.signature(own).parameters else own
        if key in _EXACT:
            return native
    return None


def _in_place(pure: Callable[..., Tensor], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # The gradient may need the values that are about to be overwritten.
    before = target.clone() if torch.is_grad_enabled() else target
    result = pure(before, *(before if each is target else each for each in args), **kwargs)
    if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
        raise ValueError("Its result does not fit the tensor that it changes in place.")
    return target.copy_(result)


def _in_wide_floats(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Devices differ in where they round between 16-bit operations."""
    result = call(*args, **kwargs)
    for each in result if isinstance(result, tuple | list) else (result,):
        if (each.is_floating_point() or each.is_complex()) and each.dtype not in _FLOATS:
            raise NotPortableError(
                f"It computes in {each.dtype}, and portable arithmetic needs torch.float32. "
                "Call model.float(), and leave autocast off."
            )
    return result
