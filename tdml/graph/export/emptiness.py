"""Recognises a condition that only asks whether a mask selects anything, however it is written."""

from collections.abc import Mapping

import torch

from tdml.core import FormatError
from tdml.graph.export.convert import Traced
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Result, Value
from tdml.graph.operators import is_random, operands
from tdml.graph.runtime.interpreter import Call
from tdml.graph.shapes import BatchShape

_COUNTS = (0, 1, 2, 2**16)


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
