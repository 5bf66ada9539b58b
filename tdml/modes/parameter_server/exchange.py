"""What the trainers and servers of a round agree on: who holds what, and what a message holds.

A trainer's message has a `header` (see `Header`), the parameters that it `wants` back, the rows
that it wants of each sparse table, and perhaps a gradient. A server's has the `version` of the
weights that it carries, or else `entries` of the log and the number of the `first` of them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tdml.coding import Code
from tdml.core import FormatError, derive_seed
from tdml.core.tensors import TensorSpec
from tdml.graph.ir import Graph, Input, Result, State, Value
from tdml.graph.operators import aliases, reads
from tdml.graph.weighting import data_counts
from tdml.modes.parameter_server.config import ParameterServerConfig
from tdml.training.spec import Assignment, JobSpec
from tdml.training.work import Tensors


class Header(NamedTuple):
    pushes: int
    """How many gradients the trainer has pushed, any in this message included."""
    basis: int
    """The version that the latest of them was computed on."""
    rows: int

    def tensor(self) -> Tensor:
        return torch.tensor(self)


def field(message: Tensors, name: str, dtype: str, *shape: int | None) -> Tensor:
    """A tensor of a peer's message, checked. None stands for a dimension of any size."""
    value = message.get(name)
    if (
        value is None
        or value.dim() != len(shape)
        or any(wanted not in (None, size) for size, wanted in zip(value.shape, shape, strict=True))
    ):
        raise FormatError(f"The message has no {name} of the right shape.")
    if TensorSpec.of(value).dtype != dtype:
        raise FormatError(f"The {name} of the message is not {dtype}.")
    return value


class Exchange:
    def __init__(self, spec: JobSpec, assignment: Assignment) -> None:
        if spec.program.train is None:
            raise FormatError("The job has no training graph.")
        self.config, self._recipe = spec.read_config(ParameterServerConfig), spec.recipe
        self._round, self._steps = assignment.round, spec.recipe.steps_in(assignment.round)
        self.trainers = [peer for peer in assignment.peers if peer < self.config.trainers]
        self.servers = [peer for peer in assignment.peers if peer >= self.config.trainers]
        self.part_of = {
            part.tensors[0].name: number
            for number, part in enumerate(spec.parts)
            if part.tensors[0].role == "trainable"
        }
        """Each trainable tensor is a part of its own."""
        self.specs = {name: spec.parts[n].tensors[0].spec for name, n in self.part_of.items()}
        self.holders = {name: self.config.holders(name, self.servers) for name in self.specs}
        # A code mixes the gradients of several batches, so their rows would not line up.
        tables = {} if self.config.coding else _sparse_tables(spec.program.train)
        self.tables = {name: columns for name, columns in tables.items() if name in self.specs}
        """The embedding tables of which only rows travel, with the columns that index them."""
        self.counted = bool(data_counts(spec.graph)) and not self.config.coding
        """Whether a gradient comes with the loss's denominator, by which it is then weighted."""
        self.per_step = 1 if self.config.synchronous else len(self.trainers)
        """The versions in a step: an asynchronous job makes one for each gradient."""
        self.final_version = len(self._steps) * self.per_step

    def held_by(self, server: int) -> list[str]:
        return [name for name, holders in self.holders.items() if server in holders]

    def last_version(self, segment: int) -> int:
        stop = self._recipe.steps_of(self._round, segment).stop
        return (stop - self._steps.start) * self.per_step

    def step(self, count: int) -> int:
        """The job-wide number of this round's step `count`."""
        return self._steps.start + count

    def code(self, version: int) -> Code:
        """Drawn afresh for each step, which is what makes the estimate unbiased."""
        seed = derive_seed(self._recipe.seed, "code", self.step(version))
        return self.config.code(seed, self._recipe.computes_in)

    def pushed_spec(self, name: str) -> TensorSpec:
        """A dense gradient as it is before compression."""
        spec, coding = self.specs[name], self.config.coding
        return TensorSpec(spec.dtype, (-(-math.prod(spec.shape) // coding.m),)) if coding else spec


def _sparse_tables(graph: Graph) -> dict[str, set[str]]:
    """The tensors that the graph only ever looks rows up in, by indices straight from the data."""
    columns: dict[str, set[str]] = {}
    dense = set()
    for node in graph.nodes:
        for value in reads(node):
            if not isinstance(value, State):
                continue
            lookup = node.op == "embedding.default" and node.args["weight"] == value
            if lookup and (column := _source(graph, node.args["indices"])):
                columns.setdefault(value.name, set()).add(column)
            else:
                dense.add(value.name)
    return {name: found for name, found in columns.items() if name not in dense}


def _source(graph: Graph, value: object) -> str | None:
    """The column that `value` is, or is a view of."""
    while isinstance(value, Result):
        node = graph.nodes[value.node]
        viewed: list[Value] = aliases(node)
        in_place = node.op.partition(".")[0].endswith("_")
        value = viewed[0] if len(viewed) == 1 and not in_place else None
    return value.name if isinstance(value, Input) else None
