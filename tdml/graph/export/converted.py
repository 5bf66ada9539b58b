"""One path through a model, as nodes, with what the tracer knew of each tensor."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from tdml.graph.export.decisions import Decision
from tdml.graph.ir import Node, Result, Value


class Traced(NamedTuple):
    """What the tracer knows of a tensor."""

    dtype: torch.dtype
    row_dimensions: int
    """How many of its sizes follow the batch's rows. Two, for a size that no one mask counts."""
    single: bool
    """Whether it is one number."""
    mask: Value | None = None
    """If its rows are a selection, the mask that made it."""

    def reading(self, moved: Mapping[Value, Value]) -> "Traced":
        return self._replace(mask=self.mask and moved.get(self.mask, self.mask))


class Converted(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: dict[str, Result]
    tensors: dict[Value, Traced]
    decisions: dict[int, Decision]
    """By the index of the node that gives the condition."""
