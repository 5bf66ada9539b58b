"""Makes programs that are nearly right, for the loader's property test and for the fuzzer."""

import json
from functools import cache

import torch

from tdml.core import FormatError, decode
from tdml.graph.allowed import ALLOWED, CHOOSE, GROUPED_MM
from tdml.graph.check import check_program
from tdml.graph.ir import Program
from tdml.graph.operators import LOCAL_PARAMETERS, SYMBOLS, operator
from tdml.graph.planning.costs import measure
from tdml.graph.shapes import BatchShape

ROWS = 2
EXTREMES = [-(2**63), -(2**31), -7, 64, 10**6, 2**31, 10**12, 2**62, 2**63 - 1, 2**63]
STRINGS = ["", "mean", "none", "sum", "tanh", "floor", "reflect", "ij,jk", "ij", "cuda", "\n"]


def load(data):
    """What a node does with a program before it allocates anything for it."""
    program = decode(data, Program)
    check_program(program)
    graphs = [graph for graph in (program.train, program.eval) if graph is not None]
    return program, [measure(program, graph, [BatchShape(ROWS)]) for graph in graphs]


@cache
def operator_names():
    names = [CHOOSE, GROUPED_MM]
    for family in sorted(ALLOWED | {f"{name}_" for name in ALLOWED}):
        packet = getattr(torch.ops.aten, family, None)
        for variant in packet.overloads() if packet else ():
            try:
                operator(f"{family}.{variant}")
            except FormatError:
                continue
            names.append(f"{family}.{variant}")
    return names


def mutate(data, draw):
    """`data`, an encoded program, with a few changes made by the `random.Random` called `draw`."""
    if draw.random() < 0.05:
        damaged = bytearray(data)
        damaged[draw.randrange(len(data))] = draw.randrange(256)
        return bytes(damaged[: draw.choice([len(data), draw.randrange(len(data))])])
    document = json.loads(data)
    body = document["body"]
    graph = body[draw.choice(["train", "eval"])]
    for _ in range(draw.choice([1, 1, 1, 2, 3])):
        draw.choice([_call_anything, _call_anything, _change_argument, _move_cut])(
            body, graph, draw
        )
    if draw.random() < 0.25:
        _change_anything(body, graph, draw)
    return json.dumps(document).encode()


def _call_anything(body, graph, draw):
    """Add a well-typed call of any operator, so that the kernels themselves are reached."""
    name, index = draw.choice(operator_names()), len(graph["nodes"])
    args = {
        parameter.name: _argument(parameter.type, body, index, draw)
        for parameter in operator(name).parameters
        if parameter.name not in LOCAL_PARAMETERS and (parameter.required or draw.random() < 0.4)
    }
    graph["nodes"].append({"op": name, "args": args})
    if draw.random() < 0.03:
        draw.choice(graph["nodes"])["when"] = {"type": "result", "node": draw.randrange(index)}
    if graph is body["eval"] and not operator(name).returns_tuple:
        graph["outputs"]["output"] = {"type": "result", "node": index}


def _change_argument(body, graph, draw):
    index = draw.randrange(len(graph["nodes"]))
    node = graph["nodes"][index]
    parameter = draw.choice(operator(node["op"]).parameters)
    node["args"][parameter.name] = _argument(parameter.type, body, index, draw)


def _move_cut(body, graph, draw):
    cuts = {*graph.get("cuts", ()), draw.randrange(len(graph["nodes"]) + 1)}
    graph["cuts"] = sorted(cuts - {draw.choice(sorted(cuts))} if draw.random() < 0.3 else cuts)


def _change_anything(body, graph, draw):
    owner, key = body, draw.choice(list(body))
    while isinstance(owner[key], dict | list) and owner[key] and draw.random() < 0.9:
        owner = owner[key]
        key = draw.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
    if draw.random() < 0.2:
        del owner[key]
        return
    kind = draw.choice(["int", "int", "float", "str", "Tensor", "List[int]", "Optional[bool]"])
    words = ["trainable", "buffer", "frozen", "int64", "bool", "bfloat16", *STRINGS]
    owner[key] = draw.choice(words) if kind == "str" else _argument(kind, body, 9, draw)


def _argument(kind, body, index, draw):
    if kind.startswith("Optional["):
        return None if draw.random() < 0.3 else _argument(kind[9:-1], body, index, draw)
    if kind.startswith("List["):
        return [
            _argument(kind[5:-1], body, index, draw) for _ in range(draw.choice([0, 1, 2, 2, 3]))
        ]
    if kind in ("Tensor", "Tuple") and draw.random() < 0.97:
        source = draw.choice(["result"] * min(index // 2, 6) + ["state"] * 5 + ["input"])
        if source == "result":
            return {"type": source, "node": draw.randrange(max(index, 1))}
        named = body["tensors" if source == "state" else "columns"]
        return {"type": source, "name": draw.choice(named)["name"]}
    if kind in ("ScalarType", "MemoryFormat"):
        return {"type": "symbol", "name": draw.choice(sorted(SYMBOLS))}
    if kind == "bool":
        return draw.random() < 0.5
    if kind == "str":
        return draw.choice(STRINGS)
    if kind in ("float", "number") and draw.random() < 0.6:
        return draw.choice([0.0, 0.5, 1.0, -1.5, 1e300, {"type": "symbol", "name": "nan"}])
    if draw.random() < 0.03:
        terms = [{"type": "result", "node": draw.randrange(max(index, 1))}, draw.randint(-1, 2)]
        op = draw.choice(["size", "item"])
        return {"type": "formula", "op": op, "terms": terms if op == "size" else terms[:1]}
    if draw.random() < 0.1:
        terms = [{"type": "formula", "op": "rows"}, _argument("int", body, index, draw)]
        op = draw.choice(["mul", "sub", "floordiv", "div", "pow"])
        return {"type": "formula", "op": op, "terms": terms}
    return draw.choice(EXTREMES) if draw.random() < 0.15 else draw.randint(-1, 4)
