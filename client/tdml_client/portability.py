"""Trying a program in portable arithmetic on a few real rows, before anything is paid."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic import Arithmetic, arithmetic_named
from tdml.arithmetic.portable.errors import NotPortableError, SelfTestError
from tdml.arithmetic.portable.kernel import only_backends
from tdml.arithmetic.portable.table import is_portable
from tdml.core import FormatError, JobError, warn
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Graph, Input, Program, State
from tdml.graph.portability import Obstacle, describe, obstacles_in
from tdml.graph.runtime.interpreter import Call, Values, bind, interpret
from tdml.graph.shapes import shape_of
from tdml.training.data import Batch

_TOLERANCES = {"output": 0.01, "loss": 0.01}
_GRADIENT_TOLERANCES = {"portable": 0.05, "portable-fast": 0.25}
"""ReLUs that flip do no harm, and move a gradient by a hundredth at 20 bits and a tenth at 14."""
_FAILURES = (FormatError, IndexError, RuntimeError, ValueError)
_CPU = torch.device("cpu")

_Results = dict[str, list[Tensor]]


def check_portability(
    name: str, program: Program, tensors: Mapping[str, Tensor], rows: Batch
) -> None:
    """Raise `JobError` with all that the arithmetic refuses, and warn if it strays from native."""
    if not (arithmetic := arithmetic_named(name)).portable:
        return
    trial, gaps = _Trial(arithmetic, program, tensors, rows), dict[str, float]()
    try:
        for graph in filter(None, (program.eval, program.train)):
            gaps |= trial.gaps(graph)
    except SelfTestError as error:
        warn(f"The job could not be tried here, and cannot be replayed here. {error}")
    except _FAILURES as error:
        if not trial.obstacles:
            cause = " ".join([str(error), *getattr(error, "__notes__", ())])
            raise JobError(
                f"The model fails in portable arithmetic: {cause} Change it, or use "
                'arithmetic="native". Nothing was paid.'
            ) from error
    if trial.obstacles:
        advice = _advice_on_data(rows, trial.obstacles)
        raise JobError(f"{describe(trial.obstacles)}{advice} Nothing was paid.")
    limits = _TOLERANCES | {"gradient": _GRADIENT_TOLERANCES[name]}
    if strays := [f"its {k} by {gap:.1%}" for k, gap in gaps.items() if gap > limits[k]]:
        finer = "portable" if name == "portable-fast" else "native"
        warn(
            f'On the first rows, arithmetic="{name}" moves the model from native: '
            f"{' and '.join(strays)}. That comes of a few features that are far larger than the "
            f'rest, or of a model that magnifies rounding. arithmetic="{finer}" rounds less.'
        )


def _advice_on_data(rows: Batch, obstacles: Iterable[Obstacle]) -> str:
    """float64 data is narrowed only for a model that has weights, and none in float64."""
    dtypes = {each.dtype for each in rows.values() if each.is_floating_point()} - {torch.float32}
    names = sorted(str(each).removeprefix("torch.") for each in dtypes)
    causes = " ".join(each.cause for each in obstacles)
    if name := next((name for name in names if name in causes), None):
        return f' The data holds {name}: convert it with .float(), or NumPy\'s .astype("float32").'
    return ""


class _Trial:
    """A node that is refused runs natively instead, so that one pass finds every obstacle."""

    def __init__(
        self, arithmetic: Arithmetic, program: Program, tensors: Mapping[str, Tensor], rows: Batch
    ) -> None:
        self._arithmetic, self._program = arithmetic, program
        self._tensors, self._rows = tensors, rows
        self._shape = shape_of(program.columns, rows)
        self.obstacles = list(obstacles_in(program))

    def gaps(self, graph: Graph) -> dict[str, float]:
        try:
            native = self._run(graph, portable=False)
        except _FAILURES:
            return {}  # the checks of rows and labels name the cause
        portable = self._run(graph, portable=True)
        return {name: _gap(portable[name], native[name]) for name in native}

    def _run(self, graph: Graph, *, portable: bool) -> _Results:
        flow, trains = Flow(graph), graph is self._program.train

        def run(call: Call, values: Values) -> Any:
            # Both passes draw portable random numbers, or dropout alone would set them apart.
            if (portable or call.random) and is_portable(call.node.op):
                try:
                    with self._arithmetic.seeded(call.index, _CPU):
                        twin = Call(flow, call.index, self._shape, _CPU, self._arithmetic)
                        return twin.run(values)
                except NotPortableError as error:
                    self.obstacles.append(Obstacle.at(call.node, str(error)))
            return call.run(values)

        with (
            only_backends(()),  # the faster ones take longer to compile than this takes to run
            torch.inference_mode(False),
            torch.set_grad_enabled(trains),
            torch.random.fork_rng(devices=[]),
            torch.autocast("cpu", enabled=False),
        ):
            values = self._inputs(trains)
            weights = [each for each in values.values() if each.requires_grad]
            interpret(bind(flow, self._shape, _CPU), values, run)
            outputs = {name: values[name_of(each)] for name, each in graph.outputs.items()}
            if not trains:
                # The terms of a loss have a dot in their names, and a model's outputs have none.
                named = [v for name, v in outputs.items() if name != "loss" and "." not in name]
                return {"output": named, "loss": [outputs["loss"]] if "loss" in outputs else []}
            outputs["loss"].sum().backward()  # a sparse gradient goes straight to `grad`
            found = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
            return {"gradient": found}

    def _inputs(self, trains: bool) -> Values:
        values: Values = {name_of(Input(name)): each.cpu() for name, each in self._rows.items()}
        for each in self._program.tensors:
            tensor = self._tensors[each.name].detach().to(_CPU, copy=each.role == "buffer")
            values[name_of(State(each.name))] = tensor.requires_grad_(
                trains and each.role == "trainable"
            )
        return values


def _gap(found: list[Tensor], due: list[Tensor]) -> float:
    """Their distance over the length of `due`. It is zero where that says nothing."""
    pairs = [
        (first.to_dense(), second.to_dense())
        for first, second in zip(found, due, strict=True)
        if second.is_floating_point() and first.shape == second.shape
    ]
    length = _length(second for _, second in pairs)
    return _length(first - second for first, second in pairs) / length if length else 0.0


def _length(tensors: Iterable[Tensor]) -> float:
    """Of the finite values: a masked score is minus infinity in both."""
    finite = (each.nan_to_num(0, 0, 0) for each in tensors)
    return math.hypot(*(torch.linalg.vector_norm(t, dtype=torch.float64).item() for t in finite))
