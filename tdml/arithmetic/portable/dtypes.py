"""The dtypes that portable arithmetic has, which one an operation takes, and numbers in them."""

import math
import struct

import torch
from torch import Tensor

from tdml.arithmetic.portable.errors import NotPortableError

_WHOLE = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_KINDS = {torch.bool: 0} | dict.fromkeys(_WHOLE, 1) | {torch.float32: 2, torch.float64: 2}
DTYPES = frozenset(_KINDS)
"""Devices differ in where they round between 16-bit operations."""
_OF_NUMBER = {bool: torch.bool, int: torch.int64, float: torch.float32}
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def unsupported(dtype: torch.dtype) -> NotPortableError:
    return NotPortableError(
        f"It computes in {dtype}, and portable arithmetic needs torch.float32. "
        "Call model.float(), and leave autocast off."
    )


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
