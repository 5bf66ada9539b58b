"""The optimizers of `torch.optim`, with their settings and the names of their state."""

from collections import defaultdict
from typing import Any

import msgspec
import torch
from torch import Tensor

from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.optimizers import adam, classic, matrix
from tdml.arithmetic.portable.optimizers.base import Rule, State
from tdml.core import FormatError

RULES: dict[str, type[Rule]] = {
    rule.__name__: rule
    for rule in (
        *(classic.SGD, classic.Adadelta, classic.Adagrad, classic.RMSprop),
        *(adam.Adam, adam.AdamW, adam.Adamax, adam.NAdam, adam.RAdam, adam.SparseAdam),
        *(matrix.Adafactor, matrix.Muon),
    )
}


class PortableOptimizer:
    """It has the `param_groups`, `state` and `step` of a `torch.optim.Optimizer`."""

    def __init__(self, kind: str, groups: list[dict[str, Any]], bits: int) -> None:
        self._rules, self._bits = [_rule(kind, group) for group in groups], bits
        self.param_groups = [
            msgspec.structs.asdict(rule) | group
            for rule, group in zip(self._rules, groups, strict=True)
        ]
        self.state: dict[Tensor, Any] = defaultdict(dict)
        for weight in (each for group in groups for each in group["params"]):
            if weight.dtype != torch.float32:
                raise NotPortableError(
                    f"A weight is {weight.dtype}, and portable arithmetic trains torch.float32. "
                    "Call model.float()."
                )

    @torch.no_grad()
    def step(self) -> None:
        for rule, group in zip(self._rules, self.param_groups, strict=True):
            for weight in group["params"]:
                if (gradient := weight.grad) is not None:
                    state = State(weight, self.state[weight], self._bits)
                    gradient = -gradient if getattr(rule, "maximize", False) else gradient
                    rule.step(weight, gradient, state, float(group["lr"]))


def _rule(kind: str, group: dict[str, Any]) -> Rule:
    settings = {key: value for key, value in group.items() if key not in ("params", "lr")}
    try:
        return msgspec.convert(settings, RULES[kind], strict=False)
    except msgspec.ValidationError as error:
        raise FormatError(f"The job gives {kind} a setting that it cannot use: {error}") from None
