"""One stage spread over the ranks of a `torch.distributed` group, which all run the same calls.

Every rank sees whole inputs and whole outputs, so the round around the stage needs no change.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdml.arithmetic import Arithmetic
from tdml.core import JobError, derive_seed
from tdml.core.tensors import whole
from tdml.core.torch_internals import OpOverload
from tdml.graph.ir import COUNT, FLOOR, TERM, Graph, Program, State, Value
from tdml.graph.operators import values_in
from tdml.graph.runtime.stage import Stage
from tdml.graph.shapes import BatchShape

Parallelism = Literal["data", "tensor"]
_Move = Callable[[Tensor], Tensor]

MIN_SHARDED_VALUES = 16_384
"""A smaller weight stays whole on every rank: gathering its result costs more than it saves."""

_SHARDED_ARGUMENTS = {
    ("linear.default", "weight"): 0,
    ("addmm.default", "mat2"): 1,
    ("embedding.default", "weight"): 1,
}
"""The dimension to cut, chosen so that each rank computes some of the output's features."""


_kind: type[Stage] = Stage


def spread_stages(parallelism: Parallelism) -> None:
    """From now on, spread this process's stages over its default process group."""
    global _kind
    _kind = DataParallelStage if parallelism == "data" else TensorParallelStage


def build_stage(
    program: Program, graph: Graph, start: int, stop: int, device: str, arithmetic: Arithmetic
) -> Stage:
    """A portable stage is never spread, since that would change its bits."""
    if arithmetic.portable:
        return Stage(program, graph, start, stop, device, arithmetic)
    return _kind(program, graph, start, stop, device)


def laid_out_like(model: Tensor, value: Tensor) -> Tensor:
    """A whole tensor, cut over the ranks as `model` is."""
    if not hasattr(model, "device_mesh"):
        return value
    return _distribute(whole(value), model.device_mesh, model.placements)  # type: ignore[attr-defined]


