"""The one loop that runs a graph: in training, in the check of an export, and in a dry run."""

import operator as python
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.core import FormatError
from tdml.graph.branches import holds
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Argument, Formula, Node, Result, Symbol, Value
from tdml.graph.operators import (
    LOCAL_PARAMETERS,
    SYMBOLS,
    Parameter,
    is_random,
    items_in,
    operator,
    values_in,
)
from tdml.graph.runtime.portable_calls import portable_call
from tdml.graph.runtime.tiles import TILED_ARGUMENTS, tiled
from tdml.graph.selections import reads_data
from tdml.graph.shapes import BatchShape

Values = dict[str, Any]
"""What a graph has computed or been given, keyed by `name_of`."""
Power = Callable[[float, float], float]

_REMEMBERED_SHAPES = 64
_FORMULAS: dict[str, Callable[..., int | float]] = {
    "add": python.add,
    "sub": python.sub,
    "mul": python.mul,
    "div": python.truediv,
    "floordiv": python.floordiv,
    "mod": python.mod,
    "min": min,
    "max": max,
    "int": int,
    "lt": python.lt,
    "le": python.le,
    "eq": python.eq,
    "ne": python.ne,
}


def evaluate(
    term: Any, shape: BatchShape, values: Values | None = None, power: Power = NATIVE.power
) -> int | float:
    """A formula that reads a result needs `values`."""
    if not isinstance(term, Formula):
        return cast(int | float, term)
    if term.op in ("size", "item"):
        return _read(term, values)
    if term.op == "rows":
        return shape.rows
    if term.op == "length":
        return shape.lengths[int(evaluate(term.terms[0], shape))]
    try:
        first, *rest = (evaluate(inner, shape, values, power) for inner in term.terms)
        number = (
            power(float(first), *rest) if term.op == "pow" else _FORMULAS[term.op](first, *rest)
        )
        if -(2**63) <= number < 2**63:
            return number
    except (ArithmeticError, TypeError, ValueError):
        # A dry run makes up the numbers that are read from the data, and may divide by zero.
        if values and any(values[name_of(each)].is_meta for each in values_in(term)):
            return 1
    raise FormatError(f"A size in the graph has no usable value for a batch of {shape}.")


def _read(formula: Formula, values: Values | None) -> int | float:
    if values is None:
        raise FormatError("A size in the graph depends on the data.")
    result, *dimension = cast(Any, formula.terms)
    tensor: torch.Tensor = values[name_of(result)]
    if formula.op == "size":
        return int(tensor.size(*dimension))
    if tensor.is_meta:  # any number will do, since it can decide no size
        return 0.5 if tensor.is_floating_point() else 1
    return tensor.item()


class _Pending(NamedTuple):
    """A formula that is worked out at each call."""

    formula: Formula
    shape: BatchShape
    power: Power
    parameter: Parameter


class _Slot(str):
    """The name of a value, in a list argument that is filled in at each call."""


class Call:
    """One node, with its constant arguments worked out for one shape of batch."""

    def __init__(
        self,
        flow: Flow,
        index: int,
        shape: BatchShape,
        device: torch.device,
        arithmetic: Arithmetic = NATIVE,
        power: Power | None = None,
    ) -> None:
        """`power` is for formulas, if another's than that of `arithmetic`."""
        node, result = flow.graph.nodes[index], Result(index)
        self.node, self.index = node, index
        self.name = name_of(result)
        self.random = is_random(node)
        self.dead = tuple(
            {name_of(v) for v in (*flow.reads[index], result) if flow.last_use(v) <= index}
        )
        self.when = node.when and name_of(node.when)
        try:
            call = (portable_call if arithmetic.portable else _native_call)(flow, index, arithmetic)
            self._args, self._kwargs = _arguments(node, shape, device, power or arithmetic.power)
        except FormatError as error:
            raise type(error)(f"Layer {node.layer or 'model'!r} cannot run. {error}") from None
        self._call = torch.no_grad()(call) if node.no_grad else call
        self._slots = [(i, str(a)) for i, a in enumerate(self._args) if isinstance(a, _Slot)]
        others = [argument for argument in self._args if not isinstance(argument, _Slot)]
        self._late = _holds_slot([*others, *self._kwargs.values()])

    def run(self, values: Values) -> Any:
        if self._late:
            kwargs = {name: _fill(argument, values) for name, argument in self._kwargs.items()}
            return self._call(*_fill(self._args, values), **kwargs)
        args = self._args.copy()
        for position, name in self._slots:
            args[position] = values[name]
        return self._call(*args, **self._kwargs)


