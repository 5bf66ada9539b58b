"""Rewrites what `torch.export` traced as the nodes of a graph."""

import math
import operator as python
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, fx

from tdml.core import FormatError, JobError
from tdml.core import torch_internals as internals
from tdml.core.torch_internals import ASSERTIONS, AUTOCAST_REGION, GRAD_REGION, MARK
from tdml.graph.allowed import GETITEM, GROUPED_MM, SELECTIONS
from tdml.graph.export.converted import Converted, Traced
from tdml.graph.export.decisions import MARK_PREFIX, Decision
from tdml.graph.export.formulas import Sizes, formula_of
from tdml.graph.export.objective import LOSS_LAYER
from tdml.graph.ir import Formula, Node, Result, Symbol, Value
from tdml.graph.operators import LOCAL_PARAMETERS, SYMBOLS, operator
from tdml.graph.selections import check_bounded, is_data_sized

_SYMBOL_NAMES = {value: name for name, value in SYMBOLS.items()}
# Autocast has no rule for these, but has for the kernels that they come down to.
_CAST_INSIDE = frozenset({"einsum", "tensordot", "cross_entropy_loss", "nll_loss_nd"})
_GROUPED_PRODUCTS = ("_grouped_mm.default", "transformers.grouped_mm_fallback.default")
_ITEMS = ("item.default", "_local_scalar_dense.default")
_WAYS_OUT = {"bincount": "Give it a minlength above any value."}


@dataclass(frozen=True)
class _Number:
    """A size or an item, which becomes a formula only if an operator takes it."""

    expression: Any


def convert(
    module: fx.GraphModule,
    inputs: Sequence[Value],
    outputs: Sequence[str],
    sizes: Sizes,
    decisions: Sequence[Decision],
) -> Converted:
    """`inputs` stand for the traced module's placeholders, and `outputs` name its results."""
    converter = _Converter(sizes)
    returned = converter.inline(module, inputs, no_grad=False, autocast=False)
    results = [
        item if isinstance(item, Result) else converter.add(Node("clone.default", {"self": item}))
        for item in returned
    ]
    made = {index: decisions[number] for index, number in converter.marks.items()}
    named = dict(zip(outputs, results, strict=True))
    return Converted(tuple(converter.nodes), named, converter.tensors, made)


