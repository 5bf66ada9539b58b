"""Traces a model along each of its paths, and gives them as one list of nodes."""

import random
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
from torch.export.graph_signature import InputKind, OutputKind

from tdml.core import JobError
from tdml.core.torch_internals import LITERAL
from tdml.graph.export.branching import with_branches
from tdml.graph.export.convert import convert
from tdml.graph.export.converted import Converted
from tdml.graph.export.decisions import Answers, Site
from tdml.graph.export.inventory import Inventory
from tdml.graph.export.objective import Objective
from tdml.graph.export.python_state import Variable, variables_of
from tdml.graph.export.sample import Sample
from tdml.graph.export.tracing import Trace, trace
from tdml.graph.flow import Flow
from tdml.graph.ir import Graph, Input, Result, State, Value
from tdml.graph.shapes import BatchShape

_ASSIGNED = "assigned."
_PLAIN = (int, float, str, type(None))


class Paths:
    """The model in one mode. Its constants are added to `state`."""

    def __init__(self, objective: Objective, state: Inventory, sample: Sample, train: bool) -> None:
        self._objective, self._state, self._sample, self._train = objective, state, sample, train
        self.inputs: list[Value] = []
        self.doubtful_shapes = set[BatchShape]()
        self.custom_gradient_layers: list[str] = []
        self._variables = variables_of(objective)
        self._custom: list[Counter[str]] = []
        self._changed: list[set[Variable]] = []
        self._flags: list[list[bool]] = []
        self.nodes, results, self.tensors, _ = with_branches(self._convert)
        self.outputs = {name: r for name, r in results.items() if not name.startswith(_ASSIGNED)}
        self.assigned: dict[Value, Result] = {
            State(state.by_path[name.removeprefix(_ASSIGNED)]): result
            for name, result in results.items()
            if name not in self.outputs
        }
        """The buffers that the model assigns to, with their new values."""
        if any(flags != self._flags[0] for flags in self._flags):
            raise JobError(
                "Cannot export layer 'model': in a branch, it changes requires_grad or calls "
                "train() or eval(), and a graph would not. Do that before the job, or between jobs."
            )

    @property
    def set_in_a_branch(self) -> list[Variable]:
        """The Python variables that some paths assign to, and others do not."""
        return [v for v in self._variables if len({v in each for each in self._changed}) > 1]

    @property
    def custom_gradient_in_a_branch(self) -> str | None:
        """A layer that attaches Python code to the backward pass on some paths only."""
        first = self._custom[0]
        return next(
            (layer for each in self._custom for layer in (each - first) + (first - each)), None
        )

    def drop_selected_output(self) -> None:
        """Predictions for only some rows cannot be matched to the data, and training needs none."""
        if self.outputs.get("output") in Flow(Graph(self.nodes, self.outputs)).data_sized:
            del self.outputs["output"]

    def _convert(self, answers: Mapping[Site, Answers]) -> Converted:
        before = _generators()
        with self._noting_python_state():
            found = trace(self._objective, self._sample, self._train, answers)
        self._custom.append(Counter(found.custom_gradient_layers))
        # The model has been run and watched, but its rows may not have led into every branch.
        if found.decisions and _generators() != before and self._draws(answers):
            raise JobError(
                f"Cannot export layer {found.decisions[0].layer!r}: in a branch, it draws random "
                "numbers from Python or NumPy, and a graph would keep one draw for good. Use "
                "torch.rand or torch.distributions."
            )
        traced, inputs = found.exported, self._inputs(found)
        if any(spec.kind != OutputKind.USER_OUTPUT for spec in traced.graph_signature.output_specs):
            raise JobError("Cannot export layer 'model': it has effects besides its result.")
        self.inputs += inputs
        self.doubtful_shapes |= found.doubtful_shapes
        self.custom_gradient_layers += found.custom_gradient_layers
        layout = traced.call_spec.out_spec
        outputs, assigned = layout.unflatten(range(layout.num_leaves))
        places = outputs | {_ASSIGNED + path: place for path, place in assigned.items()}
        names = sorted(places, key=places.get)
        return convert(traced.graph_module, inputs, names, found.sizes, found.decisions)

    def _draws(self, answers: Mapping[Site, Answers]) -> bool:
        """Another thread may have moved Python's generator, so this watches its own, slowly."""
        drawn, shared = [], random.random.__self__  # type: ignore[attr-defined]

        def event(_: FrameType, kind: str, function: Any) -> None:
            if kind == "c_call" and getattr(function, "__self__", None) is shared:
                drawn.append(function)

        before, previous = _generators()[1], sys.getprofile()
        sys.setprofile(event)
        try:
            trace(self._objective, self._sample, self._train, answers)
        finally:
            sys.setprofile(previous)
        return bool(drawn) or _generators()[1] != before

    @contextmanager
    def _noting_python_state(self) -> Iterator[None]:
        """As the forward pass ends, since the trace then puts every attribute back."""
        held: list[object] = []

        def remember(*_: object) -> None:
            held[:] = [variable.get() for variable in self._variables]

        def compare(*_: object) -> None:
            now = zip(self._variables, held, strict=True)
            self._changed.append(
                {v for v, old in now if isinstance(old, _PLAIN) and v.get() is not old}
            )
            modes = [module.training for module in self._objective.modules()]
            self._flags.append(modes + [p.requires_grad for p in self._objective.parameters()])

        objective = self._objective
        with (
            objective.register_forward_pre_hook(remember),
            objective.register_forward_hook(compare),
        ):
            yield

    def _inputs(self, found: Trace) -> list[Value]:
        traced, state, columns = found.exported, self._state, iter(self._sample.batch)
        inputs: list[Value] = []
        for spec in traced.graph_signature.input_specs:
            path = spec.target or ""
            if spec.kind == InputKind.USER_INPUT:
                inputs.append(Input(next(columns)))
            elif path in state.by_path:
                inputs.append(State(state.by_path[path]))
            else:
                constant: Any = traced.constants.get(path)
                add = state.add_literal if found.decisions and LITERAL in path else state.add
                inputs.append(State(add(path.removeprefix("model."), constant)))
        return inputs


def _generators() -> tuple[object, object]:
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]
