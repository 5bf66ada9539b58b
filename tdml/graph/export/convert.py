"""Rewrites what `torch.export` traced as the nodes of a graph."""

import math
import operator as python
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tdml.core import FormatError, JobError
from tdml.graph import torch_internals as internals
from tdml.graph.export.objective import LOSS_LAYER
from tdml.graph.ir import Formula, Node, Result, Symbol, Value
from tdml.graph.operators import GETITEM, LOCAL_PARAMETERS, SYMBOLS, operator
from tdml.graph.torch_internals import ASSERTIONS, AUTOCAST_REGION, GRAD_REGION

_SYMBOL_NAMES = {value: name for name, value in SYMBOLS.items()}
_SYMPY: dict[str, Any] = {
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
}
# Autocast has no rule for these, but has for the kernels that they come down to.
_CAST_INSIDE = frozenset({"einsum", "tensordot", "cross_entropy_loss", "nll_loss_nd"})
_FIXED_SHAPES = (
    "TDML must know every shape before a job runs. Keep shapes fixed, and select with "
    "torch.where, a mask that multiplies, or ignore_index."
)


Sizes = Mapping[Any, Formula]
"""What each of the tracer's symbols stands for."""


class Traced(NamedTuple):
    """What the tracer knows of a tensor."""

    dtype: torch.dtype
    row_dimensions: int
    """How many of its sizes follow the batch's rows."""
    single: bool
    """Whether it is one number."""


def convert(
    module: fx.GraphModule, inputs: Sequence[Value], sizes: Sizes
) -> tuple[tuple[Node, ...], list[Result], dict[Value, Traced]]:
    """The traced module's nodes, results and tensors. `inputs` stand for its placeholders."""
    converter = _Converter(sizes)
    returned = converter.inline(module, inputs, no_grad=False, autocast=False)
    results = [
        item if isinstance(item, Result) else converter.add(Node("clone.default", {"self": item}))
        for item in returned
    ]
    return tuple(converter.nodes), results, converter.tensors


