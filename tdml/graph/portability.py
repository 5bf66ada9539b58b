"""What keeps a program from running in portable arithmetic, said by layer."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.table import is_portable
from tdml.graph.ir import Node, Program

_NO_FORM = "It has no portable form."
_NAMED_CAUSES, _NAMED_LAYERS, _NAMED_PARTS = 20, 3, 6


class Obstacle(NamedTuple):
    layer: str
    part: str
    """An operator's family, or a parameter's name within the layer."""
    cause: str

    @staticmethod
    def at(node: Node, cause: str) -> "Obstacle":
        return Obstacle(node.layer, node.op.partition(".")[0], cause)


def obstacles_in(program: Program) -> Iterator[Obstacle]:
    """All but the arguments and dtypes that an operator refuses only when it runs."""
    for graph in filter(None, (program.train, program.eval)):
        yield from (Obstacle.at(n, _NO_FORM) for n in graph.nodes if not is_portable(n.op))
    for tensor in program.tensors:
        if tensor.role == "trainable" and (dtype := tensor.spec.dtype) != "float32":
            layer, _, name = tensor.name.rpartition(".")
            yield Obstacle(layer, name, f"It is trained in {dtype}. Call model.float().")


def check_portable_program(program: Program) -> None:
    if obstacles := list(obstacles_in(program)):
        raise NotPortableError(describe(obstacles))


def describe(obstacles: Iterable[Obstacle]) -> str:
    """A line for each operator that is missing, and for each other cause."""
    groups: dict[tuple[str, str], list[Obstacle]] = {}
    for each in obstacles:
        groups.setdefault((each.cause, each.part * (each.cause == _NO_FORM)), []).append(each)
    lines = ["The model cannot run in portable arithmetic."]
    for (cause, _), group in list(groups.items())[:_NAMED_CAUSES]:
        layers = _some((repr(each.layer or "model") for each in group), _NAMED_LAYERS)
        parts = _some((each.part for each in group), _NAMED_PARTS)
        lines.append(f"- Layer {layers} ({parts}): {cause}")
    if len(groups) > _NAMED_CAUSES:
        lines.append(f"- There are {len(groups) - _NAMED_CAUSES} more causes.")
    return "\n".join([*lines, 'Change those layers, or use arithmetic="native".'])


def _some(names: Iterable[str], most: int) -> str:
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - most
    return ", ".join(distinct[:most]) + (f" and {rest} more" if rest > 0 else "")
