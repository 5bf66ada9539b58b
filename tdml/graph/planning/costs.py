"""What each block of a graph, between one cut and the next, costs to run."""

from collections.abc import Collection
from itertools import pairwise

from msgspec.structs import replace

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.core import Record
from tdml.graph.flow import Flow
from tdml.graph.ir import Graph, Program, State
from tdml.graph.planning.dry_run import dry_run
from tdml.graph.planning.experts import Routing
from tdml.graph.shapes import BatchShape, costliest

_COSTS = ("activation_bytes", "flops", "crossing_bytes", "working_bytes")


class Block(Record, frozen=True):
    """The nodes from the previous block's `stop` to this one's. Costs are for one micro-batch."""

    stop: int
    layer: str
    tensors: tuple[str, ...]
    activation_bytes: int
    """Kept from the forward pass until the backward pass."""
    flops: int
    """Forwards and, where a gradient is needed, backwards."""
    crossing_bytes: int
    """Sent on, if a stage ends here."""
    working_bytes: int = 0
    """The most that one node needs while it runs."""
    last_layer: str = ""
    exposes_rows: bool = False
    """Whether a data column itself is among what is sent on."""


def measure(
    program: Program,
    graph: Graph,
    shapes: Collection[BatchShape],
    cuttable: bool = True,
    arithmetic: Arithmetic = NATIVE,
) -> tuple[Block, ...]:
    """The graph's blocks, each cost at its worst over micro-batches of the given shapes.

    There is one block in all if not `cuttable`. No tensor is allocated. A node that cannot run,
    or is over a limit, raises `FormatError`.
    """
    measured = (
        _blocks(program, graph, s, cuttable, arithmetic) for s in costliest(program.columns, shapes)
    )
    return tuple(
        replace(alike[0], **{cost: max(getattr(each, cost) for each in alike) for cost in _COSTS})
        for alike in zip(*measured, strict=True)
    )


def _blocks(
    program: Program, graph: Graph, shape: BatchShape, cuttable: bool, arithmetic: Arithmetic
) -> list[Block]:
    run, flow = dry_run(program, graph, shape, arithmetic.power), Flow(graph)
    saved = {State(tensor.name) for tensor in program.tensors if tensor.keys}
    blocks, routing = [], Routing(flow, run)
    for start, stop in pairwise([0, *(graph.cuts if cuttable else ()), len(graph.nodes)]):
        costs, (spare_bytes, spare_flops) = run.costs[start:stop], routing.spare(start, stop)
        used = {value for values in flow.reads[start:stop] for value in values}
        layers = [
            graph.nodes[index].layer or next(v.name for v in flow.reads[index] if v in saved)
            for index in range(start, stop)
            if not saved.isdisjoint(flow.reads[index])
        ] or ["model"]
        blocks.append(
            Block(
                stop=stop,
                layer=layers[0],
                tensors=tuple(sorted(value.name for value in used if isinstance(value, State))),
                activation_bytes=sum(cost.saved_bytes for cost in costs) - spare_bytes,
                flops=sum(cost.flops for cost in costs) - spare_flops,
                crossing_bytes=sum(s.size_bytes for s in run.boundaries.get(stop, {}).values()),
                working_bytes=max(
                    cost.working_bytes + arithmetic.scratch_copies * cost.handled_bytes
                    for cost in costs
                ),
                last_layer=layers[-1],
                exposes_rows=any(map(flow.is_raw, flow.crossing(stop))),
            )
        )
    return blocks