class _Converter:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.nodes: list[Node] = []
        self.tensors: dict[Value, Traced] = {}

    def inline(
        self, module: fx.GraphModule, inputs: Sequence[Any], *, no_grad: bool, autocast: bool
    ) -> list[Any]:
        """Append the module's nodes, and those of its no_grad and autocast regions."""
        placeholders = module.graph.find_nodes(op="placeholder")
        known: dict[fx.Node, Any] = dict(zip(placeholders, inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                known[node] = getattr(module, node.target)
            elif node.op == "call_function":
                try:
                    known[node] = self._call(node, known, no_grad, autocast)
                except FormatError as error:
                    layer = _layer(node) or "model"
                    raise JobError(f"Cannot export layer {layer!r}. {error}") from None
            self._note(known.get(node), node.meta.get("val"))
        (results,) = module.graph.output_node().args
        return [_argument(result, known) for result in _listed(results)]

    def _call(self, node: fx.Node, known: dict[fx.Node, Any], no_grad: bool, autocast: bool) -> Any:
        name, example = getattr(node.target, "__name__", ""), node.meta.get("val")
        if name.startswith(ASSERTIONS) or isinstance(example, torch.SymBool | bool):
            return None
        if isinstance(example, torch.SymInt | torch.SymFloat):
            return _formula(internals.expression_of(example), self._sizes)
        if isinstance(example, int | float):
            return example
        if isinstance(example, Tensor) and _depends_on_data(example, self._sizes):
            raise FormatError(f"The shape that {name} returns depends on the data. {_FIXED_SHAPES}")
        if node.target is not python.getitem and name not in (GRAD_REGION, AUTOCAST_REGION):
            return self._aten(node, known, no_grad, autocast)
        args = [_argument(argument, known) for argument in node.args]
        if name == GRAD_REGION:
            return self.inline(args[1], args[2:], no_grad=not args[0], autocast=autocast)
        if name == AUTOCAST_REGION:
            return self.inline(args[4], args[5:], no_grad=no_grad, autocast=args[2])
        if isinstance(args[0], list):
            return args[0][args[1]]
        return self.add(Node(GETITEM, {"self": args[0], "index": args[1]}, _layer(node)))

    def _aten(self, node: fx.Node, known: dict[fx.Node, Any], no_grad: bool, cast: bool) -> Result:
        name = str(_without_out(node.target)).removeprefix("aten.")
        try:
            op = operator(name)
        except FormatError as error:
            raise FormatError(f"{error} Write the layer with standard PyTorch operators.") from None
        given = dict(zip((p.name for p in op.parameters), node.args, strict=False)) | node.kwargs
        if cast and (op.family in _CAST_INSIDE or internals.has_autocast_rule(node.target)):
            known = {source: known[source] for source in node.all_input_nodes}
            known |= self._casts(node, known, no_grad)
        args = {k: _argument(v, known) for k, v in given.items() if k not in LOCAL_PARAMETERS}
        out = args.pop("out", None)
        result = self.add(Node(name, args, _layer(node), no_grad))
        if out is None:
            return result
        return self.add(Node("copy_.default", {"self": out, "src": result}, _layer(node), no_grad))

    def _casts(self, node: fx.Node, known: dict[fx.Node, Any], no_grad: bool) -> dict[fx.Node, Any]:
        """Spell out what autocast would do, so that every device does the same."""
        dtype = _listed(node.meta["val"])[0].dtype
        casts = {}
        for source in node.all_input_nodes:
            found = getattr(source.meta.get("val"), "dtype", None)
            if found != dtype and found in (torch.float32, torch.bfloat16, torch.float16):
                args = {"self": known[source], "dtype": _argument(dtype, known)}
                casts[source] = self.add(Node("_to_copy.default", args, _layer(node), no_grad))
                self._note(casts[source], source.meta["val"])
        return casts

    def _note(self, value: object, example: Any) -> None:
        if isinstance(value, Value) and isinstance(example, Tensor):
            shape: Any = example.shape
            sizes = (internals.expression_of(n) for n in shape if isinstance(n, torch.SymInt))
            varying = [set(map(self._sizes.get, size.free_symbols)) for size in sizes]
            single = not any(varying) and example.numel() == 1
            by_rows = sum(Formula("rows") in each for each in varying)
            self.tensors[value] = Traced(example.dtype, by_rows, bool(single))

    def add(self, node: Node) -> Result:
        self.nodes.append(node)
        return Result(len(self.nodes) - 1)


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, tuple | list) else [items]


def _without_out(target: Any) -> Any:
    """The overload that returns its result, if `target` is one that writes it to `out`."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in internals.schema_of(overload).arguments]

    if not hasattr(target, "overloadpacket") or signature(target)[-1:] != [("out", "Tensor")]:
        return target
    overloads = (getattr(target.overloadpacket, name) for name in target.overloadpacket.overloads())
    return next((o for o in overloads if signature(o) == signature(target)[:-1]), target)


def _layer(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    inside = [path for path in paths if path.partition(".")[0] == "model"]
    if not inside:
        return LOSS_LAYER if paths else ""
    return str(inside[-1].partition(".")[2])


def _argument(argument: Any, known: Mapping[fx.Node, Any]) -> Any:
    if isinstance(argument, fx.Node):
        return known[argument]
    if isinstance(argument, tuple | list):
        return tuple(_argument(item, known) for item in argument)
    if isinstance(argument, float) and not math.isfinite(argument):
        return Symbol(str(argument))
    if argument is None or isinstance(argument, bool | int | float | str):
        return argument
    if argument not in _SYMBOL_NAMES:
        raise FormatError(f"A graph cannot hold the constant {argument!r}.")
    return Symbol(_SYMBOL_NAMES[argument])


def _depends_on_data(example: Any, sizes: Sizes) -> bool:
    own = [internals.expression_of(n) for n in example.shape if isinstance(n, torch.SymInt)]
    return any(symbol not in sizes for size in own for symbol in size.free_symbols)


def _formula(expression: Any, sizes: Sizes) -> int | float | Formula:
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if expression.is_Symbol:
        if expression not in sizes:
            raise FormatError(f"It reads a number or a size out of the data. {_FIXED_SHAPES}")
        return sizes[expression]
    kind = type(expression).__name__
    terms = [_formula(term, sizes) for term in expression.args]
    if kind == "ToFloat":
        return Formula("mul", (terms[0], 1.0))
    if kind == "OpaqueUnaryFn_sqrt":
        return Formula("pow", (terms[0], 0.5))
    if kind == "TruncToInt":
        return Formula("int", (terms[0],))
    if kind == "Pow" and isinstance(terms[1], int) and terms[1] > 0:
        kind, terms = "Mul", [terms[0]] * terms[1]
    if kind not in _SYMPY:
        raise FormatError(f"It computes {expression} from the batch's shape, which a graph cannot.")
    return reduce(lambda left, right: Formula(_SYMPY[kind], (left, right)), terms)
