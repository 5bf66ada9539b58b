"""The terms of a loss with their denominators, and the nodes that make those a graph's outputs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tdml.graph.allowed import CHOOSE
from tdml.graph.export.objective import LOSS_LAYER
from tdml.graph.flow import Flow
from tdml.graph.ir import COUNT, FLOOR, OFFSET, TERM, Formula, Graph, Node, Result, Symbol, Value
from tdml.graph.operators import operands

_DOUBLE = Symbol("float64")


@dataclass(frozen=True)
class Labels:
    """The denominator of a mean over class labels: the weights of those that are not ignored."""

    target: Value
    ignored: int
    weight: Value | None


@dataclass(frozen=True)
class Selected:
    """The denominator of a mean over a selection: how many items its mask has."""

    mask: Value


@dataclass(frozen=True)
class Pending:
    """A division by `max(count, floor) + offset` that the term has not had."""

    count: Result | Labels
    floor: Any = -(2**62)
    offset: Any = 0


@dataclass(frozen=True)
class Denominator:
    """The rows to a power, times some values. With neither, the term is a plain sum."""

    power: int = 0
    factors: tuple[Value | Labels | Selected, ...] = ()
    pending: Pending | None = None

    def __mul__(self, other: "Denominator") -> "Denominator":
        return Denominator(self.power + other.power, self.factors + other.factors, self.pending)


ROWS = Denominator(1)


@dataclass(frozen=True)
class Term:
    value: Any
    denominator: Denominator
    scales: tuple[tuple[str, Any], ...] = ()
    """The products and divisions that lie between it and the loss."""


class TermWriter:
    def __init__(self, flow: Flow) -> None:
        self._graph, self._flow, self._nodes = flow.graph, flow, list(flow.graph.nodes)
        self._after: dict[int, int] = {}
        """The added nodes that must run early, each with the one that it follows."""

    def with_terms(self, terms: Sequence[Term]) -> tuple[Graph, Collection[int]]:
        if {term.denominator for term in terms} == {ROWS}:
            return self._graph, range(len(self._nodes))
        outputs = dict(self._graph.outputs)
        for number, term in enumerate(terms):
            value = self._tensor(self._as_made(term.value))
            for op, factor in term.scales:
                value = self.add(op, self=value, other=self._as_made(factor))
            outputs[f"{TERM}{number}"] = self._or_zero(self.add("sum.default", self=value))
            if pending := term.denominator.pending:
                outputs[f"{COUNT}{number}"] = self._total(pending.count)
                outputs[f"{FLOOR}{number}"] = self._total(self._tensor(pending.floor))
                outputs[f"{OFFSET}{number}"] = self._total(self._tensor(pending.offset))
            elif term.denominator != Denominator():
                outputs[f"{COUNT}{number}"] = self._or_zero(self._count(term.denominator))
        order = sorted(range(len(self._nodes)), key=lambda index: self._after.get(index, index))
        return Graph(tuple(self._nodes), outputs), order

    def _as_made(self, value: Any) -> Any:
        """The value before anything such as `loss += penalty` changes it in place."""
        if not isinstance(value, Result) or self._flow.writer(value) is None:
            return value
        self._after[len(self._nodes)] = value.node
        return self.add("clone.default", self=value)

    def _count(self, denominator: Denominator) -> Result:
        factors = [self._total(factor) for factor in denominator.factors]
        if denominator.power:
            factors.append(self._tensor(Formula("pow", (Formula("rows"), denominator.power))))
        return reduce(lambda a, b: self.add("mul.Tensor", self=a, other=b), factors)

    def _total(self, factor: Value | Labels | Selected) -> Result:
        if isinstance(factor, Selected):
            factor = self.add("ne.Scalar", self=factor.mask, other=0)
        if isinstance(factor, Labels):
            labels = factor
            factor = kept = self.add("ne.Scalar", self=labels.target, other=labels.ignored)
            if labels.weight:
                classes = self.add("mul.Tensor", self=labels.target, other=kept)
                weights = self.add("index.Tensor", self=labels.weight, indices=(classes,))
                factor = self.add("mul.Tensor", self=weights, other=kept)
        return self.add("sum.default", self=factor, dtype=_DOUBLE)

    def _tensor(self, number: Any) -> Any:
        if isinstance(number, Value):
            return number
        return self.add("scalar_tensor.default", s=number, dtype=_DOUBLE)

    def _or_zero(self, value: Result) -> Result:
        """Zero, where the branch that gives the value is skipped."""
        while condition := self._nodes[value.node].when:
            args = {"self": self.add("sum.default", self=value, dtype=_DOUBLE)}
            args |= {"condition": condition, "other": self._tensor(0)}
            outer = self._nodes[condition.node].when
            self._nodes.append(Node(CHOOSE, dict(args), LOSS_LAYER, when=outer))
            value = Result(len(self._nodes) - 1)
        return value

    def add(self, op: str, /, **args: Any) -> Result:
        """It runs on the innermost condition of what it reads."""
        whens = (
            self._nodes[v.node].when for v in operands(Node(op, args)) if isinstance(v, Result)
        )
        when = max(filter(None, whens), key=lambda each: each.node, default=None)
        self._nodes.append(Node(op, args, LOSS_LAYER, when=when))
        return Result(len(self._nodes) - 1)
