"""The dtypes that portable arithmetic has, which one an operation takes, and their values."""

import math
import struct

import torch
from torch import Tensor

from tdml.arithmetic.portable.errors import NotPortableError

_WHOLE = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_KINDS = {torch.bool: 0} | dict.fromkeys(_WHOLE, 1) | {torch.float32: 2, torch.float64: 2}
DTYPES = frozenset(_KINDS)
"""It has no 16-bit floats, since devices differ in where they round between operations on those."""
_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_NANS = {
    torch.float64: 0x7FF8 << 48,
    torch.float32: 0x7FC0 << 16,
    torch.bfloat16: 0x7FC0,
    torch.float16: 0x7E00,
}
_OF_NUMBER = {bool: torch.bool, int: torch.int64, float: torch.float32}
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def unsupported(dtype: torch.dtype) -> NotPortableError:
    if dtype.is_complex:
        return NotPortableError("It computes with complex numbers, which have no portable form.")
    name = str(dtype).removeprefix("torch.")
    return NotPortableError(
        f"It computes in {name}, and needs float32. Call .float() on the model and its data, "
        f"and take out any autocast or cast to {name}."
    )


def bits_of(x: Tensor) -> Tensor:
    """A view of floats as signed integers."""
    return x.detach().view(_OF_SIZE[x.itemsize])


def with_plain_nans(x: Tensor) -> Tensor:
    """Machines give a NaN different signs and payloads, so only the one with neither is hashed."""
    if x.is_complex():
        return torch.view_as_complex(with_plain_nans(torch.view_as_real(x)))
    if x.dtype not in _PLAIN_NANS or not x.numel():
        return x
    values = x.detach().to_dense()
    if not math.isnan(values.amax()):  # one pass, and nothing to allocate
        return x
    return bits_of(values).masked_fill(values.isnan(), _PLAIN_NANS[x.dtype]).view(x.dtype)


def common_dtype(*operands: Tensor | float) -> torch.dtype:
    """PyTorch's rule, whatever the process's default dtype is.

    Tensors with dimensions decide. Those with none, and then numbers, can only raise the kind:
    from booleans to whole numbers to floats.
    """
    ranks: dict[int, torch.dtype] = {}
    for x in operands:
        if isinstance(x, Tensor):
            rank, dtype = 0 if x.ndim else 1, x.dtype
        else:
            rank, dtype = 2, _OF_NUMBER[type(x)]
        if dtype not in DTYPES:
            raise unsupported(dtype)
        known = ranks.get(rank, dtype)
        ranks[rank] = dtype if known is dtype else torch.promote_types(known, dtype)
    return max((ranks[rank] for rank in sorted(ranks)), key=_KINDS.__getitem__)


def as_number(value: float, dtype: torch.dtype) -> float:
    """What a cast makes of a number. The dtype holds the result exactly."""
    if dtype not in DTYPES:
        raise unsupported(dtype)
    if dtype is torch.bool:
        return bool(value)
    if dtype is torch.float64:
        return float(value)
    if dtype is torch.float32:
        if abs(value) >= _FLOAT32_OVERFLOW:
            return math.copysign(math.inf, value)
        return float(struct.unpack("f", struct.pack("f", value))[0])
    limits = torch.iinfo(dtype)
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))
    return (value - limits.min) % (1 << limits.bits) + limits.min


def constant(value: float, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """It is on the device, since a GPU treats a CPU tensor with no dimensions as a number."""
    return torch.full((), as_number(value, dtype), dtype=dtype, device=device)
