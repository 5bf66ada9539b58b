"""What every portable operator is written with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic.portable.errors import NotPortableError


class Function(torch.autograd.Function):
    """PyTorch's own gradient formulas fuse operations, and change from release to release."""

    @classmethod
    def of(cls, *args: Any) -> Tensor:
        result: Tensor = cls.apply(*args)  # type: ignore[no-untyped-call]
        return result


def require_float32(*tensors: Tensor | None) -> None:
    for each in tensors:
        if each is not None and each.dtype != torch.float32:
            raise NotPortableError(
                f"It is given {each.dtype}, and its portable form takes torch.float32. "
                "Call .float() on the model and on its data."
            )


def axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """The dimensions that a reduction names, ascending. None, or an empty list, names them all."""
    named = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
    count = max(x.ndim, 1)
    found = sorted({each % count for each in named})
    if len(found) < len(named) or not all(-count <= each < count for each in named):
        raise IndexError(f"A tensor of shape {tuple(x.shape)} has no dimensions {named}.")
    return found if x.ndim else []
