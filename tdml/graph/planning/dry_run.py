"""Runs a graph on meta tensors, which have shapes and no memory, to learn what a real run needs."""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tdml.core import FormatError
from tdml.core.tensors import DTYPES, TensorSpec
from tdml.core.torch_internals import TorchDispatchMode, flop_registry, write_count
from tdml.graph.allowed import BY_LIBRARY, BY_VECTOR_LIBRARY, CHOOSE, GROUPED_MM
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Formula, Graph, Input, Node, Program, Result, State, Value
from tdml.graph.limits import MAX_PIECES, MAX_RANK, MAX_TENSOR_BYTES
from tdml.graph.operators import items_in, operands, operator, reads_values_of, values_in
from tdml.graph.runtime.guards import RECURRENT_GATES
from tdml.graph.runtime.interpreter import Call, Power, Values, bind, evaluate, interpret
from tdml.graph.selections import has_fixed_shape
from tdml.graph.shapes import BatchShape, sizes_of

_META = torch.device("meta")
_SPLITS = frozenset({"unbind", "split", "chunk", "unsafe_chunk", "tensor_split"})
_LOOKUPS = frozenset({"embedding", "embedding_bag"})


@dataclass(frozen=True)
class NodeCost:
    flops: int
    result_bytes: int
    saved_bytes: int
    """What autograd keeps for the backward pass, and no earlier node had kept."""
    working_bytes: int
    """The values alive while the node runs, with its own temporaries."""
    shape: tuple[int, ...] = ()
    """Of its result, or of the first of several."""
    handled_bytes: int = 0
    """Its result, and the operands that it reads in full. A view handles none."""


@dataclass(frozen=True)
class DryRun:
    costs: tuple[NodeCost, ...]
    boundaries: dict[int, dict[str, TensorSpec]]
    """What crosses each of the graph's cuts."""
    differentiable: dict[int, tuple[str, ...]]
    """The part of each boundary through which a gradient returns."""
    trained: frozenset[str]
    """The trainable tensors that the loss has a gradient for."""
    unsendable: frozenset[int]
    """The nodes whose results are of a type that cannot travel, such as complex numbers."""
    operands: dict[int, Values]
    """What is given to the nodes of `data_decided_kernels`, as meta tensors."""


def data_decided_kernels(flow: Flow) -> set[int]:
    """The nodes that a library runs, at sizes or at times that the data or a draw decides."""
    return {
        index
        for index, node in enumerate(flow.graph.nodes)
        if (operator(node.op).family in BY_LIBRARY or node.op in BY_VECTOR_LIBRARY)
        and (node.when or node.op == GROUPED_MM or Result(index) in flow.data_sized)
    }


@torch.inference_mode(False)
def dry_run(
    program: Program, graph: Graph, shape: BatchShape, power: Power | None = None
) -> DryRun:
    """Raises `FormatError`, naming the layer, if a node cannot run or is over a limit."""
    flow, training = Flow(graph), graph == program.train
    state = {
        tensor.name: _blank(tensor.spec.shape, tensor.spec).requires_grad_(
            training and tensor.role == "trainable"
        )
        for tensor in program.tensors
    }
    given = {name_of(State(name)): tensor for name, tensor in state.items()}
    if shape.rows < 1:
        raise FormatError(f"A batch of {shape} is empty.")
    given |= {name_of(Input(c.name)): _blank(sizes_of(c, shape), c.spec) for c in program.columns}
    values: Values = dict(given)
    boundaries, joints, noted = {}, {}, {}
    kernels = data_decided_kernels(flow)
    meter = _Meter(given)
    # Autograd keeps the hook and the meter keeps autograd's nodes: a cycle that is never collected.
    weak_meter = weakref.proxy(meter)
    saving = torch.autograd.graph.saved_tensors_hooks(lambda saved: weak_meter.save(saved), _never)

    def run(call: Call, values: Values) -> Any:
        try:
            if call.index in graph.cuts:
                crossing = _rejoin(flow, call.index, values)
                boundaries[call.index] = {name: _spec(value) for name, value in crossing.items()}
                joints[call.index] = {name: value.grad_fn for name, value in crossing.items()}
            if call.index in kernels:
                noted[call.index] = {n: values[n] for n in map(name_of, operands(call.node))}
            _check_conditions(call.node, values)
            if has_fixed_shape(call.node) and call.node.args["self"] in flow.data_sized:
                values = values | _as_many_as_needed(call.node, values, shape)
            return meter.run(call, values, shape)
        except Exception as error:  # Kernels raise many kinds, and each means the same here.
            reason = str(error).strip().partition("\n")[0][:300]
            raise FormatError(
                f"Layer {call.node.layer or 'model'!r} cannot run {call.node.op} on a batch of "
                f"{shape}: {reason}"
            ) from error

    with torch.enable_grad(), saving, meter:
        interpret(bind(flow, shape, _META, power), values, run)
    _check_state(program, state, given)
    outputs = {name: values[name_of(result)] for name, result in graph.outputs.items()}
    reached = _reached_by_gradient(_check_outputs(outputs))
    meter.check_saved(reached)
    leaves = {id(step.variable) for step in reached if hasattr(step, "variable")}
    return DryRun(
        costs=tuple(meter.costs),
        boundaries=boundaries,
        differentiable={
            cut: tuple(name for name, step in steps.items() if step in reached)
            for cut, steps in joints.items()
        },
        trained=frozenset(name for name, tensor in state.items() if id(tensor) in leaves),
        unsendable=frozenset(meter.unsendable),
        operands=noted,
    )


