"""What every portable optimizer is written with."""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from tdml.core import FormatError


class State:
    """One weight's optimizer state, which may have come from a stranger."""

    def __init__(self, weight: Tensor, slots: dict[str, Any], bits: int) -> None:
        self.slots, self._weight = slots, weight
        self.bits = bits
        """The job's precision, for an optimizer that multiplies matrices."""

    def tensor(self, name: str, shape: Sequence[int] | None = None, start: float = 0) -> Tensor:
        """It has the weight's shape unless another is given."""
        shape = self._weight.shape if shape is None else tuple(shape)
        if name not in self.slots:
            self.slots[name] = self._weight.new_full(shape, start)
        value: Tensor = self.slots[name]
        if value.shape != shape or value.dtype != torch.float32:
            raise FormatError(
                f"The optimizer's {name} is {value.dtype}{list(value.shape)}, and must be "
                f"torch.float32{list(shape)}."
            )
        return value

    def count_step(self) -> int:
        """This step's number, from 1."""
        taken = float(self.slots.get("step", 0))
        if not 0 <= taken < 2**53:
            raise FormatError(f"An optimizer cannot have taken {taken} steps.")
        self.slots["step"] = torch.scalar_tensor(taken + 1, dtype=torch.float32)
        return int(taken) + 1


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An optimizer's settings, with PyTorch's names and defaults, and its step."""

    def step(self, weight: Tensor, gradient: Tensor, state: State, lr: float) -> None:
        """`gradient` has been negated already, if the optimizer maximizes."""
        raise NotImplementedError
