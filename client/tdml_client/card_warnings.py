"""Warnings, before anything is paid, of layers that have no deterministic kernel on a card."""

from collections.abc import Collection, Iterable, Iterator

from tdml.arithmetic.portable.table import is_portable
from tdml.core import warn
from tdml.graph.flow import Flow
from tdml.graph.ir import Graph, Input, Node, Program, Result, State, Value
from tdml.graph.operators import values_in
from tdml.graph.planning.dry_run import dry_run
from tdml.graph.runtime.card_kernels import Remedy, remedy_for
from tdml.graph.shapes import BatchShape, longest, sizes_of
from tdml.protocol.metadata import listing_of, versions_of
from tdml.protocol.state import NodeState
from tdml.protocol.terms import Role
from tdml.training.spec import JobSpec

_NAMED_LAYERS = 5
_ELSEWHERE = "keep to nodes without one by allow and validator"


def warn_of_card_kernels(spec: JobSpec, nodes: Collection[NodeState]) -> None:
    """`nodes` are the job's validators, and the trainers that it could hire."""
    if spec.arithmetic.portable:
        return
    failing, slow = list[Node](), list[Node]()
    for role, graph in ((Role.TRAINER, spec.graph), (Role.VALIDATOR, spec.program.eval)):
        cards = [node for node in nodes if node.role is role and _has_card(node)]
        # The first release replaces no operator.
        outdated = any(versions_of(node) == (1,) for node in cards)
        for node, remedy in _remedies(spec.program, graph) if cards else ():
            if outdated or remedy is Remedy.NONE:
                failing.append(node)
            elif remedy is Remedy.CPU:
                slow.append(node)
    if failing:
        warn(
            f"PyTorch has no deterministic CUDA kernel for {_by_layer(failing)}. A node with a "
            "card could take this job, and will fail at it. "
            f"Change the model, or {_ELSEWHERE}.{_portable_advice(spec.program)}"
        )
    if slow := [node for node in slow if node not in failing]:
        warn(
            f"PyTorch has no deterministic CUDA kernel for {_by_layer(slow)}. A node with a card "
            "could take this job, and will copy to its CPU and back for that in every step, "
            f"which is slow.{_portable_advice(spec.program)}"
        )


def _has_card(node: NodeState) -> bool:
    return (listing := listing_of(node)) is not None and listing.hardware.device != "cpu"


def _remedies(program: Program, graph: Graph) -> Iterator[tuple[Node, Remedy]]:
    shape = BatchShape(2, longest(program.columns))
    ranks: dict[Value, int] = {State(t.name): len(t.spec.shape) for t in program.tensors}
    ranks |= {Input(c.name): len(sizes_of(c, shape)) for c in program.columns}
    ranks |= {Result(n): len(c.shape) for n, c in enumerate(dry_run(program, graph, shape).costs)}
    weights = (State(each.name) for each in program.tensors if each.role == "trainable")
    trained = Flow(graph).downstream(weights if graph is program.train else ())
    for index, node in enumerate(graph.nodes):
        rank = max((ranks[each] for each in values_in(node.args.get("self"))), default=0)
        has_gradient = Result(index) in trained and not node.no_grad
        if remedy := remedy_for(node, rank, has_gradient=has_gradient):
            yield node, remedy


def _by_layer(nodes: Iterable[Node]) -> str:
    found = (f"{node.op.partition('.')[0]} in layer {node.layer or 'model'!r}" for node in nodes)
    places = list(dict.fromkeys(found))
    rest = len(places) - _NAMED_LAYERS
    return ", ".join(places[:_NAMED_LAYERS]) + (f" and {rest} more" if rest > 0 else "")


def _portable_advice(program: Program) -> str:
    graphs = filter(None, (program.train, program.eval))
    covered = all(is_portable(node.op) for graph in graphs for node in graph.nodes)
    return ' arithmetic="portable" has its own form of every operator in the model.' * covered
