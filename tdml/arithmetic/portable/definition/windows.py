"""Windows along one axis, and sums over them in a fixed order.

Pooling, padding and resampling work on one axis at a time, through a table of `Terms`. Tables are
made with NumPy, from sizes alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import kernel

Places = NDArray[np.int64]

MOST_TERMS = 2**26
"""On one axis. A dry run makes tables too, and no plan counts their memory."""


def numbered(outputs: int, terms_each: int = 1) -> Places:
    """0, 1... for the outputs of a table, if that is not too large to make."""
    if outputs * terms_each > MOST_TERMS:
        raise NotPortableError(
            f"One of its axes has {outputs:,} outputs of {terms_each:,} terms, and portable "
            f"arithmetic takes {MOST_TERMS:,} in all. Use smaller windows, or split the input."
        )
    return np.arange(outputs, dtype=np.int64)


class Axis(NamedTuple):
    """Tap t of window w is the value at w * stride + t * dilation - padding."""

    size: int
    windows: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def extent(self) -> int:
        """From the first tap of the first window to the last of the last."""
        return (self.windows - 1) * self.stride + self.span

    def of_tap(self, tap: int) -> slice:
        """That tap of every window, on the padded axis."""
        start = tap * self.dilation
        return slice(start, start + (self.windows - 1) * self.stride + 1, self.stride)

    def places(self) -> Places:
        """As (window, tap). Those in the padding are out of range."""
        starts = numbered(self.windows, self.taps) * self.stride - self.padding
        return starts[:, None] + np.arange(self.taps) * self.dilation


@dataclass(frozen=True, eq=False)
class Terms:
    """A sparse matrix. Output i has the terms from `starts[i]` up to `starts[i + 1]`."""

    inputs: int
    starts: Places
    sources: Places
    weights: NDArray[np.float32] | None

    @classmethod
    def of(cls, inputs: int, places: Places, weights: NDArray[Any] | None = None) -> "Terms":
        """From a row of places for each output. Those out of range are left out."""
        inside = (places >= 0) & (places < inputs)
        starts = np.concatenate([[0], inside.sum(1).cumsum()])
        kept = None if weights is None else weights[inside].astype(np.float32)
        return cls(inputs, starts, places[inside], kept)

    @property
    def outputs(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def counts(self) -> Places:
        return np.diff(self.starts)

    @cached_property
    def transposed(self) -> "Terms":
        """Each input's terms, in the order that they have here."""
        order = np.argsort(self.sources, kind="stable")
        starts = np.searchsorted(self.sources[order], np.arange(self.inputs + 1))
        targets = np.repeat(np.arange(self.outputs), self.counts)[order]
        return Terms(
            self.outputs, starts, targets, None if self.weights is None else self.weights[order]
        )

    def rounds(self) -> Iterator[tuple[Places, Places]]:
        """For j = 0, 1...: the outputs that have a term number j, and where those terms are."""
        for number in range(self.counts.max(initial=0)):
            outputs = np.flatnonzero(self.counts > number)
            yield outputs, self.starts[outputs] + number


@lru_cache(maxsize=64)
def sliding(axis: Axis) -> Terms:
    return Terms.of(axis.size, axis.places())


@lru_cache(maxsize=64)
def adaptive(size: int, windows: int) -> Terms:
    """Window w is from floor(w * size / windows) up to ceil((w + 1) * size / windows)."""
    edges = numbered(windows, size // windows + 2)[:, None] * size
    starts, stops = edges // windows, -(-(edges + size) // windows)
    places = starts + np.arange((stops - starts).max())
    return Terms.of(size, np.where(places < stops, places, -1))


def beside(x: Tensor, table: NDArray[Any]) -> Tensor:
    """A table as a tensor on the device of `x`."""
    return torch.from_numpy(table).to(x.device)


def _examples() -> Iterator[tuple[Any, ...]]:
    places = Axis(7, 4, 3, 2, 1, 1).places()
    for weights in (None, np.array(noise(4, 3).tolist())):
        terms = Terms.of(7, places, weights)
        yield noise(3, 7, 20), 1, terms
        yield edge_values()[:, None] * noise(1, 4), 1, terms.transposed


@kernel(_examples, "16da19e71e355b4c")
def sum_terms(x: Tensor, dim: int, terms: Terms) -> Tensor:
    """Along `dim`, each output starts at zero, and its terms are weighted and added in order."""
    total = x.new_zeros((*x.shape[:dim], terms.outputs, *x.shape[dim + 1 :]))
    for outputs, chosen in terms.rounds():
        term = x.index_select(dim, beside(x, terms.sources[chosen]))
        if terms.weights is not None:
            term.mul_(beside(x, terms.weights[chosen]).view(-1, *[1] * (x.ndim - dim - 1)))
        if len(outputs) == terms.outputs:
            total.add_(term)
        else:
            index = beside(x, outputs)
            total.index_copy_(dim, index, term.add_(total.index_select(dim, index)))
    return total
