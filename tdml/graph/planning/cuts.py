"""Chooses the narrow points at which a graph may be cut into stages.

A cut never separates the uses of a buffer, a tuple from its items, or a view from a tensor that is
later changed in place. Whatever a later stage needs crosses it, masks and skip connections too.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from tdml.graph.export.objective import LOSS_LAYER
from tdml.graph.flow import Flow, totals_by_cut
from tdml.graph.ir import Graph, Input, Program, Result, State, Value
from tdml.graph.limits import MAX_CROSSING, MAX_CUTS
from tdml.graph.planning.dry_run import dry_run
from tdml.graph.planning.experts import Routing
from tdml.graph.shapes import BatchShape, spec_of

_NEIGHBOURS = 8
_ENOUGH_CUTS = 7


def choose_cuts(program: Program, graph: Graph, shape: BatchShape) -> tuple[int, ...]:
    """The narrowest legal cut between each layer with weights and the next, thinned if many."""
    flow, run = Flow(graph), dry_run(program, graph, shape)
    costs = run.costs
    weights = {State(t.name): t.spec.size_bytes for t in program.tensors if t.keys}
    anchors = _anchors(flow, weights)
    if len(anchors) < 2:
        return ()
    sizes: dict[Value, int] = {Input(c.name): spec_of(c, shape).size_bytes for c in program.columns}
    sizes |= {Result(index): cost.result_bytes for index, cost in enumerate(costs)}
    spans, count = flow.spans(tail=anchors[-1]), len(graph.nodes)
    width_bytes = totals_by_cut(count, [(span, sizes[value]) for value, span in spans.items()])
    tensors = totals_by_cut(count, [(span, 1) for span in spans.values()])
    raw = totals_by_cut(count, [(span, flow.is_raw(value)) for value, span in spans.items()])
    stranded = {cut for node in run.unsendable for cut in spans.get(Result(node), ())}
    # A stage with only some of a router's experts would have to plan for all of its tokens too.
    stranded.update(cut for span in Routing(flow, run).spans() for cut in span)
    # Stages that share a weight exchange zeros where the loop would have no gradient for it.
    for uses in (flow.uses[weight] for weight in weights.keys() & flow.uses.keys()):
        if all(graph.nodes[use].when for use in uses):
            stranded.update(range(uses[0] + 1, uses[-1] + 1))
    legal = {cut for cut in flow.legal_cuts() - stranded if 0 < tensors[cut] <= MAX_CROSSING}

    cuts = []
    for before, after in pairwise(anchors):
        # Stop at the next layer's first weight, so that a norm's counter stays with the norm.
        first = next(
            index
            for index in range(before + 1, after + 1)
            if index == after or not weights.keys().isdisjoint(flow.reads[index])
        )
        if options := legal.intersection(range(before + 1, first + 1)):
            cuts.append(min(options, key=lambda cut: (raw[cut], width_bytes[cut], -cut)))

    # Masks and positions accompany every layer alike, so only activations make a cut wide.
    learnt = flow.downstream(weights)
    activations = totals_by_cut(count, [(span, value in learnt) for value, span in spans.items()])
    narrow = _without_bumps(cuts, activations)
    flops = [cost.flops for cost in costs]
    held = [sum(weights.get(v, 0) for v in values if isinstance(v, State)) for values in flow.reads]
    all_flops, all_held = max(sum(flops), 1), max(sum(held), 1)
    shares = (f / all_flops + h / all_held for f, h in zip(flops, held, strict=True))
    load = list(accumulate(shares, initial=0.0))
    return _thinned(narrow if len(narrow) >= _ENOUGH_CUTS else cuts, load, width_bytes)


def _anchors(flow: Flow, weights: Iterable[State]) -> list[int]:
    """The model's nodes at which a weight, or something made from weights alone, meets the data."""
    from_data = flow.downstream(value for value in flow.uses if isinstance(value, Input))
    from_weights = flow.downstream(weights) - from_data
    return [
        index
        for index, node in enumerate(flow.graph.nodes)
        if Result(index) in from_data
        and node.layer != LOSS_LAYER
        and not from_weights.isdisjoint(flow.reads[index])
    ]


def _without_bumps(cuts: list[int], tensors: Sequence[int]) -> list[int]:
    """Drop the cuts that have a narrower one close by on each side, as in a residual block."""

    def has_narrower(cut: int, others: list[int]) -> bool:
        return any(tensors[other] < tensors[cut] for other in others)

    return [
        cut
        for place, cut in enumerate(cuts)
        if not has_narrower(cut, cuts[max(place - _NEIGHBOURS, 0) : place])
        or not has_narrower(cut, cuts[place + 1 : place + 1 + _NEIGHBOURS])
    ]


def _thinned(cuts: list[int], load: Sequence[float], width_bytes: Sequence[int]) -> tuple[int, ...]:
    """Merge the lightest neighbouring blocks, and on a tie those joined widest."""
    ends = [0, *cuts, len(load) - 1]
    while len(ends) - 2 > MAX_CUTS:
        triples = zip(ends, ends[1:], ends[2:], strict=False)
        _, _, cut = min((load[b] - load[a], -width_bytes[cut], cut) for a, cut, b in triples)
        ends.remove(cut)
    return tuple(ends[1:-1])
