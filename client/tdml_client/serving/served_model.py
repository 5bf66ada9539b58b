"""The graph and the weights that a service runs: from a module, or from a job that trained one."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tdml.core import Digest, FormatError, JobError
from tdml.core.tensors import TensorSpec
from tdml.graph.check import check_program
from tdml.graph.export.program import export
from tdml.graph.export.rewrite import reading, without_dead_nodes
from tdml.graph.export.sample import Sample
from tdml.graph.export.structure import Structure
from tdml.graph.export.tracing import SampleError
from tdml.graph.flow import Flow
from tdml.graph.independence import changes_alone, changes_with_neighbours
from tdml.graph.ir import Formula, Graph, Input, Node, Program, State
from tdml.graph.operators import is_random
from tdml.graph.planning.cuts import choose_cuts
from tdml.graph.shapes import BatchShape, longest
from tdml.training.batching import validation_batches
from tdml.training.data import Batch, join
from tdml_client.data.rows import Data, Rows
from tdml_client.following.downloads import Downloads
from tdml_client.preflight import runner_of
from tdml_client.preparation import training_only

_TRIED_ROWS = 4
_FAILURES = (FormatError, IndexError, RuntimeError, ValueError)


@dataclass(frozen=True)
class ServedModel:
    program: Program
    tensors: Mapping[str, Tensor]
    rows: Batch
    """A few that it takes."""

    @classmethod
    def of_module(cls, model: nn.Module, example: Data) -> "ServedModel":
        if example is None or isinstance(example, DataLoader):
            raise JobError(
                "Give example: a few rows of the model's inputs, as a tensor, a tuple or a dict. "
                "They fix the shape and type of a row, and never leave this machine."
            )
        rows = Rows.for_model(model, example, "example")
        with training_only(model, ()):
            sample = Sample(rows.sample, rows.structure)
            try:
                program, tensors = export(model, None, sample, train=False, every_output=True)
            except SampleError as error:
                raise JobError(f"{error.args[0]} {_how_it_was_read(rows)}") from error
        return cls(program, tensors, rows.sample)

    @classmethod
    def of_job(cls, downloads: Downloads, model: Digest) -> "ServedModel":
        """Its graph without the loss and the labels, with every length at its longest."""
        spec, program = downloads.spec, downloads.spec.program
        if program.train is None or "output" not in program.eval.outputs:
            cause = "has no prediction for each row" if program.train else "trains no model"
            raise JobError(f"Job {downloads.job_id} {cause}, so it has nothing to serve.")
        graph = _pruned(program.eval, ["output"])
        read, lengths = Flow(graph).uses, longest(program.columns)
        columns = [each for each in program.columns if Input(each.name) in read]
        if whole := next((each.name for each in columns if each.whole), None):
            raise JobError(
                f"The model of job {downloads.job_id} reads {whole!r}, which belongs to a whole "
                "batch, and a service batches its callers' rows as it likes."
            )
        batch = next(
            validation_batches(spec.recipe, program, spec.folds, downloads.validation_rows())
        )
        shape = BatchShape(_TRIED_ROWS, lengths)
        varying = {each.name: each.lengths for each in program.columns}
        rows = Sample(batch, Structure(()), varying, [shape]).resized(shape)
        fixed = Program(
            None,
            replace(graph, nodes=tuple(_at_lengths(node, lengths) for node in graph.nodes)),
            tuple(replace(each, role="frozen", merge=None) for each in program.tensors),
            tuple(replace(each, lengths={}) for each in columns),
        )
        return cls(fixed, downloads.tensors(model), {c.name: rows[c.name] for c in columns})

    def giving(self, outputs: Collection[str] | None) -> "ServedModel":
        """With only those outputs and the weights behind them, and its inputs' public names."""
        program = self.program
        if unknown := sorted(set(outputs or ()) - program.eval.outputs.keys()):
            raise JobError(
                f"The model has no output {unknown[0]!r}. It has: "
                f"{', '.join(program.eval.outputs)}."
            )
        names = {c.name: input_name(c.name, len(program.columns)) for c in program.columns}
        graph = _pruned(program.eval, outputs or program.eval.outputs)
        nodes = (
            reading(node, lambda v: Input(names[v.name]) if isinstance(v, Input) else v)
            for node in graph.nodes
        )
        graph = replace(graph, nodes=tuple(nodes))
        read = Flow(graph).uses
        program = Program(
            None,
            graph,
            tuple(each for each in program.tensors if State(each.name) in read),
            tuple(replace(each, name=names[each.name]) for each in program.columns),
        )
        try:
            check_program(program)
            cuts = choose_cuts(program, graph, BatchShape(_TRIED_ROWS))
        except FormatError as error:
            raise JobError(f"Cannot serve the model. {error}") from None
        return ServedModel(
            replace(program, eval=replace(graph, cuts=cuts)),
            {each.name: self.tensors[each.name] for each in program.tensors},
            {names[name]: column for name, column in self.rows.items()},
        )

    def checked_outputs(self) -> dict[str, TensorSpec]:
        """One row of each. Raises `JobError` unless each row has an answer of its own."""
        run = runner_of(self.program, self.tensors)
        with torch.random.fork_rng(devices=[]):
            row = {name: column[:1] for name, column in self.rows.items()}
            one, three = run(row), run(join([row] * 3))
            for name, single in one.items():
                if (single.shape[:1], three[name].shape) != ((1,), (3, *single.shape[1:])):
                    raise JobError(
                        f"For 3 rows, the output {name!r} has the shape {list(three[name].shape)}. "
                        "A service needs one entry for each row, along the first dimension. "
                        "Transpose it, or leave it out of `outputs`."
                    )
            rows, draws = self._unlike_rows(run), any(map(is_random, self.program.eval.nodes))
            if changes_with_neighbours(run, rows) or (not draws and changes_alone(run, rows)):
                raise JobError(
                    "A row's output depends on the other rows in its batch, and a service batches "
                    "the rows of different callers. Look for a mean or a softmax over dimension "
                    "0, batch_first=False, or BatchNorm with track_running_stats=False. Nothing "
                    "was paid."
                )
        return {name: TensorSpec.of(each[0]) for name, each in one.items()}

    def _unlike_rows(self, run: Callable[[Batch], Batch]) -> Batch:
        """An example is often one row, or zeros, and equal rows would hide that they mix."""
        given = {name: column[: _TRIED_ROWS - 2] for name, column in self.rows.items()}
        generator = torch.Generator().manual_seed(0)

        def altered(row: Tensor, spread: float, other_integers: bool) -> Tensor:
            if row.is_floating_point():
                noise = torch.rand(row.shape, generator=generator).to(row.dtype)
                return row + (spread * (2 * noise - 1) if spread > 1 else noise)
            return (row == 0).to(row.dtype) if other_integers else row.flip(-1)

        # The wilder first. A model may take only some values, such as a mask that is not empty.
        for spread, other_integers in ((10, True), (10, False), (1, False)):
            far = {n: altered(c[:1], spread, other_integers) for n, c in given.items()}
            near = {n: altered(c[:1], 1, False) for n, c in given.items()}
            rows = join([given, far, near])
            try:
                if not any(each.isnan().any() for each in run(rows).values()):
                    return rows
            except _FAILURES:
                continue
        return given


def input_name(column: str, columns: int) -> str:
    """A lone tensor is "input", and those of a tuple "input_0" and so on."""
    if not column.partition(".")[0].isdecimal():
        return column
    return "input" if columns == 1 else f"input_{column}"


def _how_it_was_read(example: Rows) -> str:
    shapes = " and ".join(str(list(each.shape)) for each in example.specs.values())
    return (
        f"example was read as {example.count} row(s) of the shape {shapes}. Give the model's "
        "inputs without labels, with the rows along the first dimension. One row needs that "
        "dimension too, as in row[None]."
    )


def _pruned(graph: Graph, outputs: Collection[str]) -> Graph:
    return without_dead_nodes(Graph(graph.nodes, {name: graph.outputs[name] for name in outputs}))


def _at_lengths(node: Node, lengths: tuple[int, ...]) -> Node:
    def fixed(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(fixed, argument))
        if not isinstance(argument, Formula):
            return argument
        terms = fixed(argument.terms)
        return lengths[terms[0]] if argument.op == "length" else Formula(argument.op, terms)

    return replace(node, args={name: fixed(each) for name, each in node.args.items()})
