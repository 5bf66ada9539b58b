"""Values whose size the data decides, such as `x[mask]`, and what a graph may do with them.

A node works out for itself which values those are, and a dry run how large they can be.
"""

from collections.abc import Collection

from tdml.core import FormatError
from tdml.graph.allowed import BY_LIBRARY, SELECTIONS
from tdml.graph.ir import Formula, Item, Node, Value
from tdml.graph.operators import items_in, operator, values_in, writes
from tdml.graph.runtime.tiles import TILED_ARGUMENTS

_NUMBERS = frozenset({"Tensor", "number", "Optional[number]"})
_SIZES = frozenset({"size", "shape", "end", "repeats", "n", "length"})
"""Parameters that give a result no smaller when they grow."""
_TOTALS = frozenset({"sum.default", "mean.default"})
_SHAPED_AS_SELF = frozenset({"index_add", "index_put", "index_copy", "scatter", "scatter_add"})


def is_data_sized(node: Node, data_sized: Collection[Value]) -> bool:
    """Whether its result's size may depend on the data, if that of `data_sized` does."""
    if node.op in SELECTIONS or any(_sizes_from_data(node, name) for name in node.args):
        return True
    if not (selected := _selected(node, data_sized)) or has_fixed_shape(node) or node.op in _TOTALS:
        return False
    family = operator(node.op).family
    if family in _SHAPED_AS_SELF or (family.endswith("_") and writes(node)):
        return "self" in selected
    return True


def has_fixed_shape(node: Node) -> bool:
    """A reshape to given sizes, which is how a graph says that a selection has been undone."""
    sizes = items_in(node.args["shape"]) if node.op == "reshape.default" else (-1,)
    return -1 not in sizes and not any(map(reads_data, sizes))


def check_bounded(node: Node, data_sized: Collection[Value]) -> None:
    """Refuse what a dry run could not bound, or a probe not try."""
    for name, argument in node.args.items():
        formulas = [item for item in items_in(argument) if reads_data(item)]
        if _sizes_from_data(node, name) and not (
            _enlarges(node, name, data_sized) and all(map(_grows, formulas))
        ):
            raise FormatError(
                f"It gives {node.op} its {name} from a number in the data, so a node could not "
                "bound its memory. Select with a mask, as in `x[mask]`, or keep the size fixed."
            )
    selected = _selected(node, data_sized)
    if operator(node.op).family in BY_LIBRARY and selected - {TILED_ARGUMENTS.get(node.op)}:
        raise FormatError(
            f"It runs {node.op} on a selection whose size depends on the data, and machines "
            "cannot be compared at every size. Selected rows may go through linear layers, norms, "
            "activations and losses. For anything else, compute on all rows and select afterwards."
        )


def _enlarges(node: Node, name: str, data_sized: Collection[Value]) -> bool:
    """Whether a greater size there leaves no dimension of the result smaller."""
    if operator(node.op).family.removesuffix("_") in ("diff", "unfold"):
        return False
    # What a -1 stands for shrinks as the other sizes grow, unless the values grow with them.
    inferred = -1 in items_in(node.args[name]) and operator(node.op).family in ("view", "reshape")
    return name in _SIZES and (not inferred or node.args["self"] in data_sized)


def computes_with_a_size(node: Node) -> bool:
    """Whether a number from the data enters its arithmetic, and not only its shape."""
    arguments = (argument for name, argument in node.args.items() if name not in _SIZES)
    return any(reads_data(item) for argument in arguments for item in items_in(argument))


def reads_data(item: Item) -> bool:
    return isinstance(item, Formula) and any(values_in(item))


def _selected(node: Node, data_sized: Collection[Value]) -> set[str]:
    """The names of the arguments that hold such a value."""
    return {
        name
        for name, argument in (node.args.items() if data_sized else ())
        if any(item in data_sized for item in items_in(argument))
    }


def _sizes_from_data(node: Node, name: str) -> bool:
    if not any(map(reads_data, items_in(node.args[name]))):
        return False
    if (node.op, name) == ("select.int", "index"):
        return False
    op = operator(node.op)
    kind = next(parameter.type for parameter in op.parameters if parameter.name == name)
    return kind not in _NUMBERS or op.family == "arange"


def _grows(term: object) -> bool:
    """Whether it is never negative, and largest when every selection takes all."""
    if not isinstance(term, Formula):
        return isinstance(term, int) and term >= 0
    if term.op == "floordiv":
        return _grows(term.terms[0]) and _grows(term.terms[1]) and not reads_data(term.terms[1])
    combined = term.op in ("add", "mul", "min", "max") and all(map(_grows, term.terms))
    return combined or term.op in ("rows", "length", "size")
