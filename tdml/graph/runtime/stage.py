"""Runs the nodes between two cuts of a graph, under ordinary autograd."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.core import Digest, FormatError, digest_record
from tdml.core.tensors import TensorSpec
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Graph, Input, Program, State
from tdml.graph.limits import MAX_SHAPES
from tdml.graph.planning.dry_run import dry_run
from tdml.graph.runtime.interpreter import Bindings, Call, Values, interpret
from tdml.graph.runtime.layout import layout_for
from tdml.graph.shapes import BatchShape, longest, shape_of


class _End(NamedTuple):
    """What crosses the cut at one end of a stage."""

    specs: dict[str, TensorSpec]
    differentiable: tuple[str, ...]


# A worker builds its stage afresh for each round and each replay, and a dry run is slow.
_known_ends: dict[tuple[Digest, BatchShape], dict[int, _End]] = {}


class Stage:
    """Nodes `[start, stop)` of a checked graph. Each end is one of its cuts, or one of its ends.

    Chained stages give the same bits as a single one, forwards and backwards, provided that their
    state comes from `prepare`.
    """

    def __init__(
        self,
        program: Program,
        graph: Graph,
        start: int,
        stop: int,
        device: str = "cpu",
        arithmetic: Arithmetic = NATIVE,
    ) -> None:
        count = len(graph.nodes)
        if not (start < stop and {start, stop} <= {0, *graph.cuts, count}):
            raise FormatError(
                f"A stage cannot run nodes {start} to {stop}: this graph of {count} nodes can "
                f"be cut only at {list(graph.cuts)}."
            )
        self.start, self.stop = start, stop
        self._program, self._graph, self._device = program, graph, torch.device(device)
        self._arithmetic = arithmetic
        self._flow = flow = Flow(graph)
        self._layout = layout_for(flow, self._device, arithmetic)
        received, sent = flow.crossing(start), flow.crossing(stop)
        self._received = [name_of(value) for value in received]
        self._returned = {name_of(value): name_of(value) for value in sent}
        if stop == count:
            self._returned = {name: name_of(value) for name, value in graph.outputs.items()}
        needed = {value for values in flow.reads[start:stop] for value in values}
        needed = needed.union(sent).difference(received)
        self.tensors = tuple(t.name for t in program.tensors if State(t.name) in needed)
        self.columns = tuple(c.name for c in program.columns if Input(c.name) in needed)
        self._state_names = [(name_of(State(name)), name) for name in self.tensors]
        self._column_names = [(name_of(Input(name)), name) for name in self.columns]
        self._calls = Bindings(flow, range(start, stop), self._device, arithmetic)
        self._peeks: dict[tuple[str, ...], Bindings] = {}
        self._latest: BatchShape | None = None

    def prepare(self, name: str, tensor: Tensor) -> Tensor:
        """A fresh copy of a state tensor, on the stage's device and in the layout it runs in."""
        return self._layout.state(name_of(State(name)), tensor.detach().to(self._device))

    def forward(
        self,
        state: Mapping[str, Tensor],
        columns: Mapping[str, Tensor],
        boundary: Mapping[str, Tensor],
        shape: BatchShape,
        seed: int,
    ) -> dict[str, Tensor]:
        """The boundary for the next stage or, from the last stage, the graph's outputs.

        Buffers in `state` change in place; `columns` and `boundary` never do. What a random
        node draws depends on `seed` and its own index.
        """
        device, layout = self._device, self._layout
        values: Values = {key: state[name] for key, name in self._state_names}
        for key, name in self._column_names:
            values[key] = layout.column(columns[name].to(device))
        for name in self._received:
            values[name] = layout.received(name, boundary[name].to(device))

        def run(call: Call, values: Values) -> Any:
            result = self._draw(call, values, seed) if call.random else call.run(values)
            return layout.pinned(call.name, result) if call.name in layout.pins else result

        interpret(self._calls[shape], values, run)
        return {name: values[key] for name, key in self._returned.items()}

    @torch.no_grad()
    def peek(
        self, names: Sequence[str], state: Mapping[str, Tensor], batch: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Some of the graph's outputs, from only the nodes behind them, in whichever stage."""
        results = [self._graph.outputs[name] for name in names]
        if (key := tuple(names)) not in self._peeks:
            sources = self._flow.sources(results)
            self._peeks[key] = Bindings(self._flow, sources, self._device, self._arithmetic)
        values: Values = {name_of(State(name)): tensor for name, tensor in state.items()}
        values |= {name_of(Input(name)): c.to(self._device) for name, c in batch.items()}
        interpret(self._peeks[key][shape_of(self._program.columns, batch)], values)
        return {name: values[name_of(result)] for name, result in zip(names, results, strict=True)}

    def sync_gradients(self, state: Mapping[str, Tensor]) -> None:
        """Call after a step's backward passes: a stage's ranks, if several, then agree on state."""

    def inputs(self, shape: BatchShape) -> dict[str, TensorSpec]:
        """The boundary that this stage receives. The first stage's is empty."""
        return self._boundary(self.start, shape)

    def outputs(self, shape: BatchShape) -> dict[str, TensorSpec]:
        """The boundary that this stage sends on. The last stage's is empty."""
        return self._boundary(self.stop, shape)

    @property
    def differentiable_inputs(self) -> tuple[str, ...]:
        """The inputs that must require a gradient, which is then owed to the stage before."""
        return self._differentiable(self.start)

    @property
    def differentiable_outputs(self) -> tuple[str, ...]:
        return self._differentiable(self.stop)

    def _boundary(self, cut: int, shape: BatchShape) -> dict[str, TensorSpec]:
        return dict(self._ends(shape)[cut].specs) if cut in self._graph.cuts else {}

    def _differentiable(self, cut: int) -> tuple[str, ...]:
        if cut not in self._graph.cuts:
            return ()
        # Any shape gives the same answer, and two rows are the fewest that every graph takes.
        shape = self._latest or BatchShape(2, longest(self._program.columns))
        return self._ends(shape)[cut].differentiable

    def _ends(self, shape: BatchShape) -> dict[int, _End]:
        self._latest = shape
        if (ends := _known_ends.get(key := (self._identity, shape))) is None:
            run = dry_run(self._program, self._graph, shape, self._arithmetic.power)
            ends = {
                n: _End(run.boundaries[n], run.differentiable[n])
                for n in (self.start, self.stop)
                if n in run.boundaries
            }
            if len(_known_ends) >= 2 * MAX_SHAPES:
                _known_ends.clear()
            _known_ends[key] = ends
        return ends

    @cached_property
    def _identity(self) -> Digest:
        span = self.start, self.stop
        return digest_record((self._program, self._graph, *span, self._arithmetic.name))

    def _draw(self, call: Call, values: Values, seed: int) -> Any:
        with self._arithmetic.seeded(_node_seed(seed, call.index), self._device):
            return call.run(values)


def _node_seed(seed: int, node: int) -> int:
    # The CPU generator keeps only the low 32 bits of a seed, so the high ones are folded in.
    mixed = (seed + (node + 1) * 0x9E3779B97F4A7C15) % 2**64
    return mixed ^ (mixed >> 32)