def _distribute(value: Tensor, mesh: Any, placements: Sequence[Any]) -> Tensor:
    from torch.distributed.tensor import distribute_tensor  # slow, and few workers need it

    return distribute_tensor(value, mesh, placements, src_data_rank=None)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, there: _Move, back: _Move) -> Tensor:
        ctx.back = back
        return there(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def _communicate(value: Tensor, there: _Move, back: _Move) -> Tensor:
    """Move a tensor between the ranks, and its gradient the other way."""
    return cast(Tensor, _Collective.apply(value, there, back))  # type: ignore[no-untyped-call]


def _summed(value: Tensor) -> Tensor:
    total = value.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def _from_first_rank(value: Tensor) -> Tensor:
    """Ranks that sent different bits would part ways in a replay."""
    agreed = value.clone(memory_format=torch.contiguous_format)
    dist.broadcast(agreed, 0)
    return agreed


def _counted_once(gradient: Tensor) -> Tensor:
    return gradient if dist.get_rank() == 0 else torch.zeros_like(gradient)


class _RowSplit:
    """A batch split over the ranks, along one dimension of a tensor."""

    def __init__(self, rows: int, dimension: int) -> None:
        ranks, self._dimension = dist.get_world_size(), dimension
        self._sizes = [rows // ranks + (rank < rows % ranks) for rank in range(ranks)]
        self.own = self._sizes[dist.get_rank()]

    def take(self, value: Tensor) -> Tensor:
        return torch.split(value, self._sizes, self._dimension)[dist.get_rank()].clone()

    def gather(self, value: Tensor) -> Tensor:
        pieces, shape = [], list(value.shape)
        for rank, size in enumerate(self._sizes):
            shape[self._dimension] = size
            pieces.append(value.contiguous() if rank == dist.get_rank() else value.new_empty(shape))
            dist.broadcast(pieces[-1], rank)
        return torch.cat(pieces, self._dimension)


class DataParallelStage(Stage):
    """Each rank takes some rows. As in DDP, each normalises its own, and rank 0's buffers win."""

    def forward(
        self,
        state: Mapping[str, Tensor],
        columns: Mapping[str, Tensor],
        boundary: Mapping[str, Tensor],
        shape: BatchShape,
        seed: int,
    ) -> dict[str, Tensor]:
        arguments = state, columns, boundary, shape, seed
        # Ranks that took different branches would wait for each other in different places.
        branches = any(node.when for node in self._graph.nodes[self.start : self.stop])
        parallel = shape.rows >= 2 * dist.get_world_size() and not branches
        if parallel and (outputs := self._forward(*arguments, True)):
            return outputs
        return self._forward(*arguments, False)  # every rank does it all, and one counts

    def _forward(
        self,
        state: Mapping[str, Tensor],
        columns: Mapping[str, Tensor],
        boundary: Mapping[str, Tensor],
        shape: BatchShape,
        seed: int,
        parallel: bool,
    ) -> dict[str, Tensor]:
        """Nothing, if some rank's rows are all masked, so that its loss has no gradient."""
        rows = shape.rows
        batch, inputs = _RowSplit(rows, 0), {}
        for name, value in boundary.items():
            if parallel and (split := self._row_split(self.inputs, name, shape)):
                inputs[name] = _communicate(value, split.take, split.gather)
            else:
                inputs[name] = _communicate(value, torch.clone, _summed)
        if parallel:
            columns = {name: batch.take(value) for name, value in columns.items()}
            seed = derive_seed(seed, dist.get_rank())
        own = batch.own if parallel else rows
        outputs = super().forward(state, columns, inputs, shape._replace(rows=own), seed)
        counts = {n: value for n, value in outputs.items() if parallel and n.startswith(COUNT)}
        if any(_summed((count == 0).long()) for count in counts.values()):
            return {}
        totals = {name: _summed(count) for name, count in counts.items()}
        for name, value in outputs.items():
            if parallel and name.startswith((TERM, COUNT)):
                count, floor = (kind + name.removeprefix(TERM) for kind in (COUNT, FLOOR))
                divided = count in counts and floor not in outputs
                share = float(counts[count] / totals[count]) if divided else 1
                outputs[name] = _communicate(value * share, _summed, torch.clone)
                continue
            split = None
            if parallel and name != "loss":
                split = batch if name == "output" else self._row_split(self.outputs, name, shape)
            if split:
                outputs[name] = _communicate(value, split.gather, split.take)
            elif parallel and (name == "loss" or value.requires_grad):  # such as a mean KL term
                outputs[name] = _communicate(value * (own / rows), _summed, torch.clone)
            else:
                outputs[name] = _communicate(value, _from_first_rank, _counted_once)
        return outputs

    @torch.no_grad()
    def sync_gradients(self, state: Mapping[str, Tensor]) -> None:
        gradients: dict[torch.dtype, list[Tensor]] = {}
        for tensor in self._program.tensors:
            value = state.get(tensor.name)
            if value is not None and tensor.role == "buffer":
                dist.broadcast(value, 0)
            elif value is not None and value.grad is not None:
                value.grad = value.grad.to_dense()  # the ranks looked up different rows
                gradients.setdefault(value.dtype, []).append(value.grad)
        for alike in gradients.values():
            total = _summed(torch.cat([gradient.reshape(-1) for gradient in alike]))
            for gradient, piece in zip(alike, total.split([g.numel() for g in alike]), strict=True):
                gradient.copy_(piece.view(gradient.shape))

    def _row_split(
        self, specs: Callable[[BatchShape], Mapping[str, Any]], name: str, batch: BatchShape
    ) -> _RowSplit | None:
        """How to split a boundary tensor, or None if its shape is the same whatever the rows."""
        rows = batch.rows
        shape, other = (specs(batch._replace(rows=n))[name].shape for n in (rows, rows + 1))
        varying = [n for n, size in enumerate(shape) if size != other[n]]
        if varying and [shape[n] for n in varying] != [rows]:
            raise JobError(
                f"A tensor of shape {list(shape)} crosses this stage's boundary, and its rows "
                'cannot be told apart. Use "tensor" parallelism for this job.'
            )
        return _RowSplit(rows, varying[0]) if varying else None


class _Gathering(TorchFunctionMode):
    """Runs a call on sharded weights across the ranks, and gives each the whole result."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        sharded = next((each for each in args if hasattr(each, "device_mesh")), None)
        if sharded is None or not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        from torch.distributed.tensor import DTensor

        def replicated(value: Any) -> Any:
            if isinstance(value, DTensor) or not isinstance(value, Tensor):
                return value
            return DTensor.from_local(value, sharded.device_mesh, run_check=False)

        return whole(func(*map(replicated, args), **kwargs)).clone()


class TensorParallelStage(Stage):
    """Each rank holds a slice of every large linear and embedding weight, as a `DTensor`."""

    def __init__(self, program: Program, graph: Graph, start: int, stop: int, device: str) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        super().__init__(program, graph, start, stop, device)
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, torch.device(device).type)  # type: ignore[arg-type]
        uses: dict[Value, list[int | None]] = {}
        for node in graph.nodes[start:stop]:
            for name, argument in node.args.items():
                for value in values_in(argument):
                    uses.setdefault(value, []).append(_SHARDED_ARGUMENTS.get((node.op, name)))
        self.sharded = {
            tensor.name: cuts[0]
            for tensor in program.tensors
            if None not in (cuts := uses.get(State(tensor.name), [None]))
            and math.prod(tensor.spec.shape) >= MIN_SHARDED_VALUES
        }

    def prepare(self, name: str, tensor: Tensor) -> Tensor:
        from torch.distributed.tensor import Shard

        prepared = super().prepare(name, whole(tensor))
        if (dimension := self.sharded.get(name)) is None:
            return prepared
        return _distribute(prepared, self._mesh, [Shard(dimension)]).clone()

    def forward(self, *arguments: Any, **keywords: Any) -> dict[str, Tensor]:
        with _Gathering():
            return super().forward(*arguments, **keywords)

    def peek(self, *arguments: Any, **keywords: Any) -> dict[str, Tensor]:
        with _Gathering():
            return super().peek(*arguments, **keywords)

    @torch.no_grad()
    def sync_gradients(self, state: Mapping[str, Tensor]) -> None:
        for name in self.sharded:
            weight: Any = state[name]
            if weight.grad is not None:
                weight.grad = weight.grad.redistribute(placements=weight.placements)
