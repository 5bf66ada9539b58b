"""A batch as its model takes it, nested in any way, and as the flat columns that travel."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import numpy as np
from torch import Tensor

from tdml.core import JobError


@dataclass(frozen=True)
class Leaf:
    """Marks where a column belongs in a batch."""

    column: str
    extent: Literal["row", "batch"] = "row"
    """What each row of the column holds: its own part of the value, or all of it."""


class Omitted:
    """Stands for something in a batch that is not numbers. A model may only ignore it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise JobError(
            f"The model reads {self._name!r} of each batch, which is not numbers. Only tensors "
            "reach a trainer: tokenize or encode it in the Dataset or in collate_fn."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = __eq__ = __hash__ = _refuse


@dataclass(frozen=True)
class Structure:
    template: Any
    """A batch with a `Leaf` in place of each tensor."""

    @property
    def keywords(self) -> bool:
        return isinstance(self.template, Mapping)

    def rebuild(self, columns: Mapping[str, Tensor]) -> Any:
        def value(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, Leaf):
                return leaf
            return columns[leaf.column] if leaf.extent == "row" else columns[leaf.column][0]

        return map_leaves(self.template, value)


def arguments_of(batch: Any) -> dict[str, Any]:
    """What the batch holds at its top level, by keyword or by position."""
    if isinstance(batch, Mapping):
        return {str(name): value for name, value in batch.items()}
    values = batch if isinstance(batch, tuple | list) else [batch]
    return {str(number): value for number, value in enumerate(values)}


def holds_several(value: Any) -> bool:
    """A list of numbers or of strings is one value, and a list of tensors several."""
    if isinstance(value, tuple | list):
        return any(isinstance(v, Tensor | np.ndarray | Leaf) or holds_several(v) for v in value)
    record = dataclasses.is_dataclass(value) and not isinstance(value, type | Leaf)
    return record or isinstance(value, Mapping)


def leaves_of(batch: Any, nests: Callable[[Any], bool] = holds_several) -> dict[str, Any]:
    """By column, such as "0" or "query.input_ids", the things inside a batch's containers."""
    found: dict[str, Any] = {}

    def note(name: str, value: Any) -> None:
        if name in found:
            raise JobError(f"Two parts of the data would both be called {name!r}. Rename one.")
        found[name] = value

    map_leaves(batch, note, nests)
    return found


def map_leaves(
    batch: Any, change: Callable[[str, Any], Any], nests: Callable[[Any], bool] = holds_several
) -> Any:
    """A batch of the same containers, with `change(column, value)` for each thing inside them."""
    if isinstance(batch, tuple | list) or nests(batch):
        return _mapped(batch, "", change, nests)
    return change("0", batch)


def _mapped(
    container: Any, path: str, change: Callable[[str, Any], Any], nests: Callable[[Any], bool]
) -> Any:
    def inner(key: object, value: Any) -> Any:
        name = f"{path}{key}"
        return _mapped(value, f"{name}.", change, nests) if nests(value) else change(name, value)

    if isinstance(container, tuple | list):
        items = [inner(number, value) for number, value in enumerate(container)]
        kind: Any = type(container)
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if isinstance(container, Mapping):
        # A copy of any other mapping, such as an open file, could write through to the first.
        twin = copy.copy(container) if isinstance(container, dict | UserDict) else {}
        for key, value in container.items():
            twin[key] = inner(key, value)
        return twin
    record = copy.copy(container)
    for field in dataclasses.fields(container):
        object.__setattr__(record, field.name, inner(field.name, getattr(record, field.name)))
    return record
