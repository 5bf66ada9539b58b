"""Steers a model's random branches, so that a trial also takes those that are rare."""

from collections.abc import Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from tdml.graph.flow import Flow
from tdml.graph.ir import Graph
from tdml.graph.operators import operator

EXTREMES = 2**-8, 1 - 2**-8
"""Every floating-point type tells these from 0 and 1."""


class Drawing(TorchFunctionMode):
    """Inside, `torch.rand` gives only `number`, in a model and in its graph alike."""

    def __init__(self, number: float) -> None:
        super().__init__()
        self._number = number

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_rand = getattr(func, "__name__", "").partition(".")[0] == "rand"
        return result.fill_(self._number) if is_rand else result


def branches_on_rand(graph: Graph) -> bool:
    behind = Flow(graph).sources(node.when for node in graph.nodes if node.when)
    return any(operator(graph.nodes[index].op).family == "rand" for index in behind)
