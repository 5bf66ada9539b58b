"""Turns nodes into calls whose constant arguments are worked out once for each batch size."""

import operator as arithmetic
from collections.abc import Callable
from typing import Any

import torch

from tdml.errors import FormatError
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Argument, Formula, Node, Result, Symbol, Value
from tdml.graph.operators import LOCAL_PARAMETERS, SYMBOLS, is_random, operator

_ARITHMETIC: dict[str, Callable[..., int | float]] = {
    "add": arithmetic.add,
    "sub": arithmetic.sub,
    "mul": arithmetic.mul,
    "div": arithmetic.truediv,
    "floordiv": arithmetic.floordiv,
    "mod": arithmetic.mod,
    "min": min,
    "max": max,
    "pow": lambda base, exponent: float(base) ** exponent,
    "int": int,
}


def evaluate(term: int | float | Formula, rows: int) -> int | float:
    if not isinstance(term, Formula):
        return term
    if term.op == "rows":
        return rows
    try:
        number = _ARITHMETIC[term.op](*(evaluate(inner, rows) for inner in term.terms))
        if -(2**63) <= number < 2**63:
            return number
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise FormatError(f"A size in the graph has no usable value for a batch of {rows} rows.")


class _Slot(str):
    """The name of a value, in a list argument that is filled in at each call."""


class Call:
    """One node, ready to run on a table of values keyed by `name_of`."""

    __slots__ = ("_args", "_call", "_kwargs", "_late", "_slots", "dead", "index", "name", "random")

    def __init__(self, flow: Flow, index: int, rows: int, device: torch.device) -> None:
        node, result = flow.graph.nodes[index], Result(index)
        self.index = index
        self.name = name_of(result)
        self.random = is_random(node)
        self.dead = tuple(
            {name_of(v) for v in (*flow.reads[index], result) if flow.last_use(v) <= index}
        )
        call = operator(node.op).call
        self._call = torch.no_grad()(call) if node.no_grad else call
        self._args, self._kwargs = _bind(node, rows, device)
        self._slots = [(i, str(a)) for i, a in enumerate(self._args) if isinstance(a, _Slot)]
        self._late = any(map(_holds_slot, self._kwargs.values())) or any(
            isinstance(argument, list) and _holds_slot(argument) for argument in self._args
        )

    def __call__(self, values: dict[str, Any]) -> Any:
        if self._late:
            kwargs = {name: _fill(argument, values) for name, argument in self._kwargs.items()}
            return self._call(*_fill(self._args, values), **kwargs)
        args = self._args.copy()
        for position, name in self._slots:
            args[position] = values[name]
        return self._call(*args, **self._kwargs)


def _bind(node: Node, rows: int, device: torch.device) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for place, parameter in enumerate(operator(node.op).parameters):
        if parameter.name == "device":
            argument: Any = device
        elif parameter.name in node.args:
            argument = _resolve(node.args[parameter.name], rows)
        elif parameter.name in LOCAL_PARAMETERS and parameter.required:
            argument = None
        else:
            continue
        if place == len(args) and not parameter.keyword_only:
            args.append(argument)
        else:
            kwargs[parameter.name] = argument
    return args, kwargs


def _resolve(argument: Argument, rows: int) -> Any:
    if isinstance(argument, tuple):
        return [_resolve(item, rows) for item in argument]
    if isinstance(argument, Value):
        return _Slot(name_of(argument))
    if isinstance(argument, Formula):
        return evaluate(argument, rows)
    return SYMBOLS[argument.name] if isinstance(argument, Symbol) else argument


def _holds_slot(argument: Any) -> bool:
    if isinstance(argument, list):
        return any(isinstance(item, _Slot) for item in argument)
    return isinstance(argument, _Slot)


def _fill(argument: Any, values: dict[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_fill(item, values) for item in argument]
    return values[argument] if isinstance(argument, _Slot) else argument