class _Converter:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = dict(sizes)
        self._data_sized = set[Value]()
        self._masks: dict[Any, Value] = {}
        """For each symbol that counts what a mask selects, that mask."""
        self._latest_mask: Value | None = None
        self._ranks: dict[Value, int] = {}
        self.marks: dict[int, int] = {}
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
                    known[node] = self._sized(node, self._call(node, known, no_grad, autocast))
                except FormatError as error:
                    layer = _layer(node) or "model"
                    raise JobError(f"Cannot export layer {layer!r}. {error}") from None
            self._note(known.get(node), node.meta.get("val"))
        (results,) = module.graph.output_node().args
        return [_argument(result, known) for result in _listed(results)]

    def _call(self, node: fx.Node, known: dict[fx.Node, Any], no_grad: bool, autocast: bool) -> Any:
        name, example = getattr(node.target, "__name__", ""), node.meta.get("val")
        if name == MARK and (text := str(node.args[1])).startswith(MARK_PREFIX):
            self.marks[_argument(node.args[0], known).node] = int(text.removeprefix(MARK_PREFIX))
        if name.startswith(ASSERTIONS):
            return None
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            expression = internals.expression_of(example)
            if name in _ITEMS:  # read from a copy, since the tensor may be changed in place
                copy = Node("clone.default", {"self": _argument(node.args[0], known)}, _layer(node))
                item = Formula("item", (self.add(replace(copy, no_grad=True)),))
                self._note(item.terms[0], node.all_input_nodes[0].meta.get("val"))
                self._sizes |= dict.fromkeys(expression.free_symbols - self._sizes.keys(), item)
            return _Number(expression)
        if isinstance(example, int | float):
            return example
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

    def _aten(self, node: fx.Node, known: dict[fx.Node, Any], no_grad: bool, cast: bool) -> Any:
        name = str(_without_out(node.target)).removeprefix("aten.")
        if name in _GROUPED_PRODUCTS:
            return self._grouped_product(node, known, no_grad)
        try:
            op = operator(name)
        except FormatError as error:
            unbounded = any(map(self._unknown_symbols, _listed(node.meta.get("val"))))
            advice = "Compute it with other operators."
            raise FormatError(_unbounded(name) if unbounded else f"{error} {advice}") from None
        given = dict(zip((p.name for p in op.parameters), node.args, strict=False)) | node.kwargs
        if cast and (op.family in _CAST_INSIDE or internals.has_autocast_rule(node.target)):
            known = {source: known[source] for source in node.all_input_nodes}
            known |= self._casts(node, known, no_grad)
        kept = {k: v for k, v in given.items() if k not in LOCAL_PARAMETERS}
        args = {k: self._with_formulas(_argument(v, known)) for k, v in kept.items()}
        out = args.pop("out", None)
        if name == "slice.Tensor" and self.marks and _takes_all(args):
            return args["self"]  # one path's trace may have it, and another's not
        if name == "index.Tensor":
            places = (self._positions(each, _layer(node)) for each in args["indices"])
            args["indices"] = tuple(index for indices in places for index in indices)
        elif name in SELECTIONS:
            mask = "mask" if "mask" in args else next(iter(args))
            self._latest_mask = args[mask]
        elif op.family == "bincount" and not args.get("minlength"):
            raise FormatError(_unbounded(name))
        result = self.add(Node(name, args, _layer(node), no_grad))
        if out is None:
            return result
        return self.add(Node("copy_.default", {"self": out, "src": result}, _layer(node), no_grad))

    def _grouped_product(self, node: fx.Node, known: dict[fx.Node, Any], no_grad: bool) -> Result:
        """How transformers runs its experts: the tokens sorted by expert, in one call."""
        given = dict(zip(("self", "mat2", "offs", "bias", "out_dtype"), node.args, strict=False))
        args = {k: _argument(v, known) for k, v in (given | node.kwargs).items() if v is not None}
        if args.keys() != {"self", "mat2", "offs"}:
            raise FormatError("Its grouped_mm must have offs, and neither bias nor out_dtype.")
        return self.add(Node(GROUPED_MM, args, _layer(node), no_grad))

    def _positions(self, index: Value | None, layer: str) -> list[Value | None]:
        """A mask becomes the positions that it selects, so that a node sees the selection."""
        if index is None or self.tensors[index].dtype not in (torch.bool, torch.uint8):
            return [index]
        self._latest_mask = index
        found = self.add(Node("nonzero_numpy.default", {"self": index}, layer))
        axes = range(max(self._ranks[index], 1))
        return [self.add(Node(GETITEM, {"self": found, "index": axis}, layer)) for axis in axes]

    def _with_formulas(self, argument: Any) -> Any:
        if isinstance(argument, _Number):
            return formula_of(argument.expression, self._sizes)
        if isinstance(argument, tuple):
            return tuple(map(self._with_formulas, argument))
        return argument

    def _sized(self, node: fx.Node, value: Any) -> Any:
        """Note the sizes that a selection brings in, and say where the tracer knows it is over."""
        example = node.meta.get("val")
        if not isinstance(value, Result) or not isinstance(example, Tensor):
            return value
        sizes = _varying_sizes(example)
        for axis, size in sizes.items():
            if value in self._data_sized and size.is_Symbol and size not in self._sizes:
                self._sizes[size] = Formula("size", (value, axis))
                if self._latest_mask:
                    self._masks[size], self._latest_mask = self._latest_mask, None
        if self._unknown_symbols(example):
            raise FormatError(_unbounded(self.nodes[value.node].op))
        shape = tuple(
            formula_of(sizes[axis], self._sizes) if axis in sizes else size
            for axis, size in enumerate(example.shape)
        )
        fixed = Node("reshape.default", {"self": value, "shape": shape}, _layer(node))
        if value not in self._data_sized or is_data_sized(fixed, self._data_sized):
            return value
        self._note(value, example)
        return self.add(fixed)

    def _unknown_symbols(self, example: Any) -> set[Any]:
        sizes = _varying_sizes(example).values() if isinstance(example, Tensor) else ()
        return {symbol for size in sizes for symbol in size.free_symbols} - self._sizes.keys()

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
            sizes = _varying_sizes(example).values()
            by_rows, mask = 0, None
            for size in sizes:
                meanings = [
                    self._sizes[symbol] for symbol in size.free_symbols & self._sizes.keys()
                ]
                if any(meaning.op == "size" for meaning in meanings):
                    found = self._masks.get(size.as_coeff_Mul()[1])
                    rows = self.tensors[found].row_dimensions if found else 2
                    by_rows, mask = by_rows + rows, found if rows else mask
                else:
                    by_rows += Formula("rows") in meanings
            single = not any(size.free_symbols for size in sizes) and bool(example.numel() == 1)
            self.tensors[value] = Traced(example.dtype, by_rows, single, mask)
            self._ranks[value] = example.ndim

    def add(self, node: Node) -> Result:
        check_bounded(node, self._data_sized)
        if is_data_sized(node, self._data_sized):
            self._data_sized.add(Result(len(self.nodes)))
        self.nodes.append(node)
        return Result(len(self.nodes) - 1)


def _varying_sizes(example: Any) -> dict[int, Any]:
    """As SymPy expressions, by axis."""
    sizes = enumerate(example.shape)
    return {axis: internals.expression_of(n) for axis, n in sizes if isinstance(n, torch.SymInt)}


def _takes_all(slicing: Mapping[str, Any]) -> bool:
    return (slicing.get("start"), slicing.get("end"), slicing.get("step", 1)) == (0, 2**63 - 1, 1)


def _unbounded(name: str) -> str:
    way_out = _WAYS_OUT.get(name.partition(".")[0], "Select with a mask, as in `x[mask]`.")
    return f"The size that {name} returns depends on the data, and has no bound. {way_out}"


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
