"""Statistics of a batch that only say which rows go where, and so couple no row to another."""

from collections.abc import Mapping

import torch

from tdml.core import FormatError
from tdml.graph.allowed import CHOOSE, GROUPED_MM
from tdml.graph.export.converted import Traced
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Node, Result, Value
from tdml.graph.operators import is_random, operands
from tdml.graph.runtime.interpreter import Call
from tdml.graph.shapes import BatchShape

_COUNTS = (0, 1, 2, 2**16)


def routing_values(flow: Flow, tensors: Mapping[Value, Traced]) -> set[Value]:
    """Where each expert's rows end, and the tests for an expert that has none."""
    nodes, found = flow.graph.nodes, set[Value]()
    for node in nodes:
        ends = node.args["offs"] if node.op == GROUPED_MM else None
        while isinstance(ends, Result) and ends in tensors and not tensors[ends].row_dimensions:
            found.add(ends)
            ends = next(iter(operands(nodes[ends.node])), None)

    def only_fills(choice: Node, mask: Value) -> bool:
        """Whether the branch gives what it was given, with the selected rows written into it."""
        taken = choice.args["self"]
        node = nodes[taken.node] if isinstance(taken, Result) else choice
        masks = (tensors[each].mask for each in operands(node) if each in tensors)
        return node.args.get("self") == choice.args["other"] and mask in masks

    for condition in {node.when for node in nodes if node.when}:
        if test := tested_mask(flow, tensors, condition):
            users = (nodes[index] for index in flow.uses[condition])
            if all(only_fills(each, test[0]) for each in users if each.op == CHOOSE):
                found.update(test[1])
    return found


def tested_mask(
    flow: Flow, tensors: Mapping[Value, Traced], condition: Result
) -> tuple[Value, list[Result]] | None:
    """The mask that has an item just when `condition` holds, and the steps between them."""
    steps: list[Result] = []
    source: Value = condition
    while not (traced := tensors.get(source)) or not traced.row_dimensions:
        if not isinstance(source, Result) or is_random(node := flow.graph.nodes[source.node]):
            return None
        if len(read := set(operands(node))) != 1:
            return None
        steps.insert(0, source)
        source = read.pop()
    if not traced.mask and traced.dtype != torch.bool:
        return None
    try:
        answers = [_answer(flow, steps, source, traced, count) for count in _COUNTS]
    except (FormatError, IndexError, RuntimeError):
        return None
    return (traced.mask or source, steps) if answers == [n > 0 for n in _COUNTS] else None


def _answer(flow: Flow, steps: list[Result], source: Value, traced: Traced, count: int) -> object:
    """The condition when `count` items are selected. A selection's values must not matter."""
    if traced.mask:
        given = [torch.full((count, 1), filler, dtype=traced.dtype) for filler in (0, 1)]
    else:
        given = [torch.arange(_COUNTS[-1]) < count]
    calls = [Call(flow, step.node, BatchShape(2), torch.device("cpu")) for step in steps]
    answers = set()
    for tensor in given:
        values = {name_of(source): tensor}
        for call in calls:
            values[call.name] = call.run(values)
        answers.add(bool(values[calls[-1].name]))
    return answers.pop() if len(answers) == 1 else None
