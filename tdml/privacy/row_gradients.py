"""Each row's gradient alone, and their clipped sum. The graph is a stranger's, and may be hostile.

What a row adds to the sum depends on that row, its seed and the weights, and on nothing else. So
one row more moves the sum by at most the clipping norm, which is what the noise is sized for.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdml.arithmetic import Arithmetic
from tdml.core import FormatError
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Graph, Input, Program, State
from tdml.graph.operators import writes
from tdml.graph.runtime.interpreter import Bindings, Call, Values, interpret
from tdml.graph.shapes import BatchShape, longest, sizes_of

Tensors = Mapping[str, Tensor]

_BLOCK_VALUES = 2**17
"""So many are held in float64 at a time."""


class Row(NamedTuple):
    columns: Tensors
    """As a batch of one."""
    seed: int
    """Secret, and drawn afresh for each row in each step."""


class Gradients(NamedTuple):
    values: Tensor
    """A matrix. Each of its rows has the gradients of all trainable tensors, end to end."""
    usable: Tensor
    """A bool for each of its rows."""


class ClippedSum:
    def __init__(self, size: int, max_norm: float, device: str) -> None:
        self.total = torch.zeros(size, dtype=torch.float64, device=device)
        self._max_norm = max_norm

    def add(self, gradients: Gradients) -> int:
        """Add the rows that are usable and finite, and say how many those were."""
        count = len(gradients.usable)
        width = max(1, _BLOCK_VALUES // count) if self.total.is_cpu else 64 * _BLOCK_VALUES // count
        blocks = gradients.values.split(width, dim=1)
        lengths = [torch.linalg.vector_norm(each, dim=1, dtype=torch.float64) for each in blocks]
        norms = torch.linalg.vector_norm(torch.stack(lengths, dim=1), dim=1)
        # The others are left out and not scaled, since zero times NaN is NaN.
        kept = (gradients.usable & norms.isfinite()).nonzero()[:, 0]
        scales = self._max_norm / norms[kept].clamp(min=self._max_norm)
        for block, total in zip(blocks, self.total.split(width), strict=True):
            rows = block if len(kept) == count else block.index_select(0, kept)
            total.addmv_(rows.double().T, scales)
        return len(kept)


class RowByRow:
    """Runs any graph, on one row at a time. It is the reference for `Vectorised`."""

    lanes = 1
    """The most rows that `of` takes."""

    def __init__(
        self, program: Program, graph: Graph, trained: Sequence[str], on: str, how: Arithmetic
    ) -> None:
        """`trained` are the tensors that get a gradient, `on` is a device."""
        self._program, self._trained = program, trained
        self._device, self._arithmetic = torch.device(on), how
        flow, self._shape = Flow(graph), BatchShape(1, longest(program.columns))
        behind = flow.sources([graph.outputs["loss"]])
        self._calls = Bindings(flow, behind, self._device, how)[self._shape]
        self._loss = name_of(graph.outputs["loss"])
        self._written = {n: [*map(name_of, writes(graph.nodes[n]))] for n in behind}
        self._buffers = [each.name for each in program.tensors if each.role == "buffer"]

    def blank(self) -> Row:
        """A row of zeros, on which a graph can be tried without touching the data."""
        columns = {
            each.name: torch.zeros(sizes_of(each, self._shape), dtype=each.spec.torch_dtype)
            for each in self._program.columns
        }
        return Row(columns, 0)

    @torch.enable_grad()
    def of(self, state: Tensors, rows: Sequence[Row]) -> Gradients:
        """It changes neither `state` nor the rows, even if it raises."""
        [row], shared = rows, {each.untyped_storage() for each in state.values()}
        own = {name: tensor.detach() for name, tensor in state.items()}
        own |= {name: own[name].clone() for name in self._buffers if name in own}
        leaves = [own[name].requires_grad_() for name in self._trained]
        values: Values = {name_of(State(name)): tensor for name, tensor in own.items()}
        for name, column in row.columns.items():
            values[name_of(Input(name))] = column.to(self._device, copy=True)

        def run(call: Call, values: Values) -> Any:
            # A program's check goes by schemas, and some operators return a view without saying so.
            for name in self._written[call.index]:
                if values[name].untyped_storage() in shared:
                    raise FormatError("The graph changes a weight in place.")
            return call.run(values)

        with self._arithmetic.seeded(row.seed, self._device):
            interpret(self._calls, values, run)
            (loss := values[self._loss]).backward()
        found = (torch.zeros_like(each) if each.grad is None else each.grad for each in leaves)
        flat = torch.cat([each.to_dense().reshape(1, -1) for each in found], dim=1)
        return Gradients(flat, loss.isfinite().reshape(1))