def _check_conditions(node: Node, values: Values) -> None:
    chosen = [_argument(node, "condition")] if node.op == CHOOSE else []
    for condition in (values[name_of(each)] for each in (*chosen, node.when) if each):
        if condition.dtype != torch.bool or condition.numel() != 1:
            raise FormatError("its condition is not one bool.")


def _as_many_as_needed(node: Node, values: Values, shape: BatchShape) -> Values:
    """A model may know how many items a mask selects, such as one of each row."""
    name = name_of(_argument(node, "self"))
    sizes = [int(evaluate(size, shape)) for size in items_in(node.args["shape"])]
    if min(sizes, default=0) < 0:
        raise FormatError("it is given a negative size.")
    needed = math.prod(sizes)
    return {name: values[name].flatten()[:needed]} if needed < values[name].numel() else {}


def _blank(sizes: tuple[int, ...], like: TensorSpec) -> Tensor:
    if math.prod(sizes) * like.torch_dtype.itemsize > MAX_TENSOR_BYTES:
        raise FormatError(f"A tensor of shape {sizes} is over {MAX_TENSOR_BYTES:,} bytes.")
    return torch.empty(sizes, dtype=like.torch_dtype, device=_META)


def _spec(tensor: Tensor) -> TensorSpec:
    if tensor.dtype not in DTYPES.values():
        raise FormatError(f"a tensor of type {tensor.dtype} cannot travel between stages.")
    return TensorSpec.of(tensor)


def _never(_: object) -> Tensor:
    raise RuntimeError("A dry run has no backward pass.")


def _rejoin(flow: Flow, cut: int, values: Values) -> dict[str, Tensor]:
    """Give each crossing value an autograd node of its own, which only later nodes can reach."""
    crossing = {}
    for value in flow.crossing(cut):
        name = name_of(value)
        if values[name].requires_grad:
            written = flow.writer(value) is not None
            values[name] = values[name].clone() if written else torch.ops.aten.alias(values[name])
        crossing[name] = values[name]
    return crossing


def _check_state(program: Program, state: dict[str, Tensor], given: dict[str, Tensor]) -> None:
    buffers = [tensor for tensor in program.tensors if tensor.role == "buffer"]
    for buffer in buffers:
        if state[buffer.name].requires_grad or TensorSpec.of(state[buffer.name]) != buffer.spec:
            raise FormatError(
                f"The buffer {buffer.name!r} changes shape or takes part in autograd. "
                "Update it in place, under torch.no_grad()."
            )
    writable = {name_of(State(buffer.name)) for buffer in buffers}
    for name, tensor in given.items():
        if write_count(tensor) and name not in writable:
            raise FormatError(f"The graph changes {name!r} in place, and may only read it.")


def _check_outputs(outputs: dict[str, Tensor]) -> Tensor | None:
    for tensor in outputs.values():
        _spec(tensor)
    loss = outputs.get("loss")
    if loss is not None and (loss.ndim or not loss.is_floating_point()):
        raise FormatError(f"The loss must be one floating-point number, not {_spec(loss)}.")
    return loss


def _reached_by_gradient(loss: Tensor | None) -> set[Any]:
    reached: set[Any] = set()
    pending = [] if loss is None else [loss.grad_fn]
    while pending:
        step = pending.pop()
        if step is not None and step not in reached:
            reached.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return reached


def _tensors(result: Any) -> Iterator[Tensor]:
    for item in result if isinstance(result, tuple | list) else (result,):
        if isinstance(item, Tensor):
            yield item


def _size_bytes(result: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(result))


def _read_bytes(node: Node, values: Values) -> int:
    read = set(reads_values_of(node))
    if operator(node.op).family in _LOOKUPS:
        read.discard(_argument(node, "weight"))
    return sum(_size_bytes(values[name_of(value)]) for value in read)


