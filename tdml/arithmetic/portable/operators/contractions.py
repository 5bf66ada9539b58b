"""Sums over named dimensions of several tensors, as matrix products of two at a time."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from tdml.arithmetic.portable.operators.base import axes
from tdml.arithmetic.portable.operators.basic import mul
from tdml.arithmetic.portable.operators.products import product
from tdml.arithmetic.portable.operators.reductions import total
from tdml.arithmetic.portable.table import implements

Label = str | int
"""A letter or, for a dimension under an ellipsis, its place from the ellipsis's end."""


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def summed(self, kept: Collection[Label]) -> "_Labelled":
        dims = [dim for dim, label in enumerate(self.labels) if label not in kept]
        labels = [label for label in self.labels if label in kept]
        return _Labelled(total(self.tensor, dims), labels) if dims else self

    def grouped(self, *groups: Sequence[Label]) -> Tensor:
        """With one dimension for each group of labels."""
        places = [[self.labels.index(label) for label in group] for group in groups]
        shape = [math.prod(self.tensor.shape[dim] for dim in dims) for dims in places]
        return self.tensor.permute([dim for dims in places for dim in dims]).reshape(shape)


def _contract(left: _Labelled, right: _Labelled, kept: Collection[Label], bits: int) -> _Labelled:
    left, right = left.summed({*kept, *right.labels}), right.summed({*kept, *left.labels})
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    stack = [label for label in left.labels if label in right.labels and label in kept]
    terms = [label for label in left.labels if label not in kept]
    a, b = left.grouped(stack, rows, terms), right.grouped(stack, terms, columns)
    sizes = dict(
        zip(left.labels + right.labels, left.tensor.shape + right.tensor.shape, strict=True)
    )
    labels = stack + rows + columns
    result = product(a, b, bits) if terms else mul(a, b)
    return _Labelled(result.reshape([sizes[label] for label in labels]), labels)


@implements("tensordot")
def tensordot(
    left: Tensor, other: Tensor, dims_self: Sequence[int], dims_other: Sequence[int], *, bits: int
) -> Tensor:
    if len(dims_self) != len(dims_other):
        raise ValueError("It needs as many dimensions of one tensor as of the other.")
    first: list[Label] = [*range(left.ndim)]
    second: list[Label] = [*range(left.ndim, left.ndim + other.ndim)]
    axes(left, dims_self), axes(other, dims_other)  # which refuses one that is named twice
    for ours, theirs in zip(dims_self, dims_other, strict=True):
        second[theirs] = first[ours]
    output = [label for label in first + second if (label in first) != (label in second)]
    return _evaluate([_Labelled(left, first), _Labelled(other, second)], output, None, bits)


@implements("inner")
def inner(left: Tensor, other: Tensor, *, bits: int) -> Tensor:
    if not left.ndim or not other.ndim:
        return mul(left, other)
    if left.shape[-1] != other.shape[-1]:
        raise ValueError(f"It cannot multiply rows of {left.shape[-1]} and of {other.shape[-1]}.")
    return tensordot(left, other, [-1], [-1], bits=bits)


@implements("einsum")
def einsum(
    equation: str, tensors: Sequence[Tensor], *, path: Sequence[int] | None = None, bits: int
) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(terms := given.split(",")) != len(tensors):
        raise ValueError(f"Its equation has {len(terms)} operands, and it has {len(tensors)}.")
    operands = [_Labelled(x, _labels(term, x.ndim)) for term, x in zip(terms, tensors, strict=True)]
    counts = Counter(label for each in operands for label in each.labels)
    hidden = sum(isinstance(label, int) for label in counts)
    if not arrow:
        wanted = "..." + "".join(
            sorted(k for k, n in counts.items() if isinstance(k, str) and n < 2)
        )
    output = _labels(wanted, len(wanted) - 3 + hidden if "..." in wanted else len(wanted))
    if len(set(output)) < len(output) or not set(output) <= counts.keys():
        raise ValueError("Each letter of its result must be used once there, and in an operand.")
    return _evaluate([_diagonal(each) for each in operands], output, path, bits)


def _labels(term: str, count: int) -> list[Label]:
    if parts := re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", term):
        hidden = count - len(parts[1]) - len(parts[3])
        if hidden == 0 or (hidden > 0 and parts[2]):
            return [*parts[1], *range(-hidden, 0), *parts[3]]
    raise ValueError(f"{term[:60]!r} in its equation does not name {count} dimensions.")


def _diagonal(operand: _Labelled) -> _Labelled:
    """With each label once."""
    x, labels = operand
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            if x.shape[first] != x.shape[second]:
                raise ValueError(f"The dimensions named {label!r} differ in size.")
            rest = labels[:second] + labels[second + 1 :]
            return _diagonal(_Labelled(x.diagonal(0, first, second).movedim(-1, first), rest))
    return operand


def _evaluate(
    operands: list[_Labelled], output: list[Label], path: Sequence[int] | None, bits: int
) -> Tensor:
    """From left to right, or by `path`: pairs of places in a list that each result joins."""
    operands = _without_broadcasts(operands)
    if path is not None and len(operands) > 1 and len(path) != 2 * (len(operands) - 1):
        raise ValueError(f"Its path must hold {len(operands) - 1} pairs.")
    places = iter(path or ())
    while len(operands) > 1:
        first, second = sorted((next(places, 0), next(places, 1)))
        if not 0 <= first < second < len(operands):
            raise ValueError("Its path names an operand that it does not have.")
        right, left = operands.pop(second), operands.pop(first)
        kept = {*output, *(label for each in operands for label in each.labels)}
        operands.insert(len(operands) if path else 0, _contract(left, right, kept, bits))
    x, labels = operands[0].summed(output)
    return x.permute([labels.index(label) for label in output])


def _without_broadcasts(operands: list[_Labelled]) -> list[_Labelled]:
    """An operand loses a dimension of size 1 if another gives that label a different size."""
    sizes: dict[Label, int] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise ValueError(f"Dimensions of {size} and {sizes[label]} must have one size.")
    found = []
    for x, labels in operands:
        dims = [dim for dim, label in enumerate(labels) if x.shape[dim] != sizes.get(label, 1)]
        rest = [label for dim, label in enumerate(labels) if dim not in dims]
        found.append(_Labelled(x.squeeze(dims) if dims else x, rest))
    return found
