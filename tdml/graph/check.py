"""Decides, without running it, whether a program from a stranger is well formed and allowed.

A graph may write only to its own results and, in training, to buffers. It cannot choose a device.
This is no sandbox: the kernels are PyTorch's native code, and some trust their arguments.
"""

import math
import re
from collections.abc import Collection, Sequence
from itertools import islice

from tdml.core import FormatError
from tdml.core.tensors import DTYPES, TensorSpec
from tdml.graph import ir, limits
from tdml.graph.allowed import CHOOSE, NEGATION
from tdml.graph.branches import conditions_of
from tdml.graph.flow import Flow, name_of
from tdml.graph.operators import LOCAL_PARAMETERS, MEMORY_FORMATS, NON_FINITE, operator, values_in
from tdml.graph.selections import check_bounded
from tdml.graph.shapes import longest

_TERMS = {"rows": 0, "int": 1}
_RESHAPING_IN_PLACE = frozenset(
    {"t_", "transpose_", "squeeze_", "unsqueeze_", "swapaxes_", "swapdims_"}
)
_OUTPUT_NAME, _MAX_OUTPUTS = re.compile(r"\w{1,100}", re.ASCII), 256


def check_program(program: ir.Program) -> None:
    """Raises `FormatError` unless every operator, argument, reference and cut is sound.

    The sizes of intermediate results depend on the batch: `costs.measure` checks those.
    """
    _at_most("state tensors", len(program.tensors), limits.MAX_TENSORS)
    _at_most("columns", len(program.columns), limits.MAX_COLUMNS)
    _check_names("state tensor", [tensor.name for tensor in program.tensors])
    _check_names("state_dict key", [key for tensor in program.tensors for key in tensor.keys])
    _check_names("column", [column.name for column in program.columns])
    if not program.columns:
        raise FormatError("The program reads no data column.")
    if program.target and program.target not in {column.name for column in program.columns}:
        raise FormatError("The program's target is none of its columns.")
    for column in program.columns:
        _check_spec(column.name, column.spec)
    _check_lengths(program.columns)
    for tensor in program.tensors:
        _check_spec(tensor.name, tensor.spec)
        if tensor.merge and tensor.role != "buffer":
            raise FormatError(f"{tensor.name!r} has a rule for merging, and is no buffer.")
        if tensor.role == "trainable" and not tensor.spec.torch_dtype.is_floating_point:
            raise FormatError(f"{tensor.name!r} is {tensor.spec.dtype}, so it cannot be trained.")
    if program.train is not None:
        if _results(program.train) != {"loss"} or "loss" not in program.eval.outputs:
            raise FormatError("Both graphs must return a loss, and the train graph nothing else.")
        buffers = {ir.State(tensor.name) for tensor in program.tensors if tensor.role == "buffer"}
        _check_graph(program, program.train, writable=buffers)
    _check_graph(program, program.eval, writable=())


def _results(graph: ir.Graph) -> set[str]:
    """The outputs, less the terms of the loss and their denominators."""
    count = min(sum(name.startswith(ir.TERM) for name in graph.outputs), limits.MAX_TERMS)
    kinds = ir.TERM, ir.COUNT, ir.FLOOR, ir.OFFSET
    return set(graph.outputs) - {f"{kind}{n}" for n in range(count) for kind in kinds}


def _check_results(graph: ir.Graph) -> None:
    names = _results(graph)
    if "loss" not in names and names and all(map(_OUTPUT_NAME.fullmatch, names)):
        _at_most("outputs", len(names), _MAX_OUTPUTS)
    elif not names or not names <= {"loss", "output"}:
        raise FormatError("A graph must return a loss, an output or both, and nothing else.")


