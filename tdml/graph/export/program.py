"""Turns a PyTorch model and its loss into a `Program`, and checks that the two agree."""

from collections.abc import Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.export.graph_signature import InputKind, OutputKind

from tdml.core import FormatError, JobError
from tdml.core.tensors import TensorSpec
from tdml.graph.check import check_program
from tdml.graph.export.compare import Comparison
from tdml.graph.export.convert import convert
from tdml.graph.export.inventory import Inventory, check_portable
from tdml.graph.export.objective import Loss, Objective
from tdml.graph.export.rewrite import assigning, without_dead_nodes, writing_to_copies
from tdml.graph.export.tracing import Trace, run_eagerly, trace
from tdml.graph.flow import Flow
from tdml.graph.ir import Column, Graph, Input, Program, Role, State, StateTensor, Value
from tdml.graph.planning.cuts import choose_cuts
from tdml.graph.planning.dry_run import dry_run


def export(
    model: nn.Module,
    loss: Loss | None,
    batch: Mapping[str, Tensor],
    *,
    keywords: bool,
    train: bool = True,
    scored: bool = False,
) -> tuple[Program, dict[str, Tensor]]:
    """The program for `model` under `loss`, and its state tensors by name.

    `batch` is a sample of the data. Its columns are passed by name if `keywords`, and otherwise in
    order, the target last. With no `loss`, the model's output must carry its own, unless
    `train=False`, which exports the eval graph alone, and not `scored`. The state shares memory
    with the model, which is left as it was found. Every refusal is a `JobError`.
    """
    sample = _sample(batch)
    scored = scored or train or loss is not None
    objective = Objective(model, loss, list(sample), keywords=keywords, scored=scored)
    state = Inventory(objective)
    rows = len(next(iter(sample.values())))
    training = trace(objective, list(sample.values()), True) if train else None
    evaluation = trace(objective, list(sample.values()), False)
    try:
        train_graph = None if training is None else _graph(training, state, sample, True)
        program = _assemble(train_graph, _graph(evaluation, state, sample, False), state, sample)
        check_program(program)
        if train_graph is not None:
            program = _freeze_untrained(program, dry_run(program, train_graph, rows).trained)
            train_graph = _with_cuts(program, train_graph, rows)
        program = replace(program, train=train_graph, eval=_with_cuts(program, program.eval, rows))
    except FormatError as error:
        run_eagerly(objective, list(sample.values()), train)
        raise JobError(f"Cannot export the model. {error}") from None
    comparison = Comparison(objective, state, program, sample)
    if training is not None and program.train is not None:
        comparison.check_outputs(program.train, training.doubtful_rows)
        if layers := training.custom_gradient_layers:
            comparison.check_gradients(program.train, layers[0])
    comparison.check_outputs(program.eval, {1} | evaluation.doubtful_rows)
    return program, {tensor.name: state.tensors[tensor.name].detach() for tensor in program.tensors}


def _sample(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    lengths = {len(column) if column.ndim else 0 for column in batch.values()}
    if len(lengths) != 1 or 0 in lengths:
        shapes = {name: tuple(column.shape) for name, column in batch.items()}
        raise JobError(f"Each column needs the same number of rows, at least one. Got {shapes}.")
    for name, column in batch.items():
        check_portable(f"Column {name!r}", column)
    # The tracer takes a size of one for a constant.
    return {name: torch.cat([c.detach()] * (2 if len(c) == 1 else 1)) for name, c in batch.items()}


def _graph(found: Trace, state: Inventory, sample: dict[str, Tensor], train: bool) -> Graph:
    traced, columns = found.exported, iter(sample)
    inputs: list[Value] = []
    for spec in traced.graph_signature.input_specs:
        path = spec.target or ""
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(Input(next(columns)))
        elif path in state.by_path:
            inputs.append(State(state.by_path[path]))
        else:
            constant: Any = traced.constants.get(path)
            inputs.append(State(state.add(path.removeprefix("model."), constant)))
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in traced.graph_signature.output_specs):
        raise JobError("Cannot export layer 'model': it has effects besides its result.")
    layout = traced.call_spec.out_spec
    outputs, assigned = layout.unflatten(range(layout.num_leaves))
    nodes, results = convert(traced.graph_module, inputs, found.row_symbols)
    graph = Graph(nodes, {name: results[place] for name, place in outputs.items()})
    if train:
        graph = assigning(graph, {State(state.by_path[p]): results[i] for p, i in assigned.items()})
    # Rows are never changed, and evaluating changes nothing at all.
    protected = [value for value in dict.fromkeys(inputs) if isinstance(value, Input) or not train]
    return writing_to_copies(without_dead_nodes(graph), protected)


def _assemble(
    training: Graph | None, evaluation: Graph, state: Inventory, sample: dict[str, Tensor]
) -> Program:
    flow = None if training is None else Flow(training)
    used = {*Flow(evaluation).uses, *(flow.uses if flow else ())}

    def role(name: str) -> Role:
        if flow is None:
            return "frozen"
        trainable = name in state.parameters and state.tensors[name].requires_grad
        writer = flow.writer(State(name))
        if writer is None:
            return "trainable" if trainable else "frozen"
        if trainable:
            raise JobError(
                f"Cannot export layer {flow.graph.nodes[writer].layer or 'model'!r}: it changes "
                f"the parameter {name!r} in place, which only the optimizer may do."
            )
        return "buffer"

    tensors = tuple(
        StateTensor(name, TensorSpec.of(tensor), role(name), tuple(state.keys[name]))
        for name, tensor in state.tensors.items()
        if state.keys[name] or name in state.parameters or State(name) in used
    )
    columns = tuple(Column(name, TensorSpec.of(column[0])) for name, column in sample.items())
    return Program(training, evaluation, tensors, columns)


def _freeze_untrained(program: Program, trained: frozenset[str]) -> Program:
    if not trained:
        raise JobError(
            "The loss depends on no trainable parameter, so there is nothing to train. "
            "Set requires_grad on some, and check for `detach` and `no_grad` on the way."
        )
    tensors = tuple(
        replace(t, role="frozen") if t.role == "trainable" and t.name not in trained else t
        for t in program.tensors
    )
    return replace(program, tensors=tensors)


def _with_cuts(program: Program, graph: Graph, rows: int) -> Graph:
    return replace(graph, cuts=choose_cuts(program, graph, rows))
