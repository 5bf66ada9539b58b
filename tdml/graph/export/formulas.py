"""Rewrites the tracer's SymPy expressions as formulas."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from tdml.core import FormatError
from tdml.graph.ir import Formula

Sizes = Mapping[Any, Formula]
"""What each of the tracer's symbols stands for."""

_OPERATIONS: dict[str, Any] = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Min": "min",
    "Max": "max",
    "IntTrueDiv": "div",
    "FloatTrueDiv": "div",
    "FloatPow": "pow",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "And": "min",
    "Or": "max",
}
_MIRRORED = {"StrictGreaterThan": "StrictLessThan", "GreaterThan": "LessThan"}


def formula_of(expression: Any, sizes: Sizes) -> int | float | Formula:
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if expression.is_Boolean and not expression.args:
        return bool(expression)
    if expression.is_Symbol:
        if expression not in sizes:
            raise FormatError("It reads a size out of the data, and that size has no bound.")
        return sizes[expression]
    kind = type(expression).__name__
    terms = [formula_of(term, sizes) for term in expression.args]
    if kind == "ToFloat":
        return Formula("mul", (terms[0], 1.0))
    if kind == "OpaqueUnaryFn_sqrt":
        return Formula("pow", (terms[0], 0.5))
    if kind == "TruncToInt":
        return Formula("int", (terms[0],))
    if kind in ("FloorToInt", "CeilToInt"):
        sign = 1 if kind == "FloorToInt" else -1
        floor = Formula("floordiv", (Formula("mul", (terms[0], sign)), 1))
        return Formula("int", (Formula("mul", (floor, sign)),))
    if kind == "Pow" and isinstance(terms[1], int) and terms[1] > 0:
        kind, terms = "Mul", [terms[0]] * terms[1]
    if kind in ("Add", "Mul", "Min", "Max") and expression.is_integer:
        terms.sort(key=repr)  # SymPy's order follows the symbols, which differ between traces
    if kind in _MIRRORED:
        kind, terms = _MIRRORED[kind], terms[::-1]
    if kind not in _OPERATIONS:
        raise FormatError(f"It computes {expression} from the batch's shape, which a graph cannot.")
    return reduce(lambda left, right: Formula(_OPERATIONS[kind], (left, right)), terms)
