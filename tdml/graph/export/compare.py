"""Checks that an exported graph computes what the model itself does."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tdml.core import FormatError, JobError
from tdml.graph.export import tracing
from tdml.graph.export.inventory import Inventory
from tdml.graph.export.objective import Objective
from tdml.graph.export.tracing import Named
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Graph, Input, Program, State, Symbol
from tdml.graph.runtime.interpreter import bind, interpret

_HALF = ("float16", "bfloat16")


@dataclass(frozen=True)
class Comparison:
    objective: Objective
    inventory: Inventory
    program: Program
    sample: Named

    def check_outputs(self, graph: Graph, other_rows: Iterable[int]) -> None:
        """Compare outputs and buffers on the sample, and on a batch of each of `other_rows`."""
        train, rows = graph is self.program.train, len(next(iter(self.sample.values())))
        expected = tracing.run_eagerly(self.objective, list(self.sample.values()), train)
        if what := self._difference(graph, self.sample, expected):
            raise JobError(
                f"Cannot export layer 'model': the traced graph's {what} differs from the model's "
                "own on the same rows. The model seems to remember something outside its buffers, "
                "such as a Python counter, or to draw random numbers from Python or NumPy."
            )
        for count in sorted(other_rows):
            batch = {name: c[torch.arange(count) % rows] for name, c in self.sample.items()}
            try:
                expected = tracing.run_eagerly(self.objective, list(batch.values()), train)
            except JobError:
                continue  # The model itself takes no such batch.
            try:
                differs = bool(self._difference(graph, batch, expected))
            except (FormatError, IndexError, RuntimeError, ValueError):
                differs = True
            if differs:
                raise tracing.batch_size_refusal(rows)

    def check_gradients(self, graph: Graph, layer: str) -> None:
        """`layer` has its own backward pass, which is harmless only if it is the true gradient."""
        refusal = JobError(
            f"Cannot export layer {layer!r}: it changes gradients with a hook or a custom autograd "
            "Function, and Python code cannot travel. Use `detach`: `x + (f(x) - x).detach()` "
            "passes a gradient straight through f, and `2 * x.detach() - x` reverses it."
        )
        own: Named = {n: p for n, p in self.objective.model.named_parameters() if p.requires_grad}
        state = self._fresh_state()
        try:
            expected = tracing.eager_gradients(self.objective, list(self.sample.values()), own)
            with torch.enable_grad():
                leaves = {name: state[name].requires_grad_() for name in own}
                found = tracing.gradients(_run(graph, state, self.sample)["loss"], leaves)
        except RuntimeError as error:
            raise refusal from error
        tolerance = _tolerance(self.program, graph)
        if not all(_agree(found[name], expected[name], tolerance) for name in own):
            raise refusal

    def _difference(self, graph: Graph, batch: Named, eager: tuple[Named, Named]) -> str | None:
        """The name of the first output or buffer on which the graph and the model disagree."""
        expected, buffers = eager
        state = self._fresh_state()
        with torch.no_grad():
            outputs = _run(graph, state, batch)
        pairs = {name: (outputs[name], expected[name]) for name in outputs}
        if graph is self.program.train:
            for path, buffer in buffers.items():
                name = self.inventory.by_path.get(path, "")
                if name in state and state[name].shape == buffer.shape:
                    pairs[f"buffer {name!r}"] = (state[name], buffer)
        tolerance = _tolerance(self.program, graph)
        return next((name for name, pair in pairs.items() if not _agree(*pair, tolerance)), None)

    def _fresh_state(self) -> Named:
        """Buffers are copied, and the rest shares memory with the model."""
        tensors = self.program.tensors
        state = {tensor.name: self.inventory.tensors[tensor.name].detach() for tensor in tensors}
        return state | {t.name: state[t.name].clone() for t in tensors if t.role == "buffer"}


def _tolerance(program: Program, graph: Graph) -> float:
    dtypes = {a.name for node in graph.nodes for a in node.args.values() if isinstance(a, Symbol)}
    dtypes |= {tensor.spec.dtype for tensor in program.tensors}
    return 1e-4 if dtypes.isdisjoint(_HALF) else 2e-2


def _run(graph: Graph, state: Named, batch: Named) -> dict[str, Any]:
    """Unlike a stage, this keeps the model's own layouts and its one stream of random numbers."""
    values: dict[str, Any] = {name_of(Input(name)): column for name, column in batch.items()}
    values |= {name_of(State(name)): tensor for name, tensor in state.items()}
    rows = len(next(iter(batch.values())))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(tracing.CHECK_SEED)
        interpret(bind(Flow(graph), rows, torch.device("cpu")), values)
    return {name: values[name_of(result)] for name, result in graph.outputs.items()}


def _agree(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if torch.equal(got, expected) or not expected.is_floating_point():
        return torch.equal(got, expected)
    # A loss near zero is a difference of larger numbers, and carries their rounding.
    scale = max(float(expected.nan_to_num(0, 0, 0).abs().max()), 0.1)
    return torch.allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
