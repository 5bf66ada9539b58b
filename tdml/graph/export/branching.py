"""Makes one graph of the paths that a model's `if`s can take.

The model is traced along its longest path, and again with each `if` answered the other way. What
the two traces do not share are the branches, and each becomes nodes that run on a condition. An
`if` in a loop is flipped in every other pass, so more layers need no more traces.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, pairwise, takewhile
from typing import Any

from msgspec.structs import replace

from tdml.graph.allowed import CHOOSE, NEGATION
from tdml.graph.export.converted import Converted, Traced
from tdml.graph.export.decisions import Answers, RaisedByModelError, Site, control_flow_refusal
from tdml.graph.export.rewrite import reading
from tdml.graph.ir import Node, Result, State, Value
from tdml.graph.limits import MAX_NODES
from tdml.graph.operators import operands

Tracer = Callable[[Mapping[Site, Answers]], Converted]


@dataclass
class _Branch:
    """It runs from the node after its condition up to `stop`."""

    stop: int
    otherwise: dict[Value, Node] = field(default_factory=dict)
    """The other arm. Its results have negative numbers."""
    tensors: dict[Value, Traced] = field(default_factory=dict)
    results: dict[Value, Value] = field(default_factory=dict)
    """Its values that are read later, each with what is read in its place on the other path."""


def with_branches(trace: Tracer) -> Converted:
    known: dict[frozenset[tuple[Site, bool, bool]], Converted] = {}
    taken: dict[Site, Answers] = {}

    def traced(changed: Mapping[Site, Answers]) -> Converted:
        answers = {**taken, **changed}
        key = frozenset((site, a.even, a.odd) for site, a in answers.items() if a.even or a.odd)
        if key not in known:
            known[key] = trace(answers)
        return known[key]

    def throughout(site: Site, outcome: bool) -> Converted | None:
        """None if the model rules it out, as one may that every expert is skipped."""
        count = len(_visits(main, site))
        with suppress(*[RaisedByModelError] * (count > 1)):
            return traced({site: Answers(outcome, outcome, count)})
        return None

    main = traced({})
    while site := next((d.site for d in main.decisions.values() if d.site not in taken), None):
        other = throughout(site, True) or main
        longer = len(other.nodes) > len(main.nodes)
        main, taken[site] = other if longer else main, Answers(longer, longer)
    branches: dict[int, _Branch] = {}
    flipped: dict[Site, tuple[Converted, Answers]] = {}
    for site, (usual, _, _) in taken.items():
        count = len(_visits(main, site))
        every = throughout(site, not usual) if count else None
        found = together = _compare(main, every, site) if every else {}
        if count > 1:
            found = _compare(main, traced({site: Answers(not usual, usual, count)}), site)
            found |= _compare(main, traced({site: Answers(usual, not usual, count)}), site)
            _check_independent(main, found, together)
        branches |= found
        if every:
            flipped[site] = every, Answers(not usual, not usual, count)
    for (one, (first, a)), (another, (second, b)) in combinations(flipped.items(), 2):
        nested = len(_visits(first, another)) != b.most or len(_visits(second, one)) != a.most
        with suppress(RaisedByModelError):
            if not nested and _ops(traced({one: a, another: b}), main) != _ops(first, second):
                raise control_flow_refusal(main.decisions[_visits(main, another)[0]].layer)
    return _Joiner(main, branches).joined() if branches else main


def _visits(path: Converted, site: Site) -> list[int]:
    return [index for index, decision in path.decisions.items() if decision.site == site]


def _ops(*paths: Converted) -> Counter[str]:
    """If two `if`s are independent, flipping both and neither runs what flipping each does."""
    return Counter(node.op for path in paths for node in path.nodes)


def _form(node: Node) -> Node:
    """The node, whichever results or columns it reads."""
    return reading(node, lambda value: value if isinstance(value, State) else Result(0))


def _compare(main: Converted, other: Converted, site: Site) -> dict[int, _Branch]:
    """The branches at which `other` went the other way, by the index of their condition."""
    ours, theirs = _visits(main, site), _visits(other, site)
    refusal = control_flow_refusal(main.decisions[ours[0]].layer)
    if len(ours) != len(theirs) or main.outputs.keys() != other.outputs.keys():
        raise refusal
    branches: dict[int, _Branch] = {}
    in_main: dict[Value, Value] = {}
    owners: dict[Value, _Branch] = {}
    read: list[tuple[Value, Value]] = []
    ends = zip([-1, *ours, len(main.nodes) - 1], [-1, *theirs, len(other.nodes) - 1], strict=True)
    for (start, their_start), (last, their_last) in pairwise(ends):
        backwards = zip(range(last, start, -1), range(their_last, their_start, -1), strict=False)
        shared = list(takewhile(lambda p: _alike(main, other, *p), backwards))
        stop, own = last + 1 - len(shared), range(their_start + 1, their_last + 1 - len(shared))
        if start >= 0 and main.decisions[start].outcome != other.decisions[their_start].outcome:
            branches[start] = branch = _Branch(stop)
            owners |= dict.fromkeys(map(Result, range(start + 1, stop)), branch)
            for place, index in enumerate(own):
                in_main[Result(index)] = result = Result(-1 - start * MAX_NODES - place)
                branch.otherwise[result] = reading(other.nodes[index], lambda v: in_main.get(v, v))
                if traced := other.tensors.get(Result(index)):
                    branch.tensors[result] = traced.reading(in_main)
        elif own or stop != start + 1:
            raise refusal
        if not other.decisions.keys().isdisjoint(own):
            raise refusal
        for index, twin in shared:
            in_main[Result(twin)] = Result(index)
            read += zip(operands(main.nodes[index]), operands(other.nodes[twin]), strict=True)
    read += [(result, other.outputs[name]) for name, result in main.outputs.items()]
    for value, instead in ((value, in_main.get(twin, twin)) for value, twin in read):
        if value != instead and (
            value not in owners or owners[value].results.setdefault(value, instead) != instead
        ):
            raise refusal
    return branches


def _alike(main: Converted, other: Converted, index: int, twin: int) -> bool:
    sites = (getattr(p.decisions.get(n), "site", None) for p, n in ((main, index), (other, twin)))
    return len(set(sites)) == 1 and _form(main.nodes[index]) == _form(other.nodes[twin])


def _check_independent(
    main: Converted, singly: dict[int, _Branch], together: dict[int, _Branch]
) -> None:
    """Flipping every pass of a loop must give what flipping each on its own adds up to."""
    instead = {value: new for branch in singly.values() for value, new in branch.results.items()}

    def in_the_end(value: Value) -> Value:
        while value in instead:
            value = instead[value]
        return value

    for start, branch in together.items():
        arms = [list(map(_form, each.otherwise.values())) for each in (branch, singly[start])]
        same = (branch.stop, arms[0]) == (singly[start].stop, arms[1])
        if not same or any(in_the_end(value) != new for value, new in branch.results.items()):
            raise control_flow_refusal(main.decisions[start].layer)


class _Joiner:
    """Writes out the main path with its branches."""

    def __init__(self, main: Converted, branches: dict[int, _Branch]) -> None:
        self._main, self._branches = main, branches
        self._nodes: list[Node] = []
        self._tensors: dict[Value, Traced] = {
            value: traced for value, traced in main.tensors.items() if not isinstance(value, Result)
        }
        self._moved: dict[Value, Value] = {}
        self._layer = "model"

    def joined(self) -> Converted:
        self._copy(0, len(self._main.nodes), None)
        outputs = {name: self._new(result) for name, result in self._main.outputs.items()}
        return Converted(tuple(self._nodes), outputs, self._tensors, {})

    def _copy(self, index: int, stop: int, when: Result | None) -> None:
        while index < stop:
            self._move(Result(index), self._main.nodes[index], self._main.tensors, when)
            if branch := self._branches.get(index):
                self._layer = self._main.decisions[index].layer
                if branch.stop > stop:
                    raise control_flow_refusal(self._layer)
                self._branch(index, branch, when)
            index = branch.stop if branch else index + 1

    def _branch(self, start: int, branch: _Branch, when: Result | None) -> None:
        condition, layer = self._new(Result(start)), self._main.nodes[start].layer
        if not self._main.decisions[start].outcome:
            condition = self._add(Node(NEGATION, {"self": condition}, layer, when=when))
        self._copy(start + 1, branch.stop, condition)
        taken = {value: self._new(value) for value in branch.results}
        for index in range(start + 1, branch.stop):
            self._moved.pop(Result(index), None)
        opposite = self._add(Node(NEGATION, {"self": condition}, layer, when=when))
        for value, node in branch.otherwise.items():
            self._move(value, node, branch.tensors, opposite)
        for value, instead in branch.results.items():
            args = {"condition": condition, "self": taken[value], "other": self._new(instead)}
            self._moved[value] = chosen = self._add(Node(CHOOSE, dict(args), layer, when=when))
            if traced := self._tensors.get(taken[value]):
                self._tensors[chosen] = traced
        for value in branch.otherwise:
            del self._moved[value]

    def _move(
        self, value: Value, node: Node, tensors: Mapping[Value, Traced], when: Result | None
    ) -> None:
        self._moved[value] = result = self._add(replace(reading(node, self._new), when=when))
        if traced := tensors.get(value):
            self._tensors[result] = traced.reading(self._moved)

    def _new(self, value: Value) -> Any:
        if isinstance(value, Result) and value not in self._moved:
            raise control_flow_refusal(self._layer)
        return self._moved.get(value, value)

    def _add(self, node: Node) -> Result:
        self._nodes.append(node)
        return Result(len(self._nodes) - 1)
