"""Making one value of a buffer from those of several pipelines.

Running averages and counters are averaged. The mean of two queues or of two unit vectors is
neither, so others are taken from the "best" pipeline. Those that a power iteration derives from the
weights, as spectral norm's, are then brought up to date with the merged weights: "iterate".
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.core import FormatError
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Merge, Node, Program, Result, State
from tdml.graph.operators import operator, writes
from tdml.graph.runtime.interpreter import Call, Values, interpret
from tdml.graph.shapes import BatchShape, longest

POWER_ITERATIONS = 15
"""As many as PyTorch starts a spectral norm with."""

_VIEWS = "alias clone contiguous detach expand_as flatten permute reshape squeeze t transpose"
_TRANSPOSES = "adjoint matrix_H mH mT numpy_T"
_EXACT = frozenset(f"{_VIEWS} {_TRANSPOSES} unsqueeze view add div clamp_min copy".split())
"""These give the same bits on every CPU."""
_PRODUCTS, _NORMS = frozenset({"mv", "mm", "matmul"}), frozenset({"norm", "linalg_vector_norm"})
_RUNNING = frozenset({"batch_norm", "instance_norm"})
_LINEAR = frozenset(
    f"{_VIEWS} view to _to_copy add sub mul div lerp addcmul copy index_add scatter_add".split()
)


def merge_rule(flow: Flow, name: str) -> Merge | None:
    """From how the train graph updates the buffer."""
    nodes, writer = flow.graph.nodes, flow.writer(State(name))
    if writer is None or _family(nodes[writer]) in _RUNNING:
        return None
    behind = flow.sources([Result(writer)])
    families = {_family(nodes[index]) for index in behind}
    from_weights = State(name) not in flow.from_data()
    if from_weights and families & _NORMS and all(_portable(nodes[n]) for n in behind):
        return "iterate"
    from_old = flow.downstream([State(name)])
    path = {_family(nodes[index]) for index in behind if Result(index) in from_old}
    replaced = _family(nodes[writer]) == "copy" and nodes[writer].args["src"] not in from_old
    return None if path <= _LINEAR and not replaced else "best"


@torch.no_grad()
def iterate(
    program: Program,
    names: Collection[str],
    read: Callable[[str], Tensor],
    arithmetic: Arithmetic = NATIVE,
) -> dict[str, Tensor]:
    """The new values of some buffers to "iterate": the same bits anywhere, in any company."""
    if not names or program.train is None:
        return {}
    flow = Flow(program.train)
    behind, needed = _iteration(program, flow, names)
    if unfit := [
        node.op for node in (program.train.nodes[n] for n in behind) if not _portable(node)
    ]:
        raise FormatError(f"A buffer cannot be derived with {unfit[0]}.")
    state = {name: read(name) for name in needed}
    shape = BatchShape(1, longest(program.columns))
    calls = [Call(flow, index, shape, torch.device("cpu"), arithmetic) for index in behind]
    run = Call.run if arithmetic.portable else _run
    for _ in range(POWER_ITERATIONS):
        interpret(calls, {name_of(State(name)): value for name, value in state.items()}, run)
    return {name: state[name] for name in names}


def iteration_inputs(program: Program, names: Collection[str]) -> set[str]:
    """The tensors that `iterate` reads."""
    if not names or program.train is None:
        return set()
    return _iteration(program, Flow(program.train), names)[1]


def _iteration(program: Program, flow: Flow, names: Collection[str]) -> tuple[list[int], set[str]]:
    """The nodes and tensors of those buffers' iterations, and of all that share a tensor."""
    apart = []
    for name in (tensor.name for tensor in program.tensors if tensor.merge == "iterate"):
        writer = flow.writer(State(name))
        own = flow.sources([] if writer is None else [Result(writer)])
        read = {v.name for index in own for v in flow.reads[index] if isinstance(v, State)}
        apart.append((own, {name, *read}))
    nodes, tensors = set[int](), set(names)
    while joined := [each for each in apart if each[1] & tensors]:
        apart = [each for each in apart if not each[1] & tensors]
        for own, read in joined:
            nodes.update(own)
            tensors |= read
    return sorted(nodes), tensors


def _family(node: Node) -> str:
    return operator(node.op).family.removesuffix("_")


def _portable(node: Node) -> bool:
    family, args = _family(node), node.args
    if family in _NORMS:
        return args.get("ord", args.get("p")) in (None, 2) and not writes(node)
    return family in _EXACT | _PRODUCTS and args.get("alpha", 1) == 1


def _run(call: Call, values: Values) -> Any:
    """NumPy sums in one order everywhere; torch and BLAS do not."""
    family, args = _family(call.node), call.node.args
    if family in _EXACT:
        return call.run(values)
    like = call.run(values)  # for its shape and type
    first, *second = (
        _array(args[n], values) for n in ("self", "vec", "mat2", "other") if n in args
    )
    if family in _NORMS:
        axes: Any = args.get("dim") or None
        exact = np.sqrt(np.square(first).sum(axis=axes))
    else:
        rows, columns = first.reshape(-1, first.shape[-1]), second[0].reshape(len(second[0]), -1)
        exact = np.stack([(rows * column).sum(axis=1) for column in columns.T], axis=1)
    return torch.from_numpy(np.asarray(exact)).to(like.dtype).reshape(like.shape)


def _array(value: Any, values: Mapping[str, Tensor]) -> Any:
    return values[name_of(value)].double().contiguous().numpy()
