"""Turns a PyTorch model and its loss into a `Program`, and checks that the two agree."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.export.graph_signature import InputKind, OutputKind

from tdml.errors import FormatError, JobError
from tdml.model.calls import Call
from tdml.model.check import check_program
from tdml.model.convert import convert
from tdml.model.cuts import choose_cuts
from tdml.model.dry_run import dry_run
from tdml.model.flow import Flow, name_of
from tdml.model.graph import Column, Graph, Input, Program, Role, State, StateTensor, Value
from tdml.model.objective import Loss, Objective
from tdml.model.rewrite import without_dead_nodes, writing_to_copies
from tdml.model.tracing import CHECK_SEED, run_eagerly, trace
from tdml.tensors import DTYPES, TensorSpec

_CPU = torch.device("cpu")
_HALF = ("float16", "bfloat16")


def export(
    model: nn.Module,
    loss: Loss | None,
    batch: Mapping[str, Tensor],
    *,
    keywords: bool,
    train: bool = True,
) -> tuple[Program, dict[str, Tensor]]:
    """The program for `model` under `loss`, and its state tensors by name.

    `batch` is a sample of the data. Its columns are passed by name if `keywords`, and otherwise in
    order, the target last. With no `loss`, the model's output must carry its own, unless
    `train=False`, which exports the eval graph alone. The state shares memory with the model, which
    is left as it was found. Every refusal is a `JobError`.
    """
    sample = _sample(batch)
    scored = train or loss is not None
    objective = Objective(model, loss, list(sample), keywords=keywords, scored=scored)
    state = _State(objective)
    rows = len(next(iter(sample.values())))
    try:
        program = _assemble(objective, state, sample, train)
        check_program(program)
        if program.train is not None:
            program = _freeze_untrained(program, dry_run(program, program.train, rows).trained)
        program = replace(
            program,
            train=program.train and _with_cuts(program, program.train, rows),
            eval=_with_cuts(program, program.eval, rows),
        )
    except FormatError as error:
        run_eagerly(objective, list(sample.values()), train)
        raise JobError(f"Cannot export the model. {error}") from None
    tensors = {tensor.name: state.tensors[tensor.name].detach() for tensor in program.tensors}
    if program.train is not None:
        _compare(objective, program, program.train, tensors, sample)
    _compare(objective, program, program.eval, tensors, sample)
    return program, tensors


def _sample(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    lengths = {len(column) if column.ndim else 0 for column in batch.values()}
    if len(lengths) != 1 or 0 in lengths:
        shapes = {name: tuple(column.shape) for name, column in batch.items()}
        raise JobError(f"Each column needs the same number of rows, at least one. Got {shapes}.")
    for name, column in batch.items():
        _check_portable(f"Column {name!r}", column)
    # The tracer takes a size of one for a constant.
    return {name: torch.cat([c.detach()] * (2 if len(c) == 1 else 1)) for name, c in batch.items()}


def _check_portable(what: str, tensor: object) -> None:
    if isinstance(tensor, nn.parameter.UninitializedTensorMixin):
        raise JobError(f"{what} is lazy and has no shape yet. Run the model once first.")
    if not isinstance(tensor, Tensor):
        raise JobError(f"{what} is a {type(tensor).__name__}, and only tensors can travel.")
    if tensor.device != _CPU:
        raise JobError(f"{what} is on {tensor.device}. Move it to the CPU with `.cpu()`.")
    if tensor.dtype not in DTYPES.values() or tensor.layout != torch.strided:
        raise JobError(
            f"{what} is a {tensor.layout} tensor of {tensor.dtype}, and only dense tensors of "
            f"{', '.join(DTYPES)} can travel."
        )


class _State:
    """Gives each distinct tensor one name, however many paths lead to it."""

    def __init__(self, objective: Objective) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.keys: dict[str, list[str]] = {}
        self._names: dict[int, str] = {}
        model = objective.model
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self._add(name, tensor)
        self.parameters = {name for name, _ in model.named_parameters()}
        for key, tensor in model.state_dict(keep_vars=True).items():
            self.keys[self._add(key, tensor)].append(key)
        for path, parameter in objective.named_parameters():
            if parameter.requires_grad and id(parameter) not in self._names:
                raise JobError(
                    f"The loss has a trainable parameter, {path!r}, and only the model is trained. "
                    "Move it into the model, or freeze it."
                )
        paths = (
            *objective.named_parameters(remove_duplicate=False),
            *objective.named_buffers(remove_duplicate=False),
        )
        self.by_path = {path: self._add(path, tensor) for path, tensor in paths}

    def constant(self, path: str, tensor: Tensor) -> str:
        return self._add(path.removeprefix("model."), tensor)

    def _add(self, name: str, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            _check_portable(f"The model's {name!r}", tensor)
            while name in self.tensors:
                name += "_"
            self._names[id(tensor)], self.tensors[name], self.keys[name] = name, tensor, []
        return self._names[id(tensor)]


def _graph(objective: Objective, state: _State, sample: dict[str, Tensor], train: bool) -> Graph:
    traced = trace(objective, list(sample.values()), train)
    columns = iter(sample)
    inputs: list[Value] = []
    for spec in traced.graph_signature.input_specs:
        path = spec.target or ""
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(Input(next(columns)))
        elif path in state.by_path:
            inputs.append(State(state.by_path[path]))
        else:
            constant: Any = traced.constants.get(path)
            inputs.append(State(state.constant(path, constant)))
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in traced.graph_signature.output_specs):
        raise JobError("Cannot export layer 'model': it has effects besides its result.")
    graph = convert(traced.graph_module, inputs, traced.call_spec.out_spec.context)
    # Rows are never changed, and evaluating changes nothing at all.
    protected = [value for value in dict.fromkeys(inputs) if isinstance(value, Input) or not train]
    return writing_to_copies(without_dead_nodes(graph), protected)


def _assemble(
    objective: Objective, state: _State, sample: dict[str, Tensor], train: bool
) -> Program:
    training = _graph(objective, state, sample, True) if train else None
    evaluation = _graph(objective, state, sample, False)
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


def _compare(
    objective: Objective,
    program: Program,
    graph: Graph,
    state: Mapping[str, Tensor],
    sample: Mapping[str, Tensor],
) -> None:
    columns: Sequence[Tensor] = list(sample.values())
    expected = run_eagerly(objective, columns, train=graph is program.train)
    values: dict[str, Any] = {name_of(Input(name)): column for name, column in sample.items()}
    for tensor in program.tensors:
        shared = state[tensor.name]
        values[name_of(State(tensor.name))] = shared.clone() if tensor.role == "buffer" else shared
    flow = Flow(graph)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(CHECK_SEED)
        for index in range(len(graph.nodes)):
            call = Call(flow, index, len(columns[0]), _CPU)
            values[call.name] = call(values)
            for name in call.dead:
                del values[name]
    coarse = any(
        getattr(a, "name", "") in _HALF for node in graph.nodes for a in node.args.values()
    )
    coarse |= any(tensor.spec.dtype in _HALF for tensor in program.tensors)
    for name, result in graph.outputs.items():
        if not _agree(values[name_of(result)], expected[name], 2e-2 if coarse else 1e-4):
            raise JobError(
                f"Cannot export layer 'model': the traced graph's {name} differs from the model's "
                "own on the same rows. The model seems to depend on something besides its tensors, "
                "such as a Python counter, or random numbers from Python or NumPy."
            )


def _agree(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(got, expected)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
