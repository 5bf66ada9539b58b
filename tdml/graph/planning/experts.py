"""Selections that cannot all be full at once, since they share out the same tokens.

A dry run gives every expert every token. But masks such as `chosen == 0` and `chosen == 1` never
select the same entry of `chosen`, so together they select no more than it has.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from tdml.graph.allowed import SELECTIONS
from tdml.graph.flow import Flow
from tdml.graph.ir import Node, Result, Value
from tdml.graph.operators import operands, operator
from tdml.graph.planning.dry_run import DryRun
from tdml.graph.runtime.tiles import TILE_ROWS

_ADD_NO_ITEMS = frozenset({"any", "view", "reshape", "flatten", "squeeze", "unsqueeze"})
_SHORTENING = frozenset({"slice", "narrow", "topk", "split", "split_with_sizes", "unfold"})
_PICKING = frozenset({"index", "index_select"})
_WRITING_BACK = frozenset({"index_add", "index_put", "index_copy"})
_EXACT = range(256)
"""No two of these are one number in any dtype."""


class Expert(NamedTuple):
    router: Hashable
    """Stands for the tensor of choices."""
    choices: int
    tokens: int
    """The most that it can get."""
    number: int


class Routing:
    def __init__(self, flow: Flow, run: DryRun) -> None:
        self._flow, self._run = flow, run
        self._experts: dict[int, Expert] = {}
        """For each node whose cost is in proportion to one expert's tokens."""
        for index, node in enumerate(flow.graph.nodes if flow.data_sized else ()):
            if expert := self._selecting(node) if node.op in SELECTIONS else self._carrying(index):
                self._experts[index] = expert

    def spans(self) -> list[range]:
        """For each router, the cuts that would part its experts."""
        nodes = defaultdict(list)
        for index, expert in self._experts.items():
            nodes[expert.router].append(index)
        return [range(each[0] + 1, each[-1] + 1) for each in nodes.values()]

    def spare(self, start: int, stop: int) -> tuple[int, int]:
        """The saved bytes and flops that the dry run counts in these nodes, and no run needs."""
        routers = defaultdict[Hashable, dict[Expert, tuple[int, int]]](dict)
        for index in filter(self._experts.__contains__, range(start, stop)):
            expert, (saved, flops) = self._experts[index], self._in_proportion(index)
            before = routers[expert[:3]].get(expert, (0, 0))
            routers[expert[:3]][expert] = before[0] + saved, before[1] + flops
        spare = [0, 0]
        for experts in routers.values():
            _, choices, tokens, _ = next(iter(experts))
            full = (choices + len(experts) * min(TILE_ROWS)) / max(tokens, 1)
            for kind, costs in enumerate(zip(*experts.values(), strict=True)):
                spare[kind] += max(sum(costs) - math.ceil(max(costs) * full), 0)
        return spare[0], spare[1]

    def _in_proportion(self, index: int) -> tuple[int, int]:
        """A node may also keep a tensor of a fixed size, such as a cast of its weight."""
        costs, node = self._run.costs, self._flow.graph.nodes[index]
        if _family(node) in _WRITING_BACK:
            return costs[index].saved_bytes, 0
        if _family(node) in _PICKING:
            return costs[index].saved_bytes, costs[index].flops
        fixed = (each for each in operands(node) if each not in self._flow.data_sized)
        held = sum(costs[each.node].result_bytes for each in fixed if isinstance(each, Result))
        return max(costs[index].saved_bytes - held, 0), costs[index].flops

    def _selecting(self, selection: Node) -> Expert | None:
        mask: Any = next(iter(selection.args.values()))
        if not (node := self._maker(mask)) or selection.op == "masked_select.default":
            return None
        tokens = math.prod(self._shape(mask))
        while _family(node) in _ADD_NO_ITEMS:
            if not (node := self._maker(mask := node.args["self"])):
                return None
        choices = math.prod(self._shape(mask))
        if node.op == "eq.Scalar" and type(number := node.args["other"]) is int:
            router = self._identity(node.args["self"]) if number in _EXACT else None
            return Expert(router, choices, tokens, number) if router else None
        return self._one_hot(node, choices, tokens) if node.op == "select.int" else None

    def _one_hot(self, select: Node, choices: int, tokens: int) -> Expert | None:
        source: Any = select.args["self"]
        axis, number, node = select.args["dim"], select.args["index"], self._maker(source)
        if not node or type(axis) is not int or type(number) is not int or number < 0:
            return None
        rank = len(self._shape(source))
        if node.op == "permute.default" and isinstance(order := node.args["dims"], tuple):
            axis, node = order[axis], self._maker(source := node.args["self"])
        by_class = node and node.op == "one_hot.default" and axis in (-1, rank - 1)
        return Expert(("one_hot", source), choices, tokens, number) if by_class else None

    def _carrying(self, index: int) -> Expert | None:
        node = self._flow.graph.nodes[index]
        selected = [each for each in operands(node) if each in self._flow.data_sized]
        experts = {self._experts.get(each.node) for each in selected if isinstance(each, Result)}
        if len(experts) != 1 or not (expert := experts.pop()):
            return None
        if Result(index) not in self._flow.data_sized:
            return expert if _family(node) in _WRITING_BACK else None
        needed = (
            self._shape(selected[0]).count(expert.tokens) if _family(node) in _SHORTENING else 1
        )
        return expert if self._shape(Result(index)).count(expert.tokens) >= needed else None

    def _identity(self, value: Any) -> Hashable:
        """The same for each `chosen[:, 0]`. None, if the tensor changes between its uses."""
        node = self._maker(value)
        if node and node.op in ("select.int", "slice.Tensor") and len(operands(node)) == 1:
            whole = self._identity(node.args["self"])
            return whole and (node.op, whole, *(a for a in node.args.items() if a[0] != "self"))
        return value if isinstance(value, Value) and self._flow.writer(value) is None else None

    def _maker(self, value: Any) -> Node | None:
        """The node that gives the value, if nothing changes it afterwards."""
        kept = isinstance(value, Result) and self._flow.writer(value) is None
        return self._flow.graph.nodes[value.node] if kept else None

    def _shape(self, value: Any) -> tuple[int, ...]:
        return self._run.costs[int(value.node)].shape


def _family(node: Node) -> str:
    return operator(node.op).family.removesuffix("_")
