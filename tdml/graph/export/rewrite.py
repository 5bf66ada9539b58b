"""Edits to a freshly converted graph, before its cuts are chosen."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from tdml.graph.flow import Flow
from tdml.graph.ir import Argument, Graph, Item, Node, Result, Value
from tdml.graph.operators import is_random, reads, writes

_Stores = dict[int, list[tuple[Value, Result]]]
"""The buffers to overwrite after a node, each with its new value."""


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

    def item(old: Item) -> Item:
        return moved.get(old, old) if isinstance(old, Value) else old

    def argument(old: Argument) -> Argument:
        return tuple(map(item, old)) if isinstance(old, tuple) else item(old)

    for index in kept:
        node = graph.nodes[index]
        first_read = [value for value in reads(node) if value not in moved]
        for value in [each for each in copied if each in first_read]:
            moved[value] = Result(len(nodes))
            nodes.append(Node("clone.default", {"self": value}, node.layer))
        moved[Result(index)] = Result(len(nodes))
        nodes.append(replace(node, args={name: argument(a) for name, a in node.args.items()}))
        for buffer, result in stores.get(index, ()):
            args: dict[str, Argument] = {"self": buffer, "src": moved[result]}
            nodes.append(Node("copy_.default", args, node.layer, no_grad=True))
    return Graph(tuple(nodes), {name: moved[result] for name, result in graph.outputs.items()})
