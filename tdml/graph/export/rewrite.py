"""Edits to a freshly converted graph, before its cuts are chosen."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from tdml.graph.flow import Flow
from tdml.graph.ir import Argument, Graph, Item, Node, Result, Value
from tdml.graph.operators import is_random, reads, writes


def without_dead_nodes(graph: Graph) -> Graph:
    """Random nodes stay, so that the graph draws what the model draws and can be compared."""
    live: set[Value] = set(graph.outputs.values())
    kept = []
    for index, node in reversed(list(enumerate(graph.nodes))):
        if Result(index) in live or writes(node) or is_random(node):
            live.update(reads(node))
            kept.append(index)
    return _rebuild(graph, kept[::-1], {}, {})


def writing_to_copies(graph: Graph, protected: Collection[Value]) -> Graph:
    """The graph, with each protected value that it would change copied before its first use."""
    flow = Flow(graph)
    copies: dict[int, list[Value]] = {}
    for value in protected:
        if flow.writer(value) is not None:
            copies.setdefault(flow.uses[value][0], []).append(value)
    return _rebuild(graph, range(len(graph.nodes)), copies, {}) if copies else graph


def assigning(graph: Graph, assigned: Mapping[Value, Result]) -> Graph:
    """The graph, with each new value stored in its buffer as soon as the old one has been read.

    Readers get a copy, because autograd may need the old value after it has been overwritten.
    """
    flow = Flow(graph)
    copies: dict[int, list[Value]] = {}
    stores: dict[int, list[tuple[Value, Result]]] = {}
    for buffer, result in assigned.items():
        if buffer in flow.uses:
            copies.setdefault(flow.uses[buffer][0], []).append(buffer)
        ready = max(result.node, flow.last_use(buffer), flow.writer(result) or 0)
        stores.setdefault(ready, []).append((buffer, result))
    return _rebuild(graph, range(len(graph.nodes)), copies, stores) if assigned else graph


def _rebuild(
    graph: Graph,
    kept: Collection[int],
    copies: Mapping[int, list[Value]],
    stores: Mapping[int, list[tuple[Value, Result]]],
) -> Graph:
    """Keep the given nodes, with `copies` made before them and `stores` after."""
    moved: dict[Value, Result] = {}
    nodes: list[Node] = []

    def item(old: Item) -> Item:
        return moved.get(old, old) if isinstance(old, Value) else old

    def argument(old: Argument) -> Argument:
        return tuple(map(item, old)) if isinstance(old, tuple) else item(old)

    for index in kept:
        node = graph.nodes[index]
        for value in copies.get(index, ()):
            moved[value] = Result(len(nodes))
            nodes.append(Node("clone.default", {"self": value}, node.layer))
        moved[Result(index)] = Result(len(nodes))
        nodes.append(replace(node, args={name: argument(a) for name, a in node.args.items()}))
        for buffer, result in stores.get(index, ()):
            args: dict[str, Argument] = {"self": buffer, "src": moved[result]}
            nodes.append(Node("copy_.default", args, node.layer, no_grad=True))
    return Graph(tuple(nodes), {name: moved[result] for name, result in graph.outputs.items()})
