"""Putting a loss together from pieces of a batch, each weighted by the loss's own denominator.

A piece's share of a term is its part of the term's denominator: tokens that are not masked, say,
or class weights. A term that is a plain sum has none, and its pieces add up.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.graph.flow import Flow
from tdml.graph.ir import COUNT, FLOOR, OFFSET, TERM, Graph

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Piece:
    """What the graph gave for some rows."""

    outputs: Tensors
    rows: int

    def counts(self) -> dict[str, float]:
        counts = {name: float(n) for name, n in self.outputs.items() if name.startswith(COUNT)}
        return counts | {"rows": self.rows}

    def shares(self, totals: Mapping[str, float], sums: float) -> Iterator[tuple[Tensor, float]]:
        """Each term with its factor in the whole batch's loss, which is `sums` for a plain sum.

        A term that is 0 / 0, as when every label is masked, is left out.
        """
        counts = self.counts()
        numbers = sorted(name.removeprefix(TERM) for name in self.outputs if name.startswith(TERM))
        if not numbers:
            yield self.outputs["loss"], self.rows / totals["rows"]
        for number in numbers:
            term, name = self.outputs[TERM + number], COUNT + number
            if name not in counts:
                yield term, sums
                continue
            own = 1 if FLOOR + number in self.outputs else counts[name]
            if own and (divisor := self.divisor(name, totals[name])):
                yield term, own / divisor

    def divisor(self, name: str, count: float) -> float:
        """A count, with any clamp or epsilon that keeps the denominator `name` from zero."""
        floor, offset = (self.outputs.get(name.replace(COUNT, kind)) for kind in (FLOOR, OFFSET))
        return (
            count if floor is None or offset is None else max(count, float(floor)) + float(offset)
        )


def totals_of(pieces: Iterable[Piece]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for piece in pieces:
        for name, count in piece.counts().items():
            totals[name] = totals.get(name, 0) + count
    return totals


def combined_loss(
    pieces: Sequence[Piece], sums: float = 1, arithmetic: Arithmetic = NATIVE
) -> float:
    """The loss that all the pieces' rows would give as one batch."""
    totals, total = totals_of(pieces), arithmetic.total
    if not any(name.startswith(TERM) for name in pieces[0].outputs):  # in version 1's order
        return total(float(each.outputs["loss"]) * each.rows for each in pieces) / totals["rows"]
    return total(
        float(term) * share for each in pieces for term, share in each.shares(totals, sums)
    )


def counts_in(graph: Graph) -> list[str]:
    """The outputs that make up the loss's denominators."""
    return sorted(name for name in graph.outputs if name.startswith((COUNT, FLOOR, OFFSET)))


def data_counts(graph: Graph) -> list[str]:
    """The denominators that the number of rows does not settle. The first weights a pipeline."""
    from_data = Flow(graph).from_data() if (names := counts_in(graph)) else set()
    return [n for n in names if n.startswith(COUNT) and graph.outputs[n] in from_data]
