"""Runs a model and its exported graph side by side, and refuses the graph if they part."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tdml.core import FormatError, JobError
from tdml.graph.export import tracing
from tdml.graph.export.inventory import Inventory
from tdml.graph.export.objective import Objective
from tdml.graph.export.sample import Sample
from tdml.graph.export.tracing import Named
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Graph, Input, Program, State, Symbol
from tdml.graph.operators import is_random
from tdml.graph.runtime.interpreter import bind, interpret
from tdml.graph.shapes import BatchShape, shape_of
from tdml.graph.weighting import Piece, combined_loss

SMALL_BYTES = 32 * 2**20
"""A model up to this size gets more steps and rows, and no more than this of it is ever copied."""

_HALF = ("float16", "bfloat16")
_SMALL_STEPS, _LARGE_STEPS = ((0, 1, 2, 3), (3, 2, 2, 1), (0, 0, 3, 1)), ((0, 1), (3, 2))
"""The rows of the sample that each step takes. A large model goes backwards in the first only."""
_SKETCH_VALUES = 1024
# A hook that clips does nothing to a gradient of the usual size.
_SCALES, _HALF_SCALES = (1.0, 2.0**24, 2.0**-24), (1.0, 2.0**10)


@dataclass(frozen=True)
class Comparison:
    objective: Objective
    inventory: Inventory
    program: Program
    sample: Sample

    def check_steps(self, graph: Graph, custom_gradient_layers: list[str]) -> None:
        """Compare a few steps' outputs and, in training, their buffers and gradients too."""
        train, buffers = graph is self.program.train, self._buffers()
        small = is_small(self.objective)
        steps = _SMALL_STEPS if small else _LARGE_STEPS
        scales = _HALF_SCALES if _is_half(self.program, graph) else _SCALES
        with tracing.eager(self.objective, train), ExitStack() as weights:
            for number, rows in enumerate(steps):
                scale = scales[number % len(scales)] if custom_gradient_layers else 1.0
                scale *= train and bool(small or custom_gradient_layers or number == 0)
                if not train:  # the eval graph changes no buffer, though the model might
                    named = self.objective.named_buffers()
                    buffers = {self.inventory.by_path.get(p, p): b.clone() for p, b in named}
                try:
                    what = self._difference(graph, self.sample.rows(rows), buffers, scale)
                except RuntimeError as error:
                    what = "gradient"
                    if not custom_gradient_layers:
                        raise JobError(f"The model's backward pass fails: {error}") from error
                if what:
                    raise _refusal(what, number + 1, custom_gradient_layers)
                if train and number == 0:
                    weights.enter_context(self._moved_weights())

    def check_shapes(self, graph: Graph, shapes: Iterable[BatchShape]) -> None:
        """Compare outputs and buffers on a batch of each shape."""
        for shape in sorted(shapes):
            with tracing.eager(self.objective, graph is self.program.train):
                try:
                    differs = bool(
                        self._difference(graph, self.sample.resized(shape), self._buffers())
                    )
                except JobError:
                    continue  # The model itself takes no such batch.
                except (FormatError, IndexError, RuntimeError, ValueError):
                    differs = True
            if differs:
                raise tracing.shape_refusal(self.sample.shape, shape)

    @torch.no_grad()
    def couples_rows(self) -> bool:
        """Whether the sample's loss in eval mode differs from that of its halves, put together."""
        graph, state = self.program.eval, self._weights() | self._buffers()
        if any(map(is_random, graph.nodes)):
            return False
        every = range(4 if is_small(self.objective) else 2)
        try:
            whole, *halves = (
                Piece(self._run(graph, state, self.sample.rows(rows)), len(rows))
                for rows in (every, every[: len(every) // 2], every[len(every) // 2 :])
            )
        except (IndexError, RuntimeError, ValueError):
            return True
        together, apart = (torch.tensor(combined_loss(each)) for each in ([whole], halves))
        return not _agree(apart, together, _tolerance(self.program, graph))

    def _difference(self, graph: Graph, batch: Named, buffers: Named, scale: float = 0) -> str:
        """The first thing on which the two disagree. Gradients are of the loss times `scale`."""
        own: Named = {n: p for n, p in self.objective.model.named_parameters() if p.requires_grad}
        state, tolerance = self._weights() | buffers, _tolerance(self.program, graph)
        with torch.set_grad_enabled(bool(scale)):
            expected = tracing.call(self.objective, batch.values())
            due = _gradients(expected["loss"] * scale, own) if scale else {}
            leaves = {name: state[name].requires_grad_() for name in due}
            outputs = self._run(graph, state, batch)
            found = _gradients(outputs["loss"] * scale, leaves) if scale else {}
        for tensor in self.program.tensors:
            if tensor.role != "trainable" and tensor.name in found:  # a job would not train it
                found[tensor.name].zero_()
        pairs = {name: (outputs[name], expected[name]) for name in expected if name in outputs}
        for path, buffer in self.objective.named_buffers() if graph is self.program.train else ():
            name = self.inventory.by_path.get(path, "")
            if name in state:
                pairs[f"buffer {name!r}"] = (state[name], buffer)
        for name, (got, wanted) in pairs.items():
            if not _agree(got.detach(), wanted.detach(), tolerance):
                return name
        for buffer in buffers.values():
            buffer.detach_()
        # A gradient that should be zero is the rounding of larger ones.
        floor = 0.01 * max((float(each.nan_to_num(0, 0, 0)[0]) for each in due.values()), default=0)
        wrong = (name for name in due if not _agree(found[name], due[name], 10 * tolerance, floor))
        return next((f"gradient of {name!r}" for name in wrong), "")

    def _run(self, graph: Graph, state: Named, batch: Named) -> dict[str, Any]:
        """Unlike a stage, this keeps the model's layouts and its one stream of random numbers."""
        values: dict[str, Any] = {name_of(Input(name)): column for name, column in batch.items()}
        values |= {name_of(State(name)): tensor for name, tensor in state.items()}
        shape = shape_of(self.program.columns, batch)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(tracing.CHECK_SEED)
            interpret(bind(Flow(graph), shape, torch.device("cpu")), values)
        return {name: values[name_of(result)] for name, result in graph.outputs.items()}

    def _weights(self) -> Named:
        """They share memory with the model."""
        return {t.name: self.inventory.tensors[t.name].detach() for t in self.program.tensors}

    def _buffers(self) -> Named:
        names = (tensor.name for tensor in self.program.tensors if tensor.role == "buffer")
        return {name: self.inventory.tensors[name].detach().clone() for name in names}

    @contextmanager
    def _moved_weights(self) -> Iterator[None]:
        """Moves copies of the weights, as an optimizer would, to show up a stale cache."""
        trainable = [tensor for tensor in self.program.tensors if tensor.role == "trainable"]
        with ExitStack() as stack:
            room = SMALL_BYTES
            for tensor in sorted(trainable, key=lambda each: each.spec.size_bytes):
                if (room := room - tensor.spec.size_bytes) >= 0:
                    parameter = self.inventory.tensors[tensor.name]
                    stack.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = parameter.data * 0.9 + 0.01
            yield


def is_small(objective: Objective) -> bool:
    return sum(parameter.nbytes for parameter in objective.parameters()) <= SMALL_BYTES


def custom_gradient_refusal(layer: str) -> JobError:
    return JobError(
        f"Cannot export layer {layer!r}: it changes gradients with a hook "
        "or a custom autograd Function, and Python code cannot travel. Use `detach`: "
        "`x + (f(x) - x).detach()` passes a gradient straight through f, and "
        "`2 * x.detach() - x` reverses it."
    )


def _refusal(what: str, step: int, custom_gradient_layers: list[str]) -> JobError:
    if what.startswith("gradient") and custom_gradient_layers:
        return custom_gradient_refusal(custom_gradient_layers[0])
    return JobError(
        f"Cannot export layer 'model': in step {step} of a trial, the traced graph's {what} "
        "differs from the model's own on the same rows. The model seems to remember something "
        "outside its buffers, such as a value that it computes once and keeps. Compute it in "
        "each forward pass, or keep it in a buffer of a fixed shape."
    )


def _gradients(loss: Tensor, parameters: Named) -> Named:
    """Each gradient's norm and some of its values. The rest is freed as soon as it is made."""
    sketches: Named = {}

    def keep(name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse:
            return None
        sketches[name] = _sketch(gradient)
        return gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as stack:
        for name, parameter in parameters.items():
            stack.callback(parameter.register_hook(partial(keep, name)).remove)
        if loss.requires_grad:  # LayerDrop may have skipped every layer that trains
            torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    unused = {name: p for name, p in parameters.items() if name not in sketches}
    return sketches | {name: _sketch(p.new_zeros(()).expand_as(p)) for name, p in unused.items()}


def _sketch(gradient: Tensor) -> Tensor:
    count, wide = gradient.numel(), torch.promote_types(gradient.dtype, torch.float32)
    picked = torch.arange(0, count, (count // _SKETCH_VALUES) | 1)
    norm = torch.linalg.vector_norm(gradient, dtype=wide)
    return torch.cat([norm[None], gradient.take(picked).to(wide)])


def _is_half(program: Program, graph: Graph) -> bool:
    dtypes = {a.name for node in graph.nodes for a in node.args.values() if isinstance(a, Symbol)}
    return not (dtypes | {tensor.spec.dtype for tensor in program.tensors}).isdisjoint(_HALF)


def _tolerance(program: Program, graph: Graph) -> float:
    return 2e-2 if _is_half(program, graph) else 1e-4


def _agree(got: Tensor, expected: Tensor, tolerance: float, floor: float = 0.1) -> bool:
    """A value near zero is a difference of larger ones, and `floor` allows for their rounding."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if torch.equal(got, expected) or not expected.is_floating_point():
        return torch.equal(got, expected)
    scale = max(float(expected.nan_to_num(0, 0, 0).abs().max()), floor)
    return torch.allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