def _at_most(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise FormatError(f"The program has {count:,} {what}, and the limit is {limit:,}.")


def _check_names(what: str, names: Sequence[str]) -> None:
    _at_most("characters in a name", max(map(len, names), default=0), limits.MAX_NAME_LENGTH)
    if not all(name.isprintable() for name in names):
        raise FormatError(f"The name of a {what} has a character that cannot be printed.")
    if len(set(names)) != len(names):
        raise FormatError(f"The program gives the same name to more than one {what}.")


def _check_spec(name: str, spec: TensorSpec) -> None:
    _at_most(f"dimensions in {name!r}", len(spec.shape), limits.MAX_RANK)
    if spec.dtype not in DTYPES or any(size < 0 for size in spec.shape):
        raise FormatError(f"{name!r} has an unknown type or a negative size.")
    # Zero sizes count as one, or an empty tensor could carry sizes whose product overflows.
    extent_bytes = math.prod(max(size, 1) for size in spec.shape) * spec.torch_dtype.itemsize
    _at_most(f"bytes in {name!r}", extent_bytes, limits.MAX_TENSOR_BYTES)


def _check_lengths(columns: Sequence[ir.Column]) -> None:
    """They are numbered from 0, and the axes that share one agree on its greatest size."""
    if any(not 0 <= axis < len(each.spec.shape) for each in columns for axis in each.lengths):
        raise FormatError("A column varies along an axis that it does not have.")
    sizes = {(n, each.spec.shape[axis]) for each in columns for axis, n in each.lengths.items()}
    _at_most("lengths that vary", len(sizes), limits.MAX_LENGTHS)
    if sorted(number for number, _ in sizes) != list(range(len(sizes))):
        raise FormatError("The columns do not agree on the lengths that vary.")


def _check_graph(program: ir.Program, graph: ir.Graph, writable: Collection[ir.Value]) -> None:
    _at_most("nodes in a graph", len(graph.nodes), limits.MAX_NODES)
    _at_most("cuts in a graph", len(graph.cuts), limits.MAX_CUTS)
    _check_names("layer", list({node.layer for node in graph.nodes}))
    given: list[ir.Value] = [ir.State(tensor.name) for tensor in program.tensors]
    given += [ir.Input(column.name) for column in program.columns]
    scope = _Scope(given, len(longest(program.columns)))
    for index, node in enumerate(graph.nodes):
        try:
            scope.add(index, node)
        except FormatError as error:
            raise FormatError(
                f"Node {index}, in layer {node.layer or 'model'!r}: {error}"
            ) from None
    _check_results(graph)
    if not scope.tensors.issuperset(graph.outputs.values()):
        raise FormatError("A graph returns something that is not one of its tensors.")
    flow = Flow(graph)
    for index, node in enumerate(graph.nodes):
        try:
            _check_branch(graph.nodes, index)
            check_bounded(node, flow.data_sized)
        except FormatError as error:
            raise FormatError(f"Layer {node.layer or 'model'!r}: {error}") from None
    if any(graph.nodes[result.node].when for result in graph.outputs.values()):
        raise FormatError("A graph returns something that a branch may skip.")
    if not flow.data_sized.isdisjoint(graph.outputs.values()):
        raise FormatError(
            "The size of its output depends on the data. Return a prediction for every row, and "
            "select in the loss."
        )
    for value in given:
        if value not in writable and (writer := flow.writer(value)) is not None:
            raise FormatError(f"Node {writer} changes {name_of(value)!r}, and may only read it.")
    if list(graph.cuts) != sorted(flow.legal_cuts().intersection(graph.cuts)):
        raise FormatError("A graph's cuts are out of order, or part nodes that belong together.")
    for cut in graph.cuts:
        _at_most("tensors crossing a cut", len(flow.crossing(cut)), limits.MAX_CROSSING)


def _check_branch(nodes: Sequence[ir.Node], index: int) -> None:
    """A node reads only what is sure to be there when it runs."""
    node = nodes[index]
    held = {None, *islice(conditions_of(nodes, ir.Result(index)), limits.MAX_NESTING + 1)}
    _at_most("branches inside each other", len(held) - 1, limits.MAX_NESTING)
    if node.when and operator(node.op).family in _RESHAPING_IN_PLACE:
        raise FormatError(
            f"In a branch, it changes a tensor's shape in place with {node.op}, so a node could "
            "not plan for both paths. Use the form without the underscore."
        )
    for name, argument in node.args.items():
        for value in values_in(argument):
            needed = next(conditions_of(nodes, value), None)
            if needed not in held and not _is_chosen(nodes, node, name, needed):
                raise FormatError("It reads a value that a branch may skip.")


def _is_chosen(nodes: Sequence[ir.Node], node: ir.Node, name: str, when: ir.Result | None) -> bool:
    """Whether `node` takes its argument `name` only if `when` holds."""
    if node.op != CHOOSE or when is None or name == "condition":
        return False
    condition = node.args["condition"]
    if name == "self":
        return when == condition
    opposite = nodes[when.node]
    same_place = opposite.when == node.when
    return same_place and (opposite.op, opposite.args) == (NEGATION, {"self": condition})


class _Scope:
    """What the next node may refer to."""

    def __init__(self, given: Collection[ir.Value], lengths: int) -> None:
        self.tensors, self._lengths = set(given), lengths
        self._tuples: set[ir.Value] = set()
        self._items = 0

    def add(self, index: int, node: ir.Node) -> None:
        op = operator(node.op)
        parameters = {p.name: p for p in op.parameters if p.name not in LOCAL_PARAMETERS}
        required = {name for name, parameter in parameters.items() if parameter.required}
        if not required <= node.args.keys() <= parameters.keys():
            raise FormatError(f"{node.op} takes {list(parameters)} and needs {sorted(required)}.")
        for name, argument in node.args.items():
            if not self._fits(argument, parameters[name].type):
                raise FormatError(
                    f"{node.op} needs a {parameters[name].type} for {name!r}, and is given "
                    "something else, or a value that does not exist yet."
                )
        if node.when is not None and node.when not in self.tensors:
            raise FormatError("Its condition does not exist yet.")
        if node.args.get("sparse_grad"):
            raise FormatError("Only an embedding can have sparse gradients. Leave out sparse_grad.")
        (self._tuples if op.returns_tuple else self.tensors).add(ir.Result(index))

    def _fits(self, argument: ir.Argument, kind: str) -> bool:
        if kind.startswith("Optional["):
            return argument is None or self._fits(argument, kind[len("Optional[") : -1])
        if kind.startswith("List["):
            items = argument if isinstance(argument, tuple) else (argument,)
            _at_most("items in a list", len(items), limits.MAX_PIECES)
            return all(self._fits(item, kind[len("List[") : -1]) for item in items)
        return not isinstance(argument, tuple) and self._item_fits(argument, kind)

    def _item_fits(self, item: ir.Item, kind: str) -> bool:
        self._count()
        if isinstance(item, ir.Value):
            return item in {"Tensor": self.tensors, "Tuple": self._tuples}.get(kind, ())
        match kind:
            case "Tensor" | "number" | "float":
                named = isinstance(item, ir.Symbol) and item.name in NON_FINITE
                return named or self._is_number(item)
            case "int" | "SymInt":
                return not isinstance(item, float) and self._is_number(item)
            case "bool":
                return isinstance(item, bool)
            case "str":
                return isinstance(item, str) and len(item) <= limits.MAX_NAME_LENGTH
            case "ScalarType":
                return isinstance(item, ir.Symbol) and item.name in DTYPES
            case "MemoryFormat":
                return isinstance(item, ir.Symbol) and item.name in MEMORY_FORMATS
        return False

    def _is_number(self, item: ir.Item, depth: int = 1) -> bool:
        if isinstance(item, ir.Formula):
            self._count()
            _at_most("levels in a formula", depth, limits.MAX_NESTING)
            if item.op == "length":
                return any(item.terms == (number,) for number in range(self._lengths))
            if item.op in ("size", "item"):
                kinds = [ir.Result, int] if item.op == "size" else [ir.Result]
                return list(map(type, item.terms)) == kinds and item.terms[0] in self.tensors
            return len(item.terms) == _TERMS.get(item.op, 2) and all(
                self._is_number(term, depth + 1) for term in item.terms
            )
        if isinstance(item, int):
            return -(2**63) <= item < 2**63
        return isinstance(item, float) and math.isfinite(item)

    def _count(self) -> None:
        self._items += 1
        _at_most("arguments in a graph", self._items, limits.MAX_ARGUMENTS)
