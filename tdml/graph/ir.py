"""A model and its loss as plain records: lists of ATen calls, and the tensors that they read."""

from typing import Annotated, Literal

from msgspec import Meta

from tdml.core import Record
from tdml.core.tensors import TensorSpec
from tdml.graph.allowed import is_in_version_1


class Result(Record, frozen=True, tag="result"):
    """What an earlier node of the same graph returned."""

    node: int


class State(Record, frozen=True, tag="state"):
    """A weight, buffer or constant, by its name in `Program.tensors`."""

    name: str


class Input(Record, frozen=True, tag="input"):
    """A batch of one data column, by its name in `Program.columns`."""

    name: str


class Formula(Record, frozen=True, tag="formula"):
    """A number that depends on the batch's shape.

    `Formula("rows")` is its row count, and `Formula("length", (0,))` the first of its lengths.
    Two are known only as the graph runs: "size", of a result along a dimension, and "item", the
    one number in a result.
    """

    op: Literal[
        "rows", "length", "size", "item",
        "add", "sub", "mul", "div", "floordiv", "mod", "min", "max", "pow", "int",
        "lt", "le", "eq", "ne",
    ]  # fmt: skip
    terms: "tuple[int | float | Formula | Result, ...]" = ()

    @property
    def least_version(self) -> int:
        own = 2 if self.op in ("length", "size", "item", "lt", "le", "eq", "ne") else 1
        return max([own, *(t.least_version for t in self.terms if isinstance(t, Formula))])


class Symbol(Record, frozen=True, tag="symbol"):
    """A constant that JSON lacks: a dtype, a memory format, or a float that is not finite."""

    name: str


Value = Result | State | Input
Item = bool | int | float | str | Result | State | Input | Formula | Symbol | None
Argument = Item | tuple[Item, ...]


class Node(Record, frozen=True):
    """One call, such as `conv2d.default`. Devices are left out: the stage supplies its own."""

    op: str
    args: dict[str, Argument]
    layer: str = ""
    no_grad: bool = False
    when: Result | None = None
    """A bool, without which the node is skipped. Only `choose` can bring its result out."""

    @property
    def least_version(self) -> int:
        if self.when or self.args.get("sparse") or not is_in_version_1(self.op):
            return 2
        lists = (each if isinstance(each, tuple) else (each,) for each in self.args.values())
        formulas = (item for items in lists for item in items if isinstance(item, Formula))
        return max((formula.least_version for formula in formulas), default=1)


class Graph(Record, frozen=True):
    """Nodes in running order. A stage may start or stop at each node index in `cuts`.

    The outputs are "loss", "output" or both. A loss that is not a plain mean over rows is also
    given as a sum of terms: "term.0" and so on, each with its denominator "count.0" unless it is a
    plain sum. A term that has "floor.0" and "offset.0" too is not divided yet: its divisor is
    `max(count, floor) + offset`, with the count of the whole batch.

    A program without a loss may instead have several outputs, under the model's own names.
    """

    nodes: tuple[Node, ...]
    outputs: dict[str, Result]
    cuts: tuple[int, ...] = ()


TERM, COUNT, FLOOR, OFFSET = "term.", "count.", "floor.", "offset."

Role = Literal["trainable", "buffer", "frozen"]
Merge = Literal["best", "iterate"]


class StateTensor(Record, frozen=True):
    """An optimizer changes a trainable tensor, the train graph a buffer, and nothing the rest.

    `keys` are its entries in the model's `state_dict`: several if tied, none if it is not saved.
    """

    name: str
    spec: TensorSpec
    role: Role
    keys: tuple[str, ...]
    merge: Merge | None = None
    """How several pipelines' values of a buffer become one. None is the mean."""


class Column(Record, frozen=True):
    """One column of the data. `spec` describes a single row, at its longest."""

    name: str
    spec: TensorSpec
    lengths: dict[int, int] = {}  # noqa: RUF012
    """For each axis of a row that varies from batch to batch, which of the lengths it has."""
    whole: bool = False
    """Whether a row holds all of a batch's value, since that cannot be taken apart by rows."""
    filler: Annotated[int, Meta(ge=0, le=127)] = 0
    """What a probe fills it with, if it holds integers."""


class Program(Record, frozen=True):
    train: Graph | None
    eval: Graph
    tensors: tuple[StateTensor, ...]
    columns: tuple[Column, ...]
    target: str | None = None
    """The column that accuracy is scored against: empty for none, and None for the last."""
    coupled: bool = False
    """Whether a row's loss depends on the other rows in its batch."""

    @property
    def least_version(self) -> int:
        """The oldest execution version that has all of this."""
        outputs = {*self.eval.outputs, *(self.train.outputs if self.train else ())}
        later = self.target is not None, self.coupled, outputs - {"loss", "output"}
        nodes = (*self.eval.nodes, *(self.train.nodes if self.train else ()))
        used = (
            any(column.lengths or column.whole or column.filler for column in self.columns),
            any(tensor.merge for tensor in self.tensors),
            any(node.least_version > 1 for node in nodes),
        )
        return 2 if any(later) or any(used) else 1
