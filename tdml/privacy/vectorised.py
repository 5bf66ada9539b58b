"""Several rows' gradients in one pass, for graphs in which no row can tell that it has company.

`vmap` keeps the rows' values apart, but that is not enough against a hostile graph, which can blow
a rounding error up into a whole gradient. Kernels round by a batch's size and a row's place in it,
and differently from those of `RowByRow`. So:

- Every pass has the same number of lanes. Those without a row hold zeros.
- A row's lane follows from its own seed, and so do its dropout masks.
- No row can send its neighbours down the other path. A pass of empty lanes picks each step's path,
  and if a row then makes a pass fail, each of its rows must run again alone in its own lane.
- That is slow, so the operators taken are those that hardly raise for any value, and an index that
  is out of range spoils its own lane alone.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.func import vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from tdml.arithmetic import NATIVE
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Graph, Input, Node, Program, Result, State
from tdml.graph.operators import is_random, operator, out_of_place, values_in, writes
from tdml.graph.runtime.interpreter import Call, Values, interpret
from tdml.privacy.row_gradients import Gradients, Row, RowByRow, Tensors

_PLAIN = """
    abs add addmm baddbmm bmm clamp clamp_max clamp_min cumsum div einsum eq erf exp ge gt le linear
    log log1p logical_and logical_not logical_or lt masked_fill matmul maximum minimum mm mul ne neg
    pow reciprocal rsqrt rsub sqrt square sub where __and__ __or__ bitwise_not
    elu gelu glu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax mish relu relu6
    selu sigmoid silu softmax softplus tanh
    amax amin linalg_vector_norm logsumexp max mean min std sum var
    adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d batch_norm conv1d conv2d conv3d
    group_norm instance_norm layer_norm max_pool1d max_pool2d pad rms_norm
    scaled_dot_product_attention
    binary_cross_entropy_with_logits huber_loss l1_loss mse_loss smooth_l1_loss
    alias cat chunk clone contiguous detach expand expand_as flatten getitem ones_like permute
    repeat reshape select slice split split_with_sizes squeeze stack t to transpose type_as unbind
    movedim mT narrow numpy_T reshape_as swapaxes unflatten unsqueeze view view_as zeros_like
    _to_copy
"""
_DROPOUTS = frozenset({"dropout", "feature_dropout"})
_CLASS_LOSSES = frozenset({"cross_entropy_loss", "nll_loss", "nll_loss_nd"})
_INDEX_ARGUMENTS = dict.fromkeys(_CLASS_LOSSES, "target") | {
    "embedding": "indices",
    "gather": "index",
    "index_select": "index",
}
_TAKEN = frozenset({*_PLAIN.split(), *_DROPOUTS, *_INDEX_ARGUMENTS})
_UNTAKEN_SETTINGS = "rounding_mode", "scale_grad_by_freq", "sparse_grad"
"""The first divides whole numbers, which raises for a zero."""


def lane_of(seed: int, lanes: int) -> int:
    """From bits that the CPU's generator ignores."""
    return (seed >> 32) % lanes


def deal(seeds: Sequence[int], lanes: int) -> list[list[int]]:
    """Places in `seeds`, in passes within which no two share a lane."""
    queues = defaultdict[int, list[int]](list)
    for place, seed in enumerate(seeds):
        queues[lane_of(seed, lanes)].append(place)
    return [[n for n in each if n is not None] for each in zip_longest(*queues.values())]