class _Meter(TorchDispatchMode):
    """Counts the arithmetic and memory of the kernels that each node comes down to."""

    def __init__(self, given: dict[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kept = {tensor.untyped_storage() for tensor in given.values()}
        self.costs: list[NodeCost] = []
        self.unsendable: set[int] = set()
        self._saved: list[tuple[Tensor, int]] = []
        self._saved_by: list[tuple[Node, Any, list[tuple[Tensor, int]]]] = []
        self._alive: dict[str, int] = {}
        self._alive_bytes = self._flops = self._saved_bytes = self._allocated_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in _tensors(result):
            if tensor.ndim > MAX_RANK or _size_bytes(tensor) > MAX_TENSOR_BYTES:
                raise FormatError(
                    f"it makes a tensor of {_size_bytes(tensor):,} bytes in {tensor.ndim} "
                    f"dimensions, and the limits are {MAX_TENSOR_BYTES:,} and {MAX_RANK}."
                )
        if formula := flop_registry.get(func.overloadpacket):
            self._flops += formula(*args, **(kwargs or {}), out_val=result)
        if not func.is_view:
            self._flops += sum(tensor.numel() for tensor in _tensors(result))
            self._allocated_bytes += _size_bytes(result)
        return result

    def save(self, tensor: Tensor) -> None:
        self._saved.append((tensor, write_count(tensor)))
        storage = tensor.untyped_storage()
        if storage not in self._kept:
            self._kept.add(storage)
            self._saved_bytes += storage.nbytes()

    def run(self, call: Call, values: Values, shape: BatchShape) -> Any:
        self._flops = self._saved_bytes = self._allocated_bytes = 0
        node, family = call.node, operator(call.node.op).family
        if family in _SPLITS:
            _check_pieces(node, values, shape)
        result = self._recur(node, call, values) if family in RECURRENT_GATES else call.run(values)
        if not all(tensor.is_meta for tensor in _tensors(result)):
            raise FormatError("it is given no tensor to work on.")
        if isinstance(result, Tensor) and result.dtype not in DTYPES.values():
            self.unsendable.add(call.index)
        self._saved_by += [(node, tensor.grad_fn, self._saved) for tensor in _tensors(result)]
        self._saved = []
        cost = NodeCost(
            # The backward pass costs about twice the forward.
            flops=self._flops * (3 if any(t.requires_grad for t in _tensors(result)) else 1),
            result_bytes=_size_bytes(result),
            saved_bytes=self._saved_bytes,
            working_bytes=self._alive_bytes + self._allocated_bytes,
            shape=next((tuple(tensor.shape) for tensor in _tensors(result)), ()),
            handled_bytes=_size_bytes(result) + _read_bytes(node, values)
            if self._allocated_bytes
            else 0,
        )
        self._alive[call.name] = cost.result_bytes if self._allocated_bytes else 0
        self._alive_bytes += self._alive[call.name]
        self._alive_bytes -= sum(self._alive.pop(name, 0) for name in call.dead)
        self.costs.append(cost)
        return result

    def check_saved(self, reached: set[Any]) -> None:
        """Autograd would refuse this too, but only in the first backward pass of a paid job."""
        for node, step, saved in self._saved_by:
            if step in reached and any(write_count(tensor) != version for tensor, version in saved):
                raise FormatError(
                    f"Layer {node.layer or 'model'!r} needs a tensor for the gradient of "
                    f"{node.op}, and a later operation changes it in place. Make that one return "
                    "a new tensor."
                )

    def _recur(self, node: Node, call: Call, values: Values) -> tuple[Tensor, ...]:
        """Run one time step and scale it up: meta kernels would loop over the sequence."""
        name, axis = name_of(_argument(node, "input")), 1 if node.args["batch_first"] else 0
        steps = values[name].shape[axis]
        first, *hidden = call.run(values | {name: values[name].narrow(axis, 0, 1).clone()})
        self._flops *= steps
        self._saved_bytes *= steps
        self._allocated_bytes *= steps
        return first.repeat([steps if dim == axis else 1 for dim in range(3)]), *hidden


def _argument(node: Node, name: str) -> Value:
    return next(values_in(node.args[name]))


def _check_pieces(node: Node, values: Values, shape: BatchShape) -> None:
    """Each piece of a split is a real object, even when its memory is not."""

    def number(name: str, default: int) -> int:
        argument = node.args.get(name, default)
        return int(evaluate(argument, shape)) if isinstance(argument, int | Formula) else default

    pieces = max(number("chunks", 0), number("sections", 0))
    if node.op in ("unbind.int", "split.Tensor"):
        length = values[name_of(_argument(node, "self"))].shape[number("dim", 0)]
        pieces = length // max(number("split_size", 1), 1)
    if pieces > MAX_PIECES:
        raise FormatError(f"it makes {pieces:,} pieces, and the limit is {MAX_PIECES:,}.")
