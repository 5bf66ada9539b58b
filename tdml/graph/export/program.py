"""Turns a PyTorch model and its loss into a `Program`, and checks that the two agree."""

import warnings
from collections.abc import Mapping

from msgspec.structs import replace
from torch import Tensor, nn

from tdml.core import FormatError, JobError, warn
from tdml.core.tensors import TensorSpec
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.graph.buffers import merge_rule
from tdml.graph.check import check_program
from tdml.graph.export.advice import advising
from tdml.graph.export.compare import Comparison, custom_gradient_refusal, is_small
from tdml.graph.export.devices import copied_to_cpu
from tdml.graph.export.draws import EXTREMES, Drawing, branches_on_rand
from tdml.graph.export.inventory import Inventory
from tdml.graph.export.loss_terms import LossTerms
from tdml.graph.export.objective import TARGET_NAMES, Loss, Objective
from tdml.graph.export.paths import Paths
from tdml.graph.export.python_state import preserved, variables_of
from tdml.graph.export.rewrite import assigning, without_dead_nodes, writing_to_copies
from tdml.graph.export.sample import Sample
from tdml.graph.export.side_effects import check_side_effects, check_unread
from tdml.graph.export.tracing import eager
from tdml.graph.flow import Flow
from tdml.graph.ir import Graph, Input, Program, Role, State, StateTensor
from tdml.graph.planning.cuts import choose_cuts
from tdml.graph.planning.dry_run import dry_run
from tdml.graph.shapes import BatchShape
from tdml.graph.weighting import counts_in


def export(
    model: nn.Module,
    loss: Loss | None,
    sample: Sample,
    *,
    train: bool = True,
    scored: bool = False,
    every_output: bool = False,
    execution_version: int = EXECUTION_VERSIONS[-1],
) -> tuple[Program, dict[str, Tensor]]:
    """The program for `model` under `loss`, and its state tensors by name.

    A batch that is a mapping is passed by name, and any other in order, the target last. With no
    `loss`, the model's output must carry its own, unless `train=False`, which exports the eval
    graph alone, and not `scored`. That graph gives the model's prediction, or `every_output`.

    The state shares memory with a model that is on the CPU. The model is left as it was found.
    Every refusal is a `JobError`.
    """
    sample, modes = sample.traceable(), (True, False) if train else (False,)
    scored = scored or train or loss is not None
    objective = Objective(model, loss, list(sample.batch), sample.structure, scored, every_output)
    with advising(model), copied_to_cpu(objective), preserved(variables_of(objective)):
        state = Inventory(objective)
        few = [column if is_small(objective) else column[:2] for column in sample.batch.values()]
        check_side_effects(objective, few, modes)
        traces = {mode: Paths(objective, state, sample, mode) for mode in modes}
        try:
            program = _program(objective, traces, state, sample, execution_version)
        except FormatError as error:
            raise JobError(f"Cannot export the model. {error}") from None
        _check_branches(objective, traces, program, few)
        comparison = Comparison(objective, state, program, sample)
        if program.train is not None:
            comparison.check_shapes(program.train, traces[True].doubtful_shapes)
            comparison.check_steps(program.train, traces[True].custom_gradient_layers)
            for number in EXTREMES if branches_on_rand(program.train) else ():
                with Drawing(number), warnings.catch_warnings(action="ignore"):
                    check_side_effects(objective, few, [True])
                    comparison.check_steps(program.train, traces[True].custom_gradient_layers)
            _warn_of_eval_mode(objective)
        one_row = sample.shape._replace(rows=1)
        comparison.check_shapes(program.eval, {one_row} | traces[False].doubtful_shapes)
        comparison.check_steps(program.eval, [])
        if scored and execution_version > 1 and not program.coupled:
            program = replace(program, coupled=comparison.couples_rows())
    return program, {tensor.name: state.tensors[tensor.name].detach() for tensor in program.tensors}


def _check_branches(
    objective: Objective, traces: Mapping[bool, Paths], program: Program, columns: list[Tensor]
) -> None:
    """For what lies in a branch that the sample may not enter. A draw can be made to enter it."""
    for train, paths in traces.items():
        if changing := paths.set_in_a_branch:
            with eager(objective, train):
                check_unread(objective, columns, changing)
    layer = program.train and traces[True].custom_gradient_in_a_branch
    if layer and program.train and not branches_on_rand(program.train):
        raise custom_gradient_refusal(layer)