class Vectorised(RowByRow):
    """In native arithmetic. Make one with `for_graph`."""

    def __init__(
        self, program: Program, graph: Graph, trained: Sequence[str], on: str, lanes: int
    ) -> None:
        super().__init__(program, graph, trained, on, NATIVE)
        self.lanes, self._blank = lanes, self.blank()
        self._dropouts: dict[Call, torch.Size] = {}

    @classmethod
    def for_graph(
        cls, program: Program, state: Tensors, trained: Sequence[str], on: str, lanes: int
    ) -> "Vectorised | None":
        """None if the train graph must run row by row. No row has a say in that."""
        flow = Flow(graph := _without_writes(program.train or program.eval))
        varying = flow.downstream([*map(State, trained), *(Input(c.name) for c in program.columns)])
        behind = flow.sources([graph.outputs["loss"]])
        if not all(_is_taken(graph.nodes[n], Result(n) in varying) for n in behind):
            return None
        try:
            built = cls(program, graph, trained, on, lanes)
            built.of(state, [])  # which also finds the dropouts' shapes
        except Exception:  # vmap lacks a rule, or the lanes do not fit in memory
            return None
        return built

    def of(self, state: Tensors, rows: Sequence[Row]) -> Gradients:
        """The rows must have a lane each, as `deal` sees to. There is a result for every lane."""
        seated = {lane_of(row.seed, self.lanes): row for row in rows}
        lanes = [seated.get(lane, self._blank) for lane in range(self.lanes)]
        columns = {
            name_of(Input(name)): torch.stack([row.columns[name] for row in lanes]).to(self._device)
            for name in self._blank.columns
        }
        drawn = [self._masks(row.seed) for row in lanes] if self._dropouts else [{}]
        masks = {name: torch.stack([each[name] for each in drawn]) for name in drawn[0]}
        weights = {name_of(State(name)): tensor.detach() for name, tensor in state.items()}
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(action="ignore"):
            found, usable = vmap(self._one, in_dims=(None, 0, 0))(weights, columns, masks)
        flat = torch.cat([each.reshape(self.lanes, each[0].numel()) for each in found], dim=1)
        taken = torch.tensor([lane in seated for lane in range(self.lanes)], device=self._device)
        return Gradients(flat, usable & taken)

    def _masks(self, seed: int) -> Tensors:
        """What each dropout makes of ones, which are the draws that `RowByRow` would get."""
        with NATIVE.seeded(seed, self._device):
            return {
                call.name: call.run({_name(call, "input"): torch.ones(shape, device=self._device)})
                for call, shape in self._dropouts.items()
            }

    def _one(self, weights: Tensors, columns: Tensors, masks: Tensors) -> tuple[Any, Tensor]:
        names, in_range = [name_of(State(name)) for name in self._trained], list[Tensor]()

        def run(call: Call, values: Values) -> Any:
            if call.random:
                given = values[_name(call, "input")]
                self._dropouts[call] = given.shape
                return given * masks[call.name].to(given.dtype) if masks else given
            if argument := _INDEX_ARGUMENTS.get(operator(call.node.op).family):
                index = values[name := _name(call, argument)]
                if not index.is_floating_point():
                    in_range.append((valid := _valid(call, index.long(), values)).all())
                    return call.run(values | {name: index.masked_fill(~valid, 0)})
            return call.run(values)

        def forward(*trained: Tensor) -> tuple[Tensor, Tensor]:
            values = {**weights, **dict(zip(names, trained, strict=True)), **columns}
            interpret(self._calls, values, run)
            loss = values[self._loss]
            return loss, torch.stack([loss.isfinite(), *in_range]).all()

        loss, backward, usable = vjp(forward, *(weights[name] for name in names), has_aux=True)  # type: ignore[misc]
        return backward(torch.ones_like(loss), retain_graph=False, create_graph=False), usable


def _is_taken(node: Node, varies: bool) -> bool:
    """A node that neither the rows nor a gradient reaches may be of any kind."""
    family = operator(node.op).family
    if node.when or writes(node) or (is_random(node) and family not in _DROPOUTS):
        return False
    return not varies or (family in _TAKEN and not any(map(node.args.get, _UNTAKEN_SETTINGS)))


def _without_writes(graph: Graph) -> Graph:
    """With new tensors for in-place changes that nothing can observe, and dense gradients."""
    flow, nodes = Flow(graph), []
    for index, node in enumerate(graph.nodes):
        op, args = node.op, {name: value for name, value in node.args.items() if name != "sparse"}
        if (plain := out_of_place(node)) and not flow.visible_writes(Result(index)):
            pairs = zip(operator(op).parameters, operator(plain).parameters, strict=False)
            op, args = plain, {new.name: args[old.name] for old, new in pairs if old.name in args}
        nodes.append(replace(node, op=op, args=args))
    return replace(graph, nodes=tuple(nodes))


def _valid(call: Call, index: Tensor, values: Values) -> Tensor:
    family, args = operator(call.node.op).family, dict[str, Any](call.node.args)
    indexed: Tensor = values[_name(call, "weight" if family == "embedding" else "self")]
    labels = family in _CLASS_LOSSES
    size: int = indexed.size(min(1, indexed.ndim - 1) if labels else args.get("dim", 0))
    within = (index >= 0) & (index < size)
    return within | index.eq(args.get("ignore_index", -100)) if labels else within


def _name(call: Call, argument: str) -> str:
    return name_of(next(values_in(call.node.args[argument])))
