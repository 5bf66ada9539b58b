"""Edits to a freshly converted graph, before its cuts are chosen."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from msgspec.structs import replace

from tdml.graph.flow import Flow
from tdml.graph.ir import Argument, Formula, Graph, Node, Result, Value
from tdml.graph.operators import is_random, reads, writes

_Stores = dict[int, list[tuple[Value, Result]]]
"""The buffers to overwrite after a node, each with its new value."""


def reading(node: Node, new: Callable[[Value], Any]) -> Node:
    """The node, with each value that it reads replaced by what `new` gives for it."""

    def argument(old: Any) -> Any:
        if isinstance(old, tuple):
            return tuple(map(argument, old))
        if isinstance(old, Formula):
            return Formula(old.op, argument(old.terms))
        return new(old) if isinstance(old, Value) else old

    args = {name: argument(old) for name, old in node.args.items()}
    return replace(node, args=args, when=argument(node.when))


def without_dead_nodes(graph: Graph) -> Graph:
    """Random nodes stay, so that the graph draws what the model draws and can be compared."""
    live: set[Value] = set(graph.outputs.values())
    kept = []
    for index, node in reversed(list(enumerate(graph.nodes))):
        if Result(index) in live or writes(node) or is_random(node):
            live.update(reads(node))
            kept.append(index)
    return _rebuild(graph, kept[::-1], [], {})


def writing_to_copies(graph: Graph, protected: Collection[Value]) -> Graph:
    """The graph, with each protected value that it would change copied before its first use."""
    flow = Flow(graph)
    changed = [value for value in protected if flow.writer(value) is not None]
    return _rebuild(graph, range(len(graph.nodes)), changed, {})


def assigning(graph: Graph, assigned: Mapping[Value, Result], order: Collection[int]) -> Graph:
    """The graph, with each new value stored in its buffer as soon as the old one has been read.

    Readers get a copy, because autograd may need the old value after it has been overwritten.
    The nodes run in the given order.
    """
    flow = Flow(graph)
    stores: _Stores = {}
    for buffer, result in assigned.items():
        ready = max(result.node, flow.last_use(buffer), flow.writer(result) or 0)
        stores.setdefault(ready, []).append((buffer, result))
    return _rebuild(graph, order, list(assigned), stores)


def _rebuild(graph: Graph, kept: Collection[int], copied: list[Value], stores: _Stores) -> Graph:
    """Keep the given nodes. Each of `copied` is cloned before its first use."""
    moved: dict[Value, Result] = {}
    nodes: list[Node] = []

    for index in kept:
        node = graph.nodes[index]
        first_read = [value for value in reads(node) if value not in moved]
        for value in [each for each in copied if each in first_read]:
            moved[value] = Result(len(nodes))
            nodes.append(Node("clone.default", {"self": value}, node.layer))
        moved[Result(index)] = Result(len(nodes))
        nodes.append(reading(node, lambda old: moved.get(old, old)))
        for buffer, result in stores.get(index, ()):
            args: dict[str, Argument] = {"self": buffer, "src": moved[result]}
            nodes.append(Node("copy_.default", args, node.layer, no_grad=True))
    return Graph(tuple(nodes), {name: moved[result] for name, result in graph.outputs.items()})
