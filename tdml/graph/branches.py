"""Nodes that run only when a condition holds, as a layer does under LayerDrop."""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from tdml.graph.ir import Node, Result, Value


def holds(condition: Tensor | None) -> bool:
    """A condition whose own node was skipped is None. A dry run takes every branch."""
    return condition is not None and (condition.is_meta or bool(condition))


def choose(condition: Tensor, taken: Tensor, otherwise: Tensor) -> Tensor:
    """A view of one of the two, so that the gradients that reach it are summed on their own."""
    if not condition.is_meta:
        return cast(Tensor, torch.ops.aten.alias(taken if holds(condition) else otherwise))
    if (taken.shape, taken.dtype) != (otherwise.shape, otherwise.dtype):
        raise ValueError("its two branches give tensors of different shapes or types.")
    # If the branch wrote in place, later writes must still reach every view of that memory.
    in_place = taken.untyped_storage() is otherwise.untyped_storage()
    return taken.view_as(taken) if in_place else taken + otherwise


def conditions_of(nodes: Sequence[Node], value: Value | None) -> Iterator[Result]:
    """All that must hold for the value to exist, innermost first."""
    while isinstance(value, Result) and (value := nodes[value.node].when):
        yield value
