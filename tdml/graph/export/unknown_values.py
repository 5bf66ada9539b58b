"""Whether a forward pass needs the old value of a variable, found by running it without one."""

import ast
import inspect
import linecache
from collections import deque
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor

from tdml.core import JobError
from tdml.graph.export import tracing
from tdml.graph.export.objective import Objective
from tdml.graph.export.python_state import Variable, preserved

_ADDING = frozenset({"append", "appendleft", "extend", "insert", "update"})
_LOGGING = frozenset({"print", "debug", "info", "warn", "warning", "error", "log", "add_scalar"})


def first_needed(
    objective: Objective, columns: list[Tensor], changing: list[Variable]
) -> Variable | None:
    """A variable whose old value matters. A tally or a log that is only added to is harmless."""
    touched: list[Variable] = []
    with preserved(changing):
        for variable in changing:
            variable.set(_Unknown(variable, touched))
        try:
            tracing.call(objective, columns)
        except (_NeededError, JobError):
            return (touched or changing)[-1]
    return None


class _NeededError(BaseException):
    """No `Exception`, which a model might catch."""


class _Unknown:
    """Stands for a value. All that is computed from it is unknown too, and nothing may need it."""

    def __init__(self, variable: Variable, touched: list[Variable]) -> None:
        vars(self).update(_variable=variable, _touched=touched, _kind=type(variable.get()))

    def _spread(self, *_: object, **__: object) -> "_Unknown":
        return self

    def _needed(self, *_: object) -> NoReturn:
        self._touched.append(self._variable)
        raise _NeededError

    def __bool__(self) -> bool:
        frame = inspect.currentframe()
        if frame and frame.f_back and _only_logs(frame.f_back):
            return False
        return self._needed()

    def __format__(self, _: str) -> str:
        return "?"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _ADDING:
            return lambda *_, **__: None
        if name == "clear" and self._kind in (list, set, dict, deque):  # and then it is known
            return lambda: self._variable.set(self._kind())
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> "_Unknown":
        given = [*args, *(kwargs or {}).values()]
        items = [
            item for each in given for item in (each if type(each) in (list, tuple) else [each])
        ]
        unknown = next(item for item in items if isinstance(item, cls))
        unknown._touched.append(unknown._variable)
        name = getattr(func, "__name__", "")
        in_place = name.startswith(("__i", "__set")) or (name.endswith("_") and name[0] != "_")
        if in_place and isinstance(given[0], Tensor):
            unknown._needed()
        return unknown


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"]:
    setattr(_Unknown, f"__{_name}__", _Unknown._spread)
    setattr(_Unknown, f"__r{_name}__", _Unknown._spread)
for _name in [
    "neg",
    "abs",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "call",
    "getitem",
    "setitem",
    "setattr",
]:
    setattr(_Unknown, f"__{_name}__", _Unknown._spread)
for _name in ["int", "float", "index", "len", "iter", "next", "contains", "hash"]:
    setattr(_Unknown, f"__{_name}__", _Unknown._needed)


def _only_logs(frame: FrameType) -> bool:
    """Whether the frame is at an `if` that does nothing but log."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and node.lineno <= frame.f_lineno <= (
            node.test.end_lineno or 0
        ):
            return all(map(_is_logging, node.body + node.orelse))
    return False


def _is_logging(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))):
            return name in _LOGGING
    return False
