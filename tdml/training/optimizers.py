"""A recipe's `torch.optim` optimizers, rebuilt for a stage, saved and restored."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tdml.arithmetic.base import Optimizer
from tdml.arithmetic.native import ADAGRAD_START
from tdml.core import FormatError
from tdml.core.tensors import TensorSpec
from tdml.graph.runtime.distributed import laid_out_like
from tdml.training.recipe import LATER_OPTIMIZERS, ParameterGroup, Recipe

STATE_SLOTS = {
    "SGD": 1,
    "Adam": 2,
    "AdamW": 2,
    "Adamax": 2,
    "NAdam": 2,
    "RAdam": 2,
    "Adadelta": 2,
    "Adagrad": 1,
    "Adafactor": 1,
    "RMSprop": 3,
}
"""The optimizers that take any parameter, and the parameter-sized tensors that each keeps."""
OPTIMIZERS = STATE_SLOTS | LATER_OPTIMIZERS
DIVISOR_POWERS = dict.fromkeys(
    ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum", "row_var", "col_var", "variance"), 2
) | {"exp_inf": 1}
"""The slots that measure the gradient's size, with the power of that size which each holds."""

_USUAL_SLOTS = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "SparseAdam"), ("exp_avg", "exp_avg_sq")),
    "Adamax": ("exp_avg", "exp_inf"),
    "Adadelta": ("square_avg", "acc_delta"),
    "Adagrad": ("sum",),
    "Adafactor": ("variance",),
    "RMSprop": ("square_avg",),
    "Muon": ("momentum_buffer",),
}
_SLOTS_BY_SETTING = {
    "momentum": "momentum_buffer",
    "amsgrad": "max_exp_avg_sq",
    "centered": "grad_avg",
}


def state_slots(recipe: Recipe) -> int:
    return max(OPTIMIZERS[name] for name in recipe.optimizers)


def slot_specs(kind: str, group: ParameterGroup, parameter: TensorSpec) -> dict[str, TensorSpec]:
    """What an optimizer keeps for a parameter that has stepped, less the scalars."""
    if kind == "Adafactor" and len(shape := parameter.shape) > 1:
        rows, columns = (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])
        dtype = parameter.dtype
        return {"row_var": TensorSpec(dtype, rows), "col_var": TensorSpec(dtype, columns)}
    chosen = (slot for setting, slot in _SLOTS_BY_SETTING.items() if group.settings.get(setting))
    return dict.fromkeys((*_USUAL_SLOTS.get(kind, ()), *chosen), parameter)


def named_state(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"{slot}/{name}": value if isinstance(value, Tensor) else torch.tensor(value)
        for name, parameter in parameters.items()
        for slot, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor | int)
    }


class StageOptimizer:
    """The job's optimizers over the parameters that one stage holds, in an execution version."""

    def __init__(self, recipe: Recipe, parameters: Mapping[str, Tensor], version: int) -> None:
        if unknown := sorted(recipe.optimizers - OPTIMIZERS.keys()):
            raise FormatError(f"The job names an unknown optimizer, {unknown[0][:40]!r}.")
        self._recipe, self._parameters = recipe, parameters
        self._groups: dict[Optimizer, list[ParameterGroup]] = {}
        self._owners: dict[str, tuple[str, Optimizer]] = {}
        held = [group for group in recipe.groups if any(name in parameters for name in group.names)]
        for kind in dict.fromkeys(map(recipe.optimizer_of, held)):
            groups = [group for group in held if recipe.optimizer_of(group) == kind]
            self._groups[optimizer := _build(recipe, kind, groups, parameters, version)] = groups
            names = (name for group in groups for name in group.names if name in parameters)
            self._owners |= dict.fromkeys(names, (kind, optimizer))

    def step(self, step: int, rate_scale: float = 1.0) -> None:
        for optimizer, groups in self._groups.items():
            for live, group in zip(optimizer.param_groups, groups, strict=True):
                live["lr"] = self._recipe.learning_rate(group, step) * rate_scale
                _match_layouts(self._recipe.optimizer_of(group), live)
            optimizer.step()
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        states = (named_state(optimizer, self._parameters) for optimizer in self._groups)
        return {key: value for state in states for key, value in state.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for key, value in state.items():
            slot, _, name = key.partition("/")
            if name not in self._owners:
                raise FormatError(f"Optimizer state {key[:80]!r} belongs to no parameter here.")
            kind, optimizer = self._owners[name]
            parameter, restored = self._parameters[name], cast(Tensor | int, value)
            if slot == "step" and kind == "SparseAdam":
                restored = int(value)
            elif slot in ("step", "mu_product"):  # scalars that torch keeps on the CPU
                restored = value.clone()
            elif value.shape == parameter.shape:
                restored = torch.empty_like(parameter, dtype=value.dtype)
                restored.copy_(laid_out_like(parameter, value))
            else:
                restored = value.to(parameter.device, copy=True)
            optimizer.state[parameter][slot] = restored


def _build(
    recipe: Recipe,
    kind: str,
    groups: Sequence[ParameterGroup],
    parameters: Mapping[str, Tensor],
    version: int,
) -> Optimizer:
    if any(group.settings.keys() & {"params", "lr"} for group in groups):
        raise FormatError(f"The job gives {kind} a setting that it does not have.")
    live = [
        {"params": [parameters[n] for n in g.names if n in parameters], "lr": g.lr} | g.settings
        for g in groups
    ]
    if version > 1:
        return recipe.computes_in.optimizer(kind, live)
    # Version 1 starts Adagrad's sums at zero, and on a card it steps with `foreach`.
    live = [{k: v for k, v in group.items() if k != ADAGRAD_START} for group in live]
    optimizer = recipe.computes_in.optimizer(kind, live)
    if not any(hasattr(each, "device_mesh") for each in parameters.values()):
        for group in optimizer.param_groups:
            group["foreach"] = None
    return optimizer


def _match_layouts(kind: str, group: Mapping[str, Any]) -> None:
    """SparseAdam takes sparse gradients only. Most others would make their state sparse too."""
    needs_sparse = kind == "SparseAdam"
    stateless = kind == "SGD" and not group["momentum"]
    takes_sparse = needs_sparse or (stateless and not group["weight_decay"])
    for parameter in (each for each in group["params"] if each.grad is not None):
        if parameter.grad.is_sparse and not takes_sparse:
            parameter.grad = parameter.grad.to_dense()
        elif needs_sparse and not parameter.grad.is_sparse:  # it was summed over stages or ranks
            parameter.grad = parameter.grad.to_sparse(1)
