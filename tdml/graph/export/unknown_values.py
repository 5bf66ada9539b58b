"""Whether a forward pass needs the old value of a variable, found by running it without one."""

import ast
import inspect
import linecache
import re
from collections import deque
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor

from tdml.core import JobError
from tdml.graph.export import tracing
from tdml.graph.export.objective import Objective
from tdml.graph.export.python_state import Variable, preserved

_ADDING = frozenset({"append", "appendleft", "extend", "insert", "update"})
_LOGGING = re.compile(
    r"print|debug|info|warn|warning|error|log"
    r"|(log|add)_(dict|(metric|scalar|image|figure|histogram)s?|text|audio|video|table)"
)


def first_needed(
    objective: Objective, columns: list[Tensor], changing: list[Variable], any_branch: bool = False
) -> Variable | None:
    """A variable whose old value matters. A tally or a log that is only added to is harmless.

    With `any_branch`, so is every `if`.
    """
    touched: list[Variable] = []
    with preserved(changing):
        for variable in changing:
            variable.set(_Unknown(variable, touched, any_branch))
        try:
            tracing.call(objective, columns)
        except (_NeededError, JobError):
            return (touched or changing)[-1]
    return None


class _NeededError(BaseException):
    """No `Exception`, which a model might catch."""


class _Unknown:
    """Stands for a value. All that is computed from it is unknown too, and nothing may need it."""

    def __init__(self, variable: Variable, touched: list[Variable], any_branch: bool) -> None:
        vars(self).update(_variable=variable, _touched=touched, _kind=type(variable.get()))
        vars(self).update(_any_branch=any_branch)

    def _spread(self, *_: object, **__: object) -> "_Unknown":
        return self

    def _needed(self, *_: object) -> NoReturn:
        self._touched.append(self._variable)
        raise _NeededError

    def __bool__(self) -> bool:
        return False if self._any_branch or _only_logs(inspect.currentframe()) else self._needed()

    def __int__(self) -> int:
        return 1 if _only_logs(inspect.currentframe()) else self._needed()

    def __float__(self) -> float:
        return 1.0 if _only_logs(inspect.currentframe()) else self._needed()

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
for _name in ["index", "len", "iter", "next", "contains", "hash"]:
    setattr(_Unknown, f"__{_name}__", _Unknown._needed)


def _only_logs(callee: FrameType | None) -> bool:
    """Whether the caller is in a call that logs, or at an `if` that does nothing but log."""
    if not (frame := callee and callee.f_back):
        return False
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return False

    def holds(node: ast.expr | ast.stmt) -> bool:
        return node.lineno <= frame.f_lineno <= (node.end_lineno or 0)

    functions = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and holds(n)]
    scope = functions[-1] if functions else tree
    for node in ast.walk(scope):
        if (isinstance(node, ast.If) and holds(node.test)) or (
            isinstance(node, ast.Expr) and holds(node)
        ):
            within = set(ast.walk(node))
            outside = {
                name for each in ast.walk(scope) if each not in within for name in _names(each)
            }
            return _is_logging(node, outside)
    return False


def _names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Global | ast.Nonlocal):
        yield from node.names


def _is_logging(node: ast.AST, outside: set[str]) -> bool:
    """On the way it may set local variables, other than those used `outside`."""
    match node:
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))):
            return bool(_LOGGING.fullmatch(name))
        case ast.Name(name):
            return name not in outside
        case ast.If(body=body, orelse=orelse):
            return all(_is_logging(each, outside) for each in body + orelse)
        case ast.With(body=body):
            return all(_is_logging(each, outside) for each in body)
        case ast.Assign(targets) | ast.Tuple(targets):
            return all(_is_logging(each, outside) for each in targets)
    return False
