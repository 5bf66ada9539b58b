"""Adapting an optimizer to a share of the batch that its settings were tuned for.

A quarter of a batch has gradients of four times the variance. An optimizer that divides by their
root mean square then takes steps of half the size, and twice the rate makes up for that. SGD
divides by nothing, so its steps only grow noisier. Its rate is lowered by as much as the outer
momentum adds, and the job then goes as far as the loop.
"""

import math
from collections.abc import Mapping

from msgspec import structs
from torch import Tensor

from tdml.training.recipe import ParameterGroup, Recipe

_NOT_ADAPTIVE = ("SGD", "Adadelta")
_POWERS = dict.fromkeys(
    ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum", "row_var", "col_var", "variance"), 2
) | {"exp_inf": 1}
"""The state that measures the gradient's size, with the power of that size which it holds."""


def scaled_for_shares(
    recipe: Recipe, state: Mapping[str, Tensor], outer_gain: float
) -> tuple[Recipe, Mapping[str, Tensor]]:
    """The recipe and the optimizer's state for pipelines that step alone, each on its share."""
    if recipe.batch_shares == 1:
        return recipe, state
    adaptive = recipe.optimizer not in _NOT_ADAPTIVE
    factor = math.sqrt(recipe.batch_shares) if adaptive else 1 / outer_gain
    groups = tuple(_scaled(recipe.optimizer, group, factor) for group in recipe.groups)
    powers = {key: _POWERS.get(key.partition("/")[0]) for key in state if adaptive}
    grown = {key: state[key] * factor**power for key, power in powers.items() if power}
    return structs.replace(recipe, groups=groups), {**state, **grown}


def _scaled(optimizer: str, group: ParameterGroup, factor: float) -> ParameterGroup:
    settings, decay = dict(group.settings), group.settings.get("weight_decay")
    # Decoupled decay is the rate times the setting, and should stay what it was.
    decoupled = optimizer in ("AdamW", "Adafactor") or settings.get("decoupled_weight_decay")
    if decoupled and isinstance(decay, int | float):
        settings["weight_decay"] = decay / factor
    rates = tuple(rate * factor for rate in group.rates)
    return ParameterGroup(group.names, group.lr * factor, settings, rates)
