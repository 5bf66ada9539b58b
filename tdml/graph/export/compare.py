"""Checks that an exported graph computes what the model itself does."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tdml.errors import FormatError, JobError
from tdml.graph.export.inventory import Inventory
from tdml.graph.export.objective import Objective
from tdml.graph.export.tracing import (
    CHECK_SEED,
    EagerRun,
    batch_size_refusal,
    eager_gradients,
    gradients,
    run_eagerly,
)
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Graph, Input, Program, State, Symbol
from tdml.graph.runtime.calls import Call

_HALF = ("float16", "bfloat16")


def compare(
    objective: Objective,
    inventory: Inventory,
    program: Program,
    graph: Graph,
    sample: Mapping[str, Tensor],
    other_rows: Iterable[int],
) -> None:
    """Compare outputs and buffers on `sample`, and on batches of each size in `other_rows`."""
    train, rows = graph is program.train, len(next(iter(sample.values())))
    expected = run_eagerly(objective, list(sample.values()), train)
    if what := _difference(inventory, program, graph, sample, expected):
        raise JobError(
            f"Cannot export layer 'model': the traced graph's {what} differs from the model's own "
            "on the same rows. The model seems to remember something outside its buffers, such as "
            "a Python counter, or to draw random numbers from Python or NumPy."
        )
    for count in sorted(other_rows):
        batch = {name: column[torch.arange(count) % rows] for name, column in sample.items()}
        try:
            expected = run_eagerly(objective, list(batch.values()), train)
        except JobError:
            continue  # The model itself takes no such batch.
        try:
            differs = bool(_difference(inventory, program, graph, batch, expected))
        except (FormatError, IndexError, RuntimeError, ValueError):
            differs = True
        if differs:
            raise batch_size_refusal(rows)


def compare_gradients(
    objective: Objective,
    inventory: Inventory,
    program: Program,
    graph: Graph,
    sample: Mapping[str, Tensor],
    layer: str,
) -> None:
    """`layer` has a backward pass of its own, which is harmless only if it is the true gradient."""
    refusal = JobError(
        f"Cannot export layer {layer!r}: it changes gradients with a hook or a custom autograd "
        "Function, and Python code cannot travel. Use `detach`: `x + (f(x) - x).detach()` passes "
        "a gradient straight through f, and `2 * x.detach() - x` reverses it."
    )
    own = {
        n: t for n, t in inventory.tensors.items() if n in inventory.parameters and t.requires_grad
    }
    state = _fresh_state(inventory, program)
    try:
        expected = eager_gradients(objective, list(sample.values()), own)
        with torch.enable_grad():
            leaves = {name: state[name].requires_grad_() for name in own}
            found = gradients(_run(graph, state, sample)["loss"], leaves)
    except RuntimeError as error:
        raise refusal from error
    tolerance = _tolerance(program, graph)
    if not all(_agree(found[name], expected[name], tolerance) for name in own):
        raise refusal


def _difference(
    inventory: Inventory,
    program: Program,
    graph: Graph,
    batch: Mapping[str, Tensor],
    expected: EagerRun,
) -> str | None:
    """The name of the first output or buffer on which the graph and the model disagree."""
    state = _fresh_state(inventory, program)
    with torch.no_grad():
        outputs = _run(graph, state, batch)
    pairs = {name: (outputs[name], expected.outputs[name]) for name in outputs}
    if graph is program.train:
        for path, buffer in expected.buffers.items():
            name = inventory.by_path.get(path, "")
            if name in state and state[name].shape == buffer.shape:
                pairs[f"buffer {name!r}"] = (state[name], buffer)
    tolerance = _tolerance(program, graph)
    return next((name for name, pair in pairs.items() if not _agree(*pair, tolerance)), None)


def _tolerance(program: Program, graph: Graph) -> float:
    dtypes = {a.name for node in graph.nodes for a in node.args.values() if isinstance(a, Symbol)}
    dtypes |= {tensor.spec.dtype for tensor in program.tensors}
    return 1e-4 if dtypes.isdisjoint(_HALF) else 2e-2


def _fresh_state(inventory: Inventory, program: Program) -> dict[str, Tensor]:
    """Buffers are copied, and the rest shares memory with the model."""
    state = {tensor.name: inventory.tensors[tensor.name].detach() for tensor in program.tensors}
    return state | {t.name: state[t.name].clone() for t in program.tensors if t.role == "buffer"}


def _run(graph: Graph, state: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> dict[str, Any]:
    """Unlike a stage, this keeps the model's own layouts and its one stream of random numbers."""
    values: dict[str, Any] = {name_of(Input(name)): column for name, column in batch.items()}
    values |= {name_of(State(name)): tensor for name, tensor in state.items()}
    flow, rows = Flow(graph), len(next(iter(batch.values())))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(CHECK_SEED)
        for index in range(len(graph.nodes)):
            call = Call(flow, index, rows, torch.device("cpu"))
            values[call.name] = call(values)
            for name in call.dead:
                del values[name]
    return {name: values[name_of(result)] for name, result in graph.outputs.items()}


def _agree(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if torch.equal(got, expected) or not expected.is_floating_point():
        return torch.equal(got, expected)
    # A loss near zero is a difference of larger numbers, and carries their rounding.
    scale = max(float(expected.nan_to_num(0, 0, 0).abs().max()), 0.1)
    return torch.allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
