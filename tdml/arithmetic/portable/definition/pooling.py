"""Maximum pooling. Tensors here are (sample, *place, channel), and an index is a flat place."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic.portable.definition.windows import Axis, Terms, adaptive, beside, sliding
from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel

MOST_PLACES = 2**31 - 1
"""An index is an int32."""


def _examples() -> Iterator[tuple[Any, ...]]:
    ties = noise(2, 6, 7, 19, scale=2).round_()
    edges = edge_values()[(noise(2, 6, 7, 3).abs() * 22.9).long()]
    edges[0, :3] = -math.inf
    yield ties, (sliding(Axis(6, 3, 2, 2, 0, 1)), sliding(Axis(7, 3, 2, 2, 0, 1)))
    yield edges, (sliding(Axis(6, 3, 3, 2, 1, 1)), adaptive(7, 4))


def _gradient_examples() -> Iterator[tuple[Any, ...]]:
    for x, windows in _examples():
        values, indices = max_pool.definition(x, windows)
        yield noise(*values.shape, seed=1), indices, windows


@kernel(_examples, "7a3b6bbb24170c7a")
def max_pool(x: Tensor, windows: Sequence[Terms]) -> tuple[Tensor, Tensor]:
    """Each window's last NaN, or else the first of its largest values, and the index of that.

    The two zeros are equal. No window is empty.
    """
    best, index = x, _own_indices(x, x.shape[1:-1]).expand(x.shape)
    for dim, terms in reversed(list(enumerate(windows, 1))):
        values, indices, last = best, index, terms.starts[1:] - 1
        for number in range(terms.counts.max()):
            # A short window meets its last value again, which changes nothing.
            sources = beside(x, terms.sources[np.minimum(terms.starts[:-1] + number, last)])
            value, place = values.index_select(dim, sources), indices.index_select(dim, sources)
            if number:
                wins = (value > best).logical_or_(value.isnan())
                value, place = torch.where(wins, value, best), torch.where(wins, place, index)
            best, index = value, place
    return best, index


@kernel(_gradient_examples, "5a8bcf6661c08963")
def max_pool_gradient(gradient: Tensor, indices: Tensor, windows: Sequence[Terms]) -> Tensor:
    """Each place starts at zero, and adds the gradients of the windows that it won, in order."""
    sizes = [terms.inputs for terms in windows]
    total = gradient.new_zeros((len(gradient), *sizes, gradient.shape[-1]))
    own = _own_indices(gradient, sizes)
    for covering in itertools.product(*(list(_covering(terms)) for terms in windows)):
        share, winner, place = gradient, indices, own
        for dim, table in enumerate(covering, 1):
            chosen = beside(gradient, table)
            share, winner = (
                each.index_select(dim, chosen.clamp(min=0)) for each in (share, winner)
            )
            place = torch.where(chosen.view(-1, *[1] * (own.ndim - dim - 1)) < 0, -1, place)
        total.add_(torch.where(winner == place, share, 0.0))
    return total


def _own_indices(x: Tensor, sizes: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(sizes), dtype=torch.int32, device=x.device).view(1, *sizes, 1)


def _covering(terms: Terms) -> Iterator[Any]:
    """For j = 0, 1...: window number j of those that cover each place, or -1."""
    for places, chosen in terms.transposed.rounds():
        table = np.full(terms.inputs, -1)
        table[places] = terms.transposed.sources[chosen]
        yield table
