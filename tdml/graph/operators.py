"""What is known of each allowed operator: its parameters, and what it aliases, writes or draws."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tdml.core import FormatError
from tdml.core.tensors import DTYPES
from tdml.core.torch_internals import has_kernel, native_call, schema_of
from tdml.graph.allowed import ALLOWED, CHOOSE, GETITEM, GROUPED_MM, REFUSED
from tdml.graph.branches import choose
from tdml.graph.ir import Argument, Formula, Item, Node, Value
from tdml.graph.runtime.card_kernels import repeatable
from tdml.graph.runtime.guards import guarded
from tdml.graph.runtime.stand_ins import with_stand_in
from tdml.graph.runtime.tiles import grouped_mm

MEMORY_FORMATS = {
    name: getattr(torch, name)
    for name in ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
}
NON_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}
SYMBOLS: dict[str, object] = {**DTYPES, **MEMORY_FORMATS, **NON_FINITE}

# Where a tensor lives and which generator feeds it are for the machine to say, not the graph.
LOCAL_PARAMETERS = frozenset({"device", "layout", "pin_memory", "generator", "non_blocking"})

# `view` fails on a layout that it was not traced with; `reshape` is a view wherever one exists.
_RUN_AS = {"view.default": "reshape.default", "view_as.default": "reshape_as.default"}
# These may return an argument, or a view of one, though their schemas do not say so.
_UNDECLARED_VIEWS = frozenset(
    {"type_as", "unsafe_chunk", "atleast_1d", "atleast_2d", "atleast_3d"}
    | {"broadcast_tensors", "meshgrid"}
)
_DROPOUTS = frozenset({"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})
# These update their running statistics, undeclared too, when the named flag is set.
_NORMS = {"batch_norm": "training", "instance_norm": "use_input_stats"}
_OFTEN_IN_PLACE = frozenset(
    {"add", "sub", "mul", "div", "clamp", "masked_fill", "dropout", "sigmoid", "tanh", "elu"}
    | {"relu", "relu6", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "silu", "mish"}
)


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    required: bool = True
    keyword_only: bool = False
    aliased: bool = False
    written: bool = False

    def number(self, given: Any) -> Any:
        """A number as ATen converts it, which an operator that is written in Python would not."""
        kind = self.type.rstrip("]").rpartition("[")[2]
        if kind == "float" and isinstance(given, int):
            return float(given)
        return int(given) if kind in ("int", "SymInt") and isinstance(given, bool) else given


@dataclass(frozen=True)
class Operator:
    family: str
    call: Callable[..., Any]
    parameters: tuple[Parameter, ...]
    returns_tuple: bool = False
    random: bool = False


@cache
def operator(name: str) -> Operator:
    """The operator called `name`, such as `add.Tensor`, or a `FormatError` if it is not allowed."""
    if name == GETITEM:
        parameters = (Parameter("self", "Tuple", aliased=True), Parameter("index", "int"))
        return Operator(GETITEM, lambda items, index: items[index], parameters)
    if name == CHOOSE:
        arms = (Parameter(arm, "Tensor", aliased=True) for arm in ("self", "other"))
        return Operator(CHOOSE, choose, (Parameter("condition", "Tensor"), *arms))
    if name == GROUPED_MM:
        tensors = (Parameter(each, "Tensor") for each in ("self", "mat2", "offs"))
        return Operator(GROUPED_MM, grouped_mm, tuple(tensors))
    overload = _find_overload(name)
    if overload is None:
        raise FormatError(f"The operator {name[:80]!r} is not one that TDML allows.")
    family, schema = name.partition(".")[0], schema_of(overload)
    call = native_call(_find_overload(_RUN_AS.get(name, name)))
    parameters_of_schema = tuple(
        Parameter(
            name=argument.name,
            type=str(argument.real_type),
            required=not argument.has_default_value(),
            keyword_only=argument.kwarg_only,
            aliased=argument.alias_info is not None or (family in _UNDECLARED_VIEWS and not place),
            written=argument.alias_info is not None and argument.alias_info.is_write,
        )
        for place, argument in enumerate(schema.arguments)
    )
    return Operator(
        family=family,
        call=with_stand_in(name, repeatable(family, guarded(family, call))),
        parameters=parameters_of_schema,
        returns_tuple=[str(result.type) for result in schema.returns] != ["Tensor"],
        random=torch.Tag.nondeterministic_seeded in overload.tags,
    )


def _find_overload(name: str) -> Any:
    family, _, variant = name.partition(".")
    if name in REFUSED or not (family in ALLOWED or family.removesuffix("_") in ALLOWED):
        return None
    packet = getattr(torch.ops.aten, family, None)
    if packet is None or variant not in packet.overloads():
        return None
    overload = getattr(packet, variant)
    schema = schema_of(overload)
    sound = (
        has_kernel(overload)
        and {str(result.type) for result in schema.returns} in ({"Tensor"}, {"List[Tensor]"})
        and not any(argument.is_out for argument in schema.arguments)
    )
    return overload if sound else None


def items_in(argument: Argument) -> tuple[Item, ...]:
    return argument if isinstance(argument, tuple) else (argument,)


def values_in(argument: Argument) -> Iterator[Value]:
    for item in items_in(argument):
        if isinstance(item, Value):
            yield item
        elif isinstance(item, Formula):
            yield from values_in(item.terms)


def operands(node: Node) -> list[Value]:
    return [value for name in sorted(node.args) for value in values_in(node.args[name])]


def reads(node: Node) -> list[Value]:
    return [*operands(node), node.when] if node.when else operands(node)


def reads_values_of(node: Node) -> list[Value]:
    """`operands`, less those that only lend a shape or type, as in `zeros_like` and `type_as`."""
    family = operator(node.op).family
    lender = "self" if family.startswith("new_") or family.endswith("_like") else None
    lender = "other" if family.endswith("_as") else lender
    return [
        v for name, argument in node.args.items() if name != lender for v in values_in(argument)
    ]


def writes(node: Node) -> list[Value]:
    """The values that the node changes in place."""
    op = operator(node.op)
    names = [parameter.name for parameter in op.parameters if parameter.written]
    if op.family in _NORMS and node.args.get(_NORMS[op.family]):
        names += ["running_mean", "running_var"]
    return [value for name in names for value in values_in(node.args.get(name))]


def out_of_place(node: Node) -> str | None:
    """The operator that gives, as a new tensor, what this one writes. Only common ones have it."""
    family, _, variant = node.op.partition("_.")
    name = f"{family}.{variant}"
    # Under no_grad, the tensor that is written keeps the gradient that it had.
    return name if family in _OFTEN_IN_PLACE and _find_overload(name) and not node.no_grad else None


def aliases(node: Node) -> list[Value]:
    """The values whose memory the node's result may share."""
    op = operator(node.op)
    names = [parameter.name for parameter in op.parameters if parameter.aliased]
    if op.family in _DROPOUTS and not is_random(node):
        names.append("input")
    return [value for name in names for value in values_in(node.args.get(name))]


def is_random(node: Node) -> bool:
    op = operator(node.op)
    if op.family.removesuffix("_") in _DROPOUTS:
        return bool(node.args.get("train") and node.args.get("p"))
    if op.family == "scaled_dot_product_attention":
        return bool(node.args.get("dropout_p"))
    return op.random
