"""Reads a loss's denominators off its graph, so that pieces of a batch can be weighted.

The loss is followed backwards through sums and constant factors, to the nodes that reduce the rows
to one number. Each of those is a term, and what it is divided by on the way is its denominator.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, cast

from tdml.core import FormatError
from tdml.graph import limits
from tdml.graph.allowed import CHOOSE
from tdml.graph.export.converted import Traced
from tdml.graph.export.routing import routing_values, tested_mask
from tdml.graph.export.terms import ROWS, Denominator, Labels, Pending, Selected, Term, TermWriter
from tdml.graph.flow import Flow
from tdml.graph.ir import (
    Formula,
    Graph,
    Input,
    Node,
    Result,
    State,
    Value,
)
from tdml.graph.operators import is_random, operands, operator, writes
from tdml.graph.runtime.interpreter import evaluate
from tdml.graph.selections import computes_with_a_size
from tdml.graph.shapes import BatchShape

_MEAN, _SUM, _IGNORED = 1, 2, -100
_CLASS_LOSSES = frozenset({"cross_entropy_loss", "nll_loss", "nll_loss_nd"})
_RESHAPES = frozenset(
    {"to", "_to_copy", "type_as", "clone", "alias", "contiguous", "reshape", "view", "flatten"}
    | {"squeeze", "unsqueeze"}
)
_DIVISIONS = frozenset({"div", "divide", "true_divide"})
_PRODUCTS = frozenset({"mul", "multiply"})
_SIGNS = {"add": (1, 1), "sub": (1, -1), "subtract": (1, -1), "rsub": (-1, 1)}
_CLAMPS = frozenset({"clamp", "clamp_min", "clip", "maximum", "max"})
_MAX_DEPTH = 200


class LossTerms:
    """Works on a graph as it was converted. `learnt` is state that changes between steps."""

    def __init__(
        self, graph: Graph, tensors: Mapping[Value, Traced], learnt: Collection[Value]
    ) -> None:
        self._graph, self._tensors, self._flow = graph, tensors, Flow(graph)
        self._writer, self._from_data = TermWriter(self._flow), self._flow.from_data()
        self._learnt, self._explained = learnt, set[Value]()
        self._within = cache(self._divided_within)
        self._unknown = False
        self._terms = self._split(graph.outputs["loss"], 0)
        if len(self._terms) > limits.MAX_TERMS:
            self._terms = self._give_up(graph.outputs["loss"])

    @property
    def couples_rows(self) -> bool:
        """Whether the loss takes a statistic of the batch, or compares each row with the others."""
        behind = set(map(Result, self._flow.sources([self._graph.outputs["loss"]])))
        explained = self._explained | routing_values(self._flow, self._tensors)
        traced = map(self._tensors.get, (behind & self._from_data) - explained)
        nodes = (self._graph.nodes[value.node] for value in behind if self._has_rows(value))
        mixes = any(_reorders_rows(node) or computes_with_a_size(node) for node in nodes)
        return self._unknown or mixes or any(each and each.row_dimensions != 1 for each in traced)

    @property
    def label_columns(self) -> set[str]:
        """Those that a loss over classes takes its labels from."""
        nodes = (node for node in self._graph.nodes if _family(node) in _CLASS_LOSSES)
        targets = [node.args["target"] for node in nodes]
        reads = [v for n in self._flow.sources(_results(targets)) for v in self._flow.reads[n]]
        return {value.name for value in (*targets, *reads) if isinstance(value, Input)}

    def with_terms(self) -> tuple[Graph, Collection[int]]:
        """The graph with its terms and denominators as outputs, and the order to run it in.

        Nothing is added for a plain mean over rows.
        """
        return self._writer.with_terms(self._terms)

    def _split(self, value: Any, depth: int) -> list[Term]:
        """The terms that add up to a value from which the rows are gone."""
        if not isinstance(value, Result) or value not in self._from_data:
            # It is the same in every piece, so any shares that add up to one will do.
            return [] if value == 0 else [Term(value, ROWS)]
        terms = self._follow(value, depth + 1) if depth < _MAX_DEPTH else None
        if terms is None or any(term.denominator.power < 0 for term in terms):
            return self._give_up(value)
        self._explained.add(value)
        denominators = {term.denominator for term in terms}
        if len(denominators) == 1 and not terms[0].denominator.pending:
            return [Term(value, denominators.pop())]
        return terms if self._tensors[value].single else self._give_up(value)

    def _follow(self, value: Result, depth: int) -> list[Term] | None:
        node = self._graph.nodes[value.node]
        family, args = _family(node), node.args
        first, other = args.get("self"), args.get("other")
        if family == CHOOSE:
            return self._unless_empty(node, depth)
        if any(map(self._has_rows, operands(node))):
            denominator = self._reduction(node)
            return None if denominator is None else [self._leaf(value, denominator)]
        if family in _RESHAPES | {"neg", "nan_to_num"}:
            return _scaled(self._split(first, depth), -1 if family == "neg" else 1)
        if family in _SIGNS:
            left, right = _SIGNS[family]
            if (alpha := args.get("alpha", 1)) != 1:
                if family == "rsub" or not isinstance(alpha, int | float):
                    return None
                right *= alpha  # type: ignore[assignment]
            terms = _scaled(self._split(first, depth), left)
            return terms + _scaled(self._split(other, depth), right)
        if family in _DIVISIONS and not args.get("rounding_mode"):
            return self._scale(first, other, True, depth)
        if family in _PRODUCTS:
            if first not in self._from_data or self._inverse(first):
                first, other = other, first
            if divisor := self._inverse(other):
                self._explained.update(map(Result, self._flow.sources(_results([other]))))
            return self._scale(first, divisor or other, divisor is not None, depth)
        return self._gathered(value, depth) if family in ("sum", "mean") else None

    def _unless_empty(self, choice: Node, depth: int) -> list[Term] | None:
        """For means over a selection that the model leaves out when there is nothing in it."""
        condition, taken, other = (choice.args[name] for name in ("condition", "self", "other"))
        test = tested_mask(self._flow, self._tensors, cast(Result, condition))
        constant = other not in self._from_data and self._known_in_advance(cast(Value, other))
        terms, before = self._split(taken, depth), [] if constant else self._split(other, depth)
        added = [term.denominator for term in terms if term not in before]
        if not test or len(terms) != len(before) + len(added):
            return None
        for denominator in added:
            match denominator:
                case Denominator(0, (Selected(mask),), None) if mask == test[0]:
                    continue
                case Denominator(0, (Labels(labels),), None) if self._mask_of(labels) == test[0]:
                    continue
            return None
        self._explained.update(test[1])
        return terms

    def _scale(self, value: Any, factor: Any, divides: bool, depth: int) -> list[Term] | None:
        if value not in self._from_data or (extra := self._factor(factor, divides)) is None:
            return None
        terms = []
        for term in self._split(value, depth):
            if extra.factors and term.denominator == Denominator():
                terms.append(replace(term, denominator=self._undivided(factor)))
            elif term.denominator.pending and extra != Denominator():
                return None
            else:
                scale = "div.Tensor" if divides else "mul.Tensor", factor
                terms.append(Term(term.value, term.denominator * extra, (*term.scales, scale)))
        return terms

    def _gathered(self, value: Result, depth: int) -> list[Term] | None:
        """For the sum or mean of several numbers, from which the rows are gone already."""
        node = self._graph.nodes[value.node]
        (source,) = operands(node)
        if isinstance(source, Result) and _family(self._graph.nodes[source.node]) == "stack":
            parts = operands(self._graph.nodes[source.node])
            if all(self._tensors[part].single for part in parts):
                self._explained.add(source)
                terms = [term for part in parts for term in self._split(part, depth)]
                return _scaled(terms, 1 / len(parts) if _family(node) == "mean" else 1)
        (term, *others) = self._split(source, depth)
        return None if others or term.denominator.pending else [Term(value, term.denominator)]

    def _leaf(self, value: Result, denominator: Denominator) -> Term:
        """Where rows with nothing to count can still have a loss, the division is undone."""
        node = self._graph.nodes[value.node]
        match denominator:
            case Denominator(0, (Labels() as labels,)):
                # With smoothing, a label whose class has no weight still has a loss.
                if labels.weight and node.args.get("label_smoothing"):
                    summed = self._writer.add(node.op, **node.args | {"reduction": _SUM})
                    return Term(summed, Denominator(pending=Pending(labels)))
            case Denominator(0, (Result() as divisor,)):
                undivided = self._undivided(divisor)
                if undivided.pending and undivided.pending != Pending(undivided.pending.count):
                    return Term(value, undivided, (("mul.Tensor", divisor),))
        return Term(value, denominator)

    def _reduction(self, node: Node) -> Denominator | None:
        """The denominator of the node that takes the rows away, if it only adds them up."""
        family, args = _family(node), node.args
        by_rows = self._items_in(args.get(operator(node.op).parameters[0].name))
        if family in ("sum", "mean"):
            own = by_rows if family == "mean" else Denominator()
            return own and own * self._within(args["self"], 0)
        if not any(parameter.name == "reduction" for parameter in operator(node.op).parameters):
            return None
        if args.get("reduction", _MEAN) == _SUM:
            return Denominator()
        target, weight = args.get("target"), args.get("weight")
        if family not in _CLASS_LOSSES or not isinstance(target, Value):
            return by_rows
        if self._tensors[target].dtype.is_floating_point:
            return by_rows
        ignored: Any = args.get("ignore_index", _IGNORED)
        labels = Labels(target, ignored, weight if isinstance(weight, Value) else None)
        if all(map(self._known_in_advance, filter(None, (target, labels.weight)))):
            return Denominator(0, (labels,))
        return None if labels.weight else by_rows

    def _items_in(self, value: Any) -> Denominator | None:
        """What a mean over the value's rows divides by."""
        if (mask := self._mask_of(value)) is None:
            return ROWS
        return Denominator(0, (Selected(mask),)) if self._known_in_advance(mask) else None

    def _mask_of(self, value: Any) -> Value | None:
        return self._tensors[value].mask if value in self._tensors else None

    def _divided_within(self, value: Any, depth: int) -> Denominator:
        """What the rows were divided by before they were summed, as in `(x / mask.sum()).sum()`."""
        if not isinstance(value, Result) or depth > _MAX_DEPTH:
            return Denominator()
        node = self._graph.nodes[value.node]
        family, total = _family(node), Denominator()
        if family in _RESHAPES | {"neg", "sum", "mean"}:
            return self._within(node.args["self"], depth + 1)
        for name in ("self", "other") if family in _PRODUCTS | _DIVISIONS else ():
            operand, divides = node.args[name], family in _DIVISIONS and name == "other"
            if not self._has_rows(operand):
                total *= self._factor(operand, divides) or Denominator()
            elif not divides:
                total *= self._within(operand, depth + 1)
        return total

    def _factor(self, operand: Any, divides: bool) -> Denominator | None:
        """What multiplying or dividing by something without rows does to a denominator."""
        if isinstance(operand, Formula):
            try:
                few, many = (BatchShape(n, (64,) * limits.MAX_LENGTHS) for n in (1024, 2048))
                power = round(math.log2(evaluate(operand, many) / evaluate(operand, few)))
            except (FormatError, ValueError, ZeroDivisionError):
                return None
            return Denominator(power if divides else -power)
        if operand not in self._from_data:
            return Denominator()
        if not divides or not self._tensors[operand].single or not self._known_in_advance(operand):
            return None
        self._explained.update(map(Result, self._flow.sources([operand])))
        return Denominator(0, (operand,))

    def _undivided(self, divisor: Result) -> Denominator:
        """For a sum whose division is left until the whole batch's count is known."""
        count, guards = divisor, dict[str, Any]()
        while True:
            node = self._graph.nodes[count.node]
            family, args = _family(node), node.args
            inner, bound = args.get("self"), args.get("min", args.get("other"))
            fixed = bound is not None and bound not in self._from_data
            if not isinstance(inner, Result) or writes(node) or isinstance(bound, Formula):
                break
            if family == "add" and fixed and not guards and args.get("alpha", 1) == 1:
                guards["offset"] = bound
            elif family in _CLAMPS and fixed and "floor" not in guards and not args.get("max"):
                guards["floor"] = bound
            elif family not in _RESHAPES:
                break
            count = inner
        return Denominator(pending=Pending(count, **guards))

    def _inverse(self, value: Any) -> Result | None:
        """The `n` of a value that is `1 / n`."""
        node = self._graph.nodes[value.node] if isinstance(value, Result) else None
        if node and _family(node) in _PRODUCTS and node.args["other"] == 1:
            return self._inverse(node.args["self"])
        inner = node.args["self"] if node and _family(node) == "reciprocal" else None
        return inner if isinstance(inner, Result) and inner in self._from_data else None

    def _known_in_advance(self, value: Value) -> bool:
        """Whether the rows alone give it, so that it can be had before any forward pass."""
        nodes = self._flow.sources(_results([value]))
        read = [value, *(each for index in nodes for each in self._flow.reads[index])]
        states = [each for each in read if isinstance(each, State)]
        changing = any(s in self._learnt or self._flow.writer(s) is not None for s in states)
        return not changing and not any(is_random(self._graph.nodes[index]) for index in nodes)

    def _has_rows(self, value: Any) -> bool:
        return value in self._tensors and self._tensors[value].row_dimensions > 0

    def _give_up(self, value: Result) -> list[Term]:
        self._unknown = True
        return [Term(value, ROWS)]


def _family(node: Node) -> str:
    return operator(node.op).family.removesuffix("_")


def _reorders_rows(node: Node) -> bool:
    """As mixup does, to pair each row with another."""
    dimensions = node.args.get("dims")
    first = dimensions == 0 or (isinstance(dimensions, tuple) and 0 in dimensions)
    return _family(node) == "randperm" or (_family(node) in ("roll", "flip") and first)


def _results(values: Collection[Any]) -> list[Result]:
    return [value for value in values if isinstance(value, Result)]


def _scaled(terms: list[Term], factor: float) -> list[Term]:
    scale = (("mul.Tensor", factor),) * (factor != 1)
    return [replace(term, scales=term.scales + scale) for term in terms]