def _native_call(flow: Flow, index: int, arithmetic: Arithmetic) -> Callable[..., Any]:
    node = flow.graph.nodes[index]
    call, rows = arithmetic.operator(node.op, operator(node.op).call), TILED_ARGUMENTS.get(node.op)
    if rows and node.args[rows] in flow.data_sized:
        return tiled(call, [each.name for each in operator(node.op).parameters].index(rows))
    return call


def interpret(
    calls: Iterable[Call], values: Values, run: Callable[[Call, Values], Any] = Call.run
) -> None:
    """Add each call's result to `values`, and drop each value after its last use.

    A node whose condition does not hold is skipped, and its result is None.
    To observe or wrap the nodes, pass a `run` that calls `Call.run` and returns the result.
    """
    for call in calls:
        try:
            skipped = call.when and not holds(values[call.when])
            values[call.name] = None if skipped else run(call, values)
        except Exception as error:
            error.add_note(f"Raised by {call.node.op} in layer {call.node.layer or 'model'!r}.")
            raise
        for name in call.dead:
            del values[name]


def bind(
    flow: Flow, shape: BatchShape, device: torch.device, power: Power | None = None
) -> list[Call]:
    return [Call(flow, index, shape, device, power=power) for index in range(len(flow.graph.nodes))]


class Bindings:
    """Some nodes as calls, for batches of any shape. Few calls differ between two shapes."""

    def __init__(
        self, flow: Flow, indices: Sequence[int], device: torch.device, arithmetic: Arithmetic
    ) -> None:
        self._indices = indices
        self._call = partial(Call, flow, device=device, arithmetic=arithmetic)
        self._varying = [n for n, index in enumerate(indices) if _varies(flow.graph.nodes[index])]
        self._recent: dict[BatchShape, list[Call]] = {}

    def __getitem__(self, shape: BatchShape) -> list[Call]:
        if shape not in self._recent:
            if oldest := next(iter(self._recent), None):
                calls = self._recent[oldest].copy()
                for place in self._varying:
                    calls[place] = self._call(self._indices[place], shape)
                if len(self._recent) == _REMEMBERED_SHAPES:
                    del self._recent[oldest]
            else:
                calls = [self._call(index, shape) for index in self._indices]
            self._recent[shape] = calls
        return self._recent[shape]


def _varies(node: Node) -> bool:
    return any(isinstance(item, Formula) for each in node.args.values() for item in items_in(each))


def _arguments(
    node: Node, shape: BatchShape, device: torch.device, power: Power
) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for place, parameter in enumerate(operator(node.op).parameters):
        if parameter.name == "device":
            argument: Any = device
        elif parameter.name in node.args:
            argument = _resolve(node.args[parameter.name], shape, power, parameter)
        elif parameter.name in LOCAL_PARAMETERS and parameter.required:
            argument = None
        else:
            continue
        if place == len(args) and not parameter.keyword_only:
            args.append(argument)
        else:
            kwargs[parameter.name] = argument
    return args, kwargs


def _resolve(argument: Argument, shape: BatchShape, power: Power, parameter: Parameter) -> Any:
    if isinstance(argument, tuple):
        return [_resolve(item, shape, power, parameter) for item in argument]
    if isinstance(argument, Value):
        return _Slot(name_of(argument))
    if isinstance(argument, Formula):
        if reads_data(argument):
            return _Pending(argument, shape, power, parameter)
        return parameter.number(evaluate(argument, shape, power=power))
    return SYMBOLS[argument.name] if isinstance(argument, Symbol) else parameter.number(argument)


def _holds_slot(argument: Any) -> bool:
    if isinstance(argument, list):
        return any(map(_holds_slot, argument))
    return isinstance(argument, _Slot | _Pending)


def _fill(argument: Any, values: Values) -> Any:
    if isinstance(argument, list):
        return [_fill(item, values) for item in argument]
    if isinstance(argument, _Pending):
        formula, shape, power, parameter = argument
        return parameter.number(evaluate(formula, shape, values, power))
    return values[argument] if isinstance(argument, _Slot) else argument
