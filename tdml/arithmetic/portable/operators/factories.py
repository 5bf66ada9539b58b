"""Tensors that are made from numbers alone. Floats are float32 unless the graph names a dtype."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.definition import functions, wide_functions
from tdml.arithmetic.portable.dtypes import as_number, common_dtype
from tdml.arithmetic.portable.operators.basic import Operand, inverse
from tdml.arithmetic.portable.operators.casts import cast
from tdml.arithmetic.portable.table import implements

Device = torch.device | None
Dtype = torch.dtype | None


@implements("full")
def full(
    size: Sequence[int],
    fill_value: float,
    *,
    dtype: Dtype = None,
    device: Device = None,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    dtype = dtype or common_dtype(fill_value)
    return torch.full(tuple(size), as_number(fill_value, dtype), dtype=dtype, device=device)


@implements("new_full")
def new_full(x: Tensor, size: Sequence[int], fill_value: float, **options: Any) -> Tensor:
    return full(size, fill_value, dtype=options.get("dtype") or x.dtype, device=x.device)


@implements("full_like")
def full_like(x: Tensor, fill_value: float, **options: Any) -> Tensor:
    return new_full(x, x.shape, fill_value, **options)


def _filled(make: Callable[..., Tensor], value: float) -> Callable[..., Tensor]:
    return lambda *args, **options: make(*args, value, **options)


for _name, _value in {"empty": 0.0, "zeros": 0.0, "ones": 1.0}.items():
    implements(_name)(_filled(full, _value))
    implements(f"new_{_name}")(_filled(new_full, _value))
    implements(f"{_name}_like")(_filled(full_like, _value))


@implements("scalar_tensor")
def scalar_tensor(s: float, *, dtype: Dtype = None, device: Device = None) -> Tensor:
    return full((), s, dtype=dtype or torch.float32, device=device)


@implements("eye")
def eye(n: int, m: int | None = None, *, dtype: Dtype = None, device: Device = None) -> Tensor:
    return torch.eye(n, n if m is None else m, dtype=dtype or torch.float32, device=device)


def _counting(count: int, device: Device) -> Tensor:
    return torch.arange(count, device=device).double()


@implements("arange")
def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: Dtype = None,
    device: Device = None,
) -> Tensor:
    if end is None:
        start, end = 0, start
    if not step or not math.isfinite(end - start) or not (end - start) / step >= 0:
        raise ValueError(f"Steps of {step} do not lead from {start} to {end}.")
    if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        values = torch.arange(len(range(start, end, step)), device=device)
        if (start, step) != (0, 1):
            values.mul_(step).add_(start)
        return values.to(dtype or torch.int64)
    values = _counting(math.ceil((end - start) / step), device)
    return cast(values.mul_(float(step)).add_(float(start)), dtype or torch.float32)


def _spaced(start: Operand, end: Operand, steps: int, device: Device) -> Tensor:
    """In float64, counted from the nearer end, so that both ends are exact."""
    first, last = (
        x.detach().double().reshape(()) if isinstance(x, Tensor) else float(x) for x in (start, end)
    )
    places = _counting(steps, device)
    if steps == 1:
        return places.add_(first)
    step = (last - first) * inverse(steps - 1)
    return torch.where(
        places < steps // 2, places * step + first, (places - (steps - 1)) * step + last
    )


@implements("linspace")
def linspace(
    start: Operand, end: Operand, steps: int, *, dtype: Dtype = None, device: Device = None
) -> Tensor:
    dtype, values = dtype or torch.float32, _spaced(start, end, steps, device)
    if not dtype.is_floating_point:  # a whole number that came out a bit short is still that number
        values.mul_(1 + 2.0**-50)
    return cast(values, dtype)


@implements("logspace")
def logspace(
    start: Operand,
    end: Operand,
    steps: int,
    base: float = 10.0,
    *,
    dtype: Dtype = None,
    device: Device = None,
) -> Tensor:
    exponents = _spaced(start, end, steps, device)
    bases = full((), base, dtype=torch.float32, device=device)
    return cast(wide_functions.power(bases, exponents), dtype or torch.float32)


@implements("hann_window")
def hann_window(
    window_length: int, periodic: bool = True, *, dtype: Dtype = None, device: Device = None
) -> Tensor:
    if window_length == 1:
        return full([1], 1.0, dtype=dtype, device=device)
    turns = _counting(window_length, device).mul_(inverse(window_length - (not periodic)))
    sines = functions.sin_pi(turns)
    return cast(sines * sines, dtype or torch.float32)
