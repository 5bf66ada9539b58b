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

from tdml.training.optimizers import DIVISOR_POWERS
from tdml.training.recipe import ParameterGroup, Recipe

_NOT_ADAPTIVE = ("SGD", "Adadelta")
_DECOUPLED = ("AdamW", "Adafactor", "Muon")


def scaled_for_shares(
    recipe: Recipe, state: Mapping[str, Tensor], outer_gain: float
) -> tuple[Recipe, Mapping[str, Tensor]]:
    """The recipe and the optimizer's state for pipelines that step alone, each on its share."""
    if recipe.batch_shares == 1:
        return recipe, state
    groups, grown = [], {}
    for group in recipe.groups:
        optimizer, names = recipe.optimizer_of(group), set(group.names)
        adaptive = optimizer not in _NOT_ADAPTIVE
        factor = math.sqrt(recipe.batch_shares) if adaptive else 1 / outer_gain
        groups.append(_scaled(optimizer, group, factor))
        for key, value in state.items() if adaptive else ():
            slot, _, name = key.partition("/")
            if name in names and slot in DIVISOR_POWERS:
                grown[key] = value * factor ** DIVISOR_POWERS[slot]
    return structs.replace(recipe, groups=tuple(groups)), {**state, **grown}


def rescaled_for_gain(recipe: Recipe, change: float) -> Recipe:
    """A recipe that is scaled already, for an outer gain that is `change` times what it was."""
    if recipe.batch_shares == 1:
        return recipe
    groups = (
        _scaled(kind, group, 1 / change) if kind in _NOT_ADAPTIVE else group
        for group, kind in ((group, recipe.optimizer_of(group)) for group in recipe.groups)
    )
    return structs.replace(recipe, groups=tuple(groups))


def _scaled(optimizer: str, group: ParameterGroup, factor: float) -> ParameterGroup:
    settings, decay = dict(group.settings), group.settings.get("weight_decay")
    # Decoupled decay is the rate times the setting, and should stay what it was.
    decoupled = optimizer in _DECOUPLED or settings.get("decoupled_weight_decay")
    if decoupled and isinstance(decay, int | float):
        settings["weight_decay"] = decay / factor
    rates = tuple(rate * factor for rate in group.rates)
    return structs.replace(group, lr=group.lr * factor, settings=settings, rates=rates)