def _program(
    objective: Objective,
    traces: Mapping[bool, Paths],
    state: Inventory,
    sample: Sample,
    execution_version: int,
) -> Program:
    """`traces` are by whether they train."""
    shape, weighted = sample.shape, objective.scored and execution_version > 1
    if True in traces:
        traces[False].drop_selected_output()
    made = {train: _graph(each, state, train, weighted) for train, each in traces.items()}
    training, (evaluation, terms) = made[True][0] if True in made else None, made[False]
    program = _assemble(training, evaluation, state, sample)
    check_program(program)
    _check_version(program, execution_version)
    if training is not None:
        program = _freeze_untrained(program, dry_run(program, training, shape).trained)
        training = _with_cuts(program, training, shape)
        _check_state_comes_back(program, state)
    program = replace(program, train=training, eval=_with_cuts(program, evaluation, shape))
    if terms is None:
        return program
    flow = Flow(training or evaluation)
    return replace(
        program,
        tensors=tuple(replace(each, merge=merge_rule(flow, each.name)) for each in program.tensors),
        target=_target(objective, terms, evaluation),
        coupled=any(each.couples_rows for _, each in made.values() if each),
    )


def _graph(
    paths: Paths, state: Inventory, train: bool, weighted: bool
) -> tuple[Graph, LossTerms | None]:
    graph, stores = Graph(paths.nodes, paths.outputs), paths.assigned
    learnt = [State(name) for name, tensor in state.tensors.items() if tensor.requires_grad]
    terms = LossTerms(graph, paths.tensors, {*learnt, *stores}) if weighted else None
    graph, order = terms.with_terms() if terms else (graph, range(len(paths.nodes)))
    graph = assigning(graph, stores if train else {}, order)
    # Rows are never changed, and evaluating changes nothing at all.
    protected = [v for v in dict.fromkeys(paths.inputs) if isinstance(v, Input) or not train]
    return writing_to_copies(without_dead_nodes(graph), protected), terms


def _assemble(
    training: Graph | None, evaluation: Graph, state: Inventory, sample: Sample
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
    return Program(training, evaluation, tensors, sample.columns)


def _check_version(program: Program, version: int) -> None:
    for node in (*(program.train.nodes if program.train else ()), *program.eval.nodes):
        if node.least_version > version:
            what = "runs only on a condition" if node.when else f"has a call of {node.op}"
            raise JobError(
                f"Layer {node.layer or 'model'!r} {what}, which needs execution version "
                f"{node.least_version}, and too few nodes run that. Wait until they have upgraded."
            )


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


def _with_cuts(program: Program, graph: Graph, shape: BatchShape) -> Graph:
    """The last stage works out the loss's denominators ahead, so it holds the state behind them."""
    flow = Flow(graph)
    behind = flow.sources(graph.outputs[name] for name in counts_in(graph))
    reading = (n for n in behind if any(isinstance(value, State) for value in flow.reads[n]))
    last = next(reading, len(graph.nodes))
    return replace(graph, cuts=tuple(c for c in choose_cuts(program, graph, shape) if c <= last))


def _target(objective: Objective, terms: LossTerms, graph: Graph) -> str:
    """The column that holds the labels, or an empty name."""
    named = (name for name in TARGET_NAMES if objective.keywords and name in objective.columns)
    uses = Flow(graph).uses
    read = [name for name in objective.columns if Input(name) in uses]
    last = read[-1] if len(read) > 1 and read[-1] == objective.columns[-1] else ""
    given = objective.target if objective.target in objective.columns else None
    labels = terms.label_columns
    # With several, as in question answering, nothing says which one the output predicts.
    inferred = last if not labels else labels.pop() if len(labels) == 1 else ""
    return given or next(named, None) or inferred


def _check_state_comes_back(program: Program, state: Inventory) -> None:
    """Refuse what training would change, if the job or its result would then lose that."""
    scored = Flow(program.eval).uses
    learnt = (state.tensors[each.name] for each in program.tensors if each.role == "trainable")
    addresses = {tensor.data_ptr() for tensor in learnt if tensor.numel()}
    for each in program.tensors:
        layer = each.name.rpartition(".")[0] or "model"
        lost = each.role == "buffer" and not each.keys and each.name in state.buffers
        if lost and State(each.name) in scored:
            raise JobError(
                f"Cannot export layer {layer!r}: training changes its buffer {each.name!r}, and a "
                "state_dict would not bring that back. Register it with persistent=True."
            )
        if each.role != "trainable" and state.tensors[each.name].data_ptr() in addresses:
            raise JobError(
                f"Cannot export layer {layer!r}: {each.name!r} shares its memory with a parameter, "
                "and would not follow it in a job. Read the parameter itself in forward."
            )


def _warn_of_eval_mode(objective: Objective) -> None:
    left = set(objective.left_in_eval())
    for name, module in objective.model.named_modules():
        if module in left and any(each.requires_grad for each in module.parameters()):
            return warn(
                f"Layer {name!r} has weights to train, and is in eval mode. It will stay so, as it "
                "would in your loop: no dropout, and no new BatchNorm statistics. If you did not "
                "mean that, call model.train() first."
            )
    return None
