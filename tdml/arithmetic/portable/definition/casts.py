"""Floats as whole numbers. Machines differ in what they make of NaN, and of values out of range."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel


def _examples() -> Iterator[tuple[Any, ...]]:
    limits = torch.tensor([2.0**31, -(2.0**31), 2.0**63, -(2.0**63), 2.0**62, 255.5, -0.9])
    for dtype in (torch.uint8, torch.int32, torch.int64):
        yield torch.cat([noise(40, scale=300), edge_values(), limits]), dtype


@kernel(_examples, "764c385e45d889ea")
def to_whole(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Towards zero. NaN gives 0, and a value out of range gives the nearest in range."""
    limits, wide = torch.iinfo(dtype), x.double()
    above, below = wide >= float(limits.max), wide <= float(limits.min)
    whole = wide.masked_fill(above | below | wide.isnan(), 0).to(dtype)
    return whole.masked_fill_(above, limits.max).masked_fill_(below, limits.min)
