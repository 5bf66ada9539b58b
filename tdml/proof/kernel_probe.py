"""Tries on their own the kernels that a probe's made-up rows may never reach.

An expert may get no token there, and LayerDrop may skip a layer. Each distinct call of that kind
runs once, forwards and backwards, on noise. A tiled product runs on one tile of each size.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from tdml.graph.allowed import BY_VECTOR_LIBRARY, GROUPED_MM
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Graph, Input, Program, Result, Value
from tdml.graph.operators import operands, values_in
from tdml.graph.planning.dry_run import data_decided_kernels, dry_run
from tdml.graph.runtime.interpreter import Call, Values
from tdml.graph.runtime.layout import arrange, channels_last_values
from tdml.graph.runtime.tiles import TILE_ROWS, TILED_ARGUMENTS
from tdml.graph.shapes import BatchShape


def kernel_results(
    program: Program, graph: Graph, nodes: range, shapes: Sequence[BatchShape], device: str
) -> Iterator[dict[str, Tensor]]:
    """What each such call among `nodes` gives, with its gradients."""
    flow, place, tried = Flow(graph), torch.device(device), set[object]()
    kernels = sorted(data_decided_kernels(flow).intersection(nodes))
    channels_last = {name_of(value) for value in channels_last_values(flow, place)}
    from_batch = flow.downstream(Input(column.name) for column in program.columns)
    alike = all(_is_alike_at_every_shape(flow, index, from_batch) for index in kernels)
    for shape in shapes[: bool(kernels)] if alike else shapes:
        run = dry_run(program, graph, shape)
        for index in kernels:
            node, given = graph.nodes[index], _whole_tiles(flow, index, run.operands[index])
            settings = [(k, v) for k, v in sorted(node.args.items()) if not any(values_in(v))]
            layouts = [(t.shape, t.stride(), t.dtype, t.requires_grad) for t in given.values()]
            if (key := (node.op, *settings, *layouts)) not in tried:
                tried.add(key)
                torch.manual_seed(0)
                values = {name: _noise(like, place) for name, like in given.items()}
                values |= {n: arrange(values[n], True) for n in channels_last.intersection(values)}
                # Noise is not positive definite.
                with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
                    yield _results(Call(flow, index, shape, place), values)


def _is_alike_at_every_shape(flow: Flow, index: int, from_batch: Collection[Value]) -> bool:
    """Tiles are, unless the matrix that they are multiplied by comes from the batch too."""
    node = flow.graph.nodes[index]
    if node.op in BY_VECTOR_LIBRARY:
        return True
    if node.op == GROUPED_MM:
        return operands(node)[0] not in from_batch
    rest = (value for name, value in node.args.items() if name != TILED_ARGUMENTS.get(node.op))
    return Result(index) in flow.data_sized and not any(value in from_batch for value in rest)


def _whole_tiles(flow: Flow, index: int, given: Values) -> Values:
    node = flow.graph.nodes[index]
    if node.op == GROUPED_MM:
        matrices, ends, rows = map(name_of, operands(node))
        given = given | {matrices: given[matrices][:1], ends: given[ends][:1]}
    elif Result(index) in flow.data_sized and node.op in TILED_ARGUMENTS:
        rows = name_of(next(values_in(node.args[TILED_ARGUMENTS[node.op]])))
    else:
        return given
    tiles = given[rows].new_empty((sum(TILE_ROWS), given[rows].shape[-1]))
    return given | {rows: tiles.requires_grad_(given[rows].requires_grad)}


def _noise(like: Tensor, device: torch.device) -> Tensor:
    """The only whole numbers that these kernels take say where a group of rows ends."""
    if not like.is_floating_point() and not like.is_complex():
        return torch.tensor(sum(TILE_ROWS)).to(device, like.dtype).expand(like.shape)
    extent = 1 + sum(
        max(n - 1, 0) * step for n, step in zip(like.shape, like.stride(), strict=True)
    )
    memory = (torch.rand(extent) - 0.5).to(device, like.dtype)
    return memory.as_strided(like.shape, like.stride()).requires_grad_(like.requires_grad)


def _results(call: Call, values: Values) -> dict[str, Tensor]:
    result = call.run(values)
    found = list(result) if isinstance(result, tuple | list) else [result]
    if outputs := [each for each in found if each.requires_grad]:
        leaves = [each for each in values.values() if each.requires_grad]
        seeds = [_noise(each.contiguous(), each.device).detach() for each in outputs]
        found += torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    real = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in found)
    return {str(number): each.detach() for number, each in enumerate(real)}
