"""How values flow through a graph: how long each lives, what it aliases, and what crosses a cut."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate

from tdml.graph.ir import Graph, Input, Result, State, Value
from tdml.graph.operators import aliases, operator, out_of_place, reads, reads_values_of, writes
from tdml.graph.selections import is_data_sized


def name_of(value: Value) -> str:
    """The value's name among a stage's tensors, and so in a boundary."""
    if isinstance(value, Result):
        return f"node.{value.node}"
    return f"{'state' if isinstance(value, State) else 'column'}.{value.name}"


def totals_by_cut(nodes: int, amounts: list[tuple[range, int]]) -> list[int]:
    """For each cut, the sum of the amounts whose spans include it."""
    steps = [0] * (nodes + 2)
    for span, amount in amounts:
        if span:
            steps[span.start] += amount
            steps[span.stop] -= amount
    return list(accumulate(steps))


class Flow:
    """Cut `k` lies between nodes `k - 1` and `k`. The graph's outputs are used at its end."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.reads = [reads(node) for node in graph.nodes]
        self.uses: dict[Value, list[int]] = defaultdict(list)
        outputs: list[Value] = list(graph.outputs.values())
        for index, values in enumerate([*self.reads, outputs]):
            for value in values:
                self.uses[value].append(index)
        self._parent: dict[Value, Value] = {}
        for index, node in enumerate(graph.nodes):
            for value in aliases(node):
                if (old := self._group(value)) != (new := self._group(Result(index))):
                    self._parent[new] = old
        self._last_write = {
            self._group(value): index
            for index, node in enumerate(graph.nodes)
            for value in writes(node)
        }

    def _group(self, value: Value) -> Value:
        """One name for all the values that may share memory with this one."""
        root = value
        while root in self._parent:
            root = self._parent[root]
        while value != root:
            self._parent[value], value = root, self._parent[value]
        return root

    @cached_property
    def data_sized(self) -> set[Value]:
        """The results whose size may depend on the data."""
        found = set[Value]()
        for index, node in enumerate(self.graph.nodes):
            if is_data_sized(node, found):
                found.add(Result(index))
        return found

    def last_use(self, value: Value) -> int:
        return self.uses[value][-1] if value in self.uses else -1

    def writer(self, value: Value) -> int | None:
        """The last node that may change `value` in place after it is made, if any does."""
        index = self._last_write.get(self._group(value), -1)
        return index if index > (value.node if isinstance(value, Result) else -1) else None

    def visible_writes(self, value: Value) -> Sequence[int]:
        """The nodes that change its memory, in order. None, if each could make a new tensor."""
        return self._visible_writes.get(self._group(value), ())

    def is_overwritten(self, value: Value, after: int) -> bool:
        """Whether one of those comes after a given node."""
        return any(index > after for index in self.visible_writes(value)[-1:])

    @cached_property
    def _visible_writes(self) -> dict[Value, list[int]]:
        writers: dict[Value, list[int]] = defaultdict(list)
        visible = {self._group(value) for value in self.uses if not isinstance(value, Result)}
        alive_until: dict[Value, int] = defaultdict(int)
        for index, node in enumerate(self.graph.nodes):
            for group in map(self._group, writes(node)):
                writers[group].append(index)
                if alive_until[group] > index or not out_of_place(node):
                    visible.add(group)
            group = self._group(Result(index))
            alive_until[group] = max(alive_until[group], self.last_use(Result(index)))
        return {group: indices for group, indices in writers.items() if group in visible}

    def sources(self, results: Iterable[Result]) -> list[int]:
        """The nodes that must run to give `results`, in order, with those that write in place."""
        needed: set[Value] = set(results)
        groups, found = set[Value](), []
        for index in reversed(range(len(self.graph.nodes))):
            written = map(self._group, writes(self.graph.nodes[index]))
            if Result(index) in needed or not groups.isdisjoint(written):
                found.append(index)
                needed.update(self.reads[index])
                groups.update(map(self._group, self.reads[index]))
        return found[::-1]

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """`sources`, and every value that is computed from one."""
        reached = set(sources)
        for index, values in enumerate(self.reads):
            if not reached.isdisjoint(values):
                reached.add(Result(index))
        return reached

    def from_data(self) -> set[Value]:
        """The values that depend on what the rows hold, and not only on their shape or type."""
        reached: set[Value] = {value for value in self.uses if isinstance(value, Input)}
        overwritten = set[Value]()
        for index, node in enumerate(self.graph.nodes):
            if any(v in reached or self._group(v) in overwritten for v in reads_values_of(node)):
                reached.add(Result(index))
                overwritten.update(map(self._group, writes(node)))
        return reached | {value for value in self.uses if self._group(value) in overwritten}

    def is_raw(self, value: Value) -> bool:
        """Whether `value` is a data column, or a view of one."""
        return isinstance(self._group(value), Input)

    def spans(self, tail: int) -> dict[Value, range]:
        """The cuts that each value crosses, if nodes from `tail` on are in the last stage.

        The last stage reads columns for itself, so a column travels only as far as its last use
        before `tail`.
        """
        spans: dict[Value, range] = {}
        for value, uses in self.uses.items():
            if isinstance(value, Result):
                spans[value] = range(value.node + 1, uses[-1] + 1)
            elif isinstance(value, Input):
                spans[value] = range(1, max((use for use in uses if use < tail), default=0) + 1)
        return spans

    @cached_property
    def _spans(self) -> dict[Value, range]:
        return self.spans(max(self.graph.cuts, default=0))

    def crossing(self, cut: int) -> tuple[Value, ...]:
        if cut == len(self.graph.nodes):
            return ()
        return tuple(value for value, span in self._spans.items() if cut in span)

    def legal_cuts(self) -> set[int]:
        """The cuts at which copying the crossing values changes no result."""
        count = len(self.graph.nodes)
        members: dict[Value, list[Value]] = defaultdict(list)
        for value in self.uses:
            members[self._group(value)].append(value)
        barred = [
            range(value.node + 1, uses[-1] + 1)
            for value, uses in self.uses.items()
            if isinstance(value, Result) and not self._can_travel(value)
        ]
        for group, last_write in self._last_write.items():
            barred += self._entangled(members[group], last_write)
        bars = totals_by_cut(count, [(span, 1) for span in barred])
        return {cut for cut in range(1, count) if not bars[cut]}

    def _can_travel(self, value: Result) -> bool:
        """Whether it is one tensor, always there, and of a size that the next stage knows."""
        node = self.graph.nodes[value.node]
        return not (operator(node.op).returns_tuple or node.when or value in self.data_sized)

    def _entangled(self, members: list[Value], last_write: int) -> list[range]:
        """The cuts that would part values which must see each other's in-place changes."""
        results = sorted(value.node for value in members if isinstance(value, Result))
        if len(results) < len(members):
            uses = [use for value in members for use in self.uses[value]]
            return [range(min(uses) + 1, max(uses) + 1)]
        barred, alive_until = [], -1
        for node in results:
            last_use = self.last_use(Result(node))
            if node < last_write and alive_until > node:
                barred.append(range(node + 1, last_use + 1))
            alive_until = max(alive_until, last_use)
        return barred
