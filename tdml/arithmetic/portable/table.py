"""Which of a graph's operators are portable, and what runs each."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from tdml.arithmetic.portable import in_place
from tdml.arithmetic.portable.dtypes import DTYPES, unsupported
from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.modules import import_all

F = TypeVar("F", bound=Callable[..., Any])

_OWN: dict[str, Callable[..., Any]] = {}
_EXACT: set[str] = set()
_VIEWS = {"detach_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"}
"""These in-place forms write no values."""
_AUGMENTED = ("__iand__", "__ior__", "__ixor__")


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
        call = native if pure is None or pure is native else partial(in_place.through, pure)
    if _out_of_place(name) != name and name.partition(".")[0] not in _VIEWS:
        call = partial(in_place.guarded, call)
    return _with_checked_dtypes(call)


def implementation(name: str) -> Callable[..., Any] | None:
    """Our own function behind a portable operator, or None if PyTorch's is exact."""
    import_all("operators")
    keys = (*_keys(name), *_keys(_out_of_place(name)))
    return _OWN.get(next(key for key in keys if key in _OWN or key in _EXACT))


def _keys(name: str) -> tuple[str, str]:
    return name, name.partition(".")[0]


def _out_of_place(name: str) -> str:
    family, dot, variant = name.partition(".")
    if family in _AUGMENTED:
        return name.replace("__i", "__", 1)
    return name if family.endswith("__") else family.removesuffix("_") + dot + variant


def _find(name: str, native: Callable[..., Any], bits: int) -> Callable[..., Any] | None:
    for key in _keys(name):
        if own := _OWN.get(key):
            return partial(own, bits=bits) if "bits" in inspect.signature(own).parameters else own
        if key in _EXACT:
            return native
    return None


def _with_checked_dtypes(call: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        for each in (result,) if isinstance(result, Tensor) else result:
            if each.dtype not in DTYPES:
                raise unsupported(each.dtype)
        return result

    return checked
