"""A user's `DataLoader`, as a stream of batches whose columns all have their rows first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tdml.core import JobError
from tdml.graph.export.inventory import check_portable
from tdml.graph.export.structure import Leaf, Omitted, Structure, leaves_of, map_leaves
from tdml.training.data import Batch, Padding
from tdml.training.stored_batches import padded_counts
from tdml_client.data.columns import as_tensor

_LOOKAHEAD_BATCHES, _LOOKAHEAD_BYTES = 16, 16 * 2**20


class Loader:
    """Each epoch can be read once, and the first must come first.

    A batch whose tensors do not share their first dimension, such as one of texts laid end to end,
    cannot be taken apart. It is then `whole`, and counts as a single row.
    """

    def __init__(
        self,
        loader: Any,
        label: str,
        *,
        keep_doubles: bool,
        like: Structure | None = None,
        shared: bool = False,
    ) -> None:
        """`like` is the structure of the training data, which validation batches must share.

        `shared` says that the job wants to cut each batch up.
        """
        self.label, self._loader = label, loader
        self._convert = partial(as_tensor, keep_doubles=keep_doubles)
        self._rest, ahead = iter(epoch_of(loader, 0)), list[Batch]()
        if (first := next(self._rest, None)) is None:
            raise JobError(f"{label} gives no batch. Check its Dataset and drop_last.")
        self._flags = _flags_in(leaves_of(like.template if like else first))
        for given in chain([first], self._rest):
            ahead.append({name: value.clone() for name, value in self._tensors(given).items()})
            held_bytes = sum(value.nbytes for batch in ahead for value in batch.values())
            if len(ahead) == _LOOKAHEAD_BATCHES or (held_bytes > _LOOKAHEAD_BYTES and ahead[1:]):
                break
        if not ahead[0]:
            raise JobError(
                f"A batch of {label} is a {type(first).__name__}, in which no tensor can be found. "
                "Have collate_fn return tensors, in tuples, dicts or dataclasses."
            )
        self.structure = like or self._structure_of(first, ahead, shared)
        leaves = leaves_of(self.structure.template)
        self._leaves = [each for each in leaves.values() if isinstance(each, Leaf)]
        self._omitted = {name for name, each in leaves.items() if isinstance(each, Omitted)}
        self.whole = all(leaf.extent == "batch" for leaf in self._leaves)
        self.first_batches = [self._columns(batch) for batch in ahead]
        self.padding = {
            name: padding
            for name in self.first_batches[0]
            if not self.whole and (padding := _padding_in([b[name] for b in self.first_batches]))
        }

    @property
    def length(self) -> int | None:
        """The batches in an epoch, if the loader knows."""
        try:
            return len(self._loader)
        except TypeError:
            return None

    def epoch(self, number: int) -> Iterator[Batch]:
        rest = epoch_of(self._loader, number) if number else self._rest
        later = (self._columns(self._tensors(given)) for given in rest)
        return later if number else chain(self.first_batches, later)

    def _tensors(self, given: Any) -> Batch:
        if (flags := _flags_in(leaves := leaves_of(given))) != self._flags:
            raise JobError(
                f"A batch of {self.label} has the flags {flags}, and the first of train has "
                f"{self._flags}. A graph would keep those for good. Make them tensors, and use "
                "torch.where or self.training in place of `if`."
            )
        tensors = ((name, self._convert(v)) for name, v in leaves.items() if name not in flags)
        return {name: tensor for name, tensor in tensors if tensor is not None}

    def _structure_of(self, first: Any, ahead: Sequence[Batch], shared: bool) -> Structure:
        # A list of numbers may be ragged in some batches only. A tensor is due in all.
        given = leaves_of(first)
        kept = [n for n in ahead[0] if isinstance(given[n], Tensor) or all(n in b for b in ahead)]
        columns = [[b[name] for b in ahead if name in b] for name in kept if ahead[0][name].ndim]
        size = getattr(self._loader, "batch_size", None)
        divisible = _has_rows_first(columns, size) and (
            shared or not any(map(_points_at_rows, columns))
        )

        def mark(name: str, value: Any) -> Any:
            if name not in kept:
                return value if value is None or name in self._flags else Omitted(name)
            check_portable(f"{name!r}, in a batch of {self.label},", ahead[0][name])
            return Leaf(name, "row" if divisible and ahead[0][name].ndim else "batch")

        return Structure(map_leaves(first, mark))

    def _columns(self, tensors: Batch) -> Batch:
        names = [leaf.column for leaf in self._leaves]
        if tensors.keys() - self._omitted != set(names):
            raise JobError(
                f"A batch of {self.label} holds the tensors {list(tensors)}, and the first of "
                f"train holds {names}. Make every batch hold the same, and stack or pad a list "
                "that has a tensor for each row."
            )
        counts = {tensors[leaf.column].shape[:1] for leaf in self._leaves if leaf.extent == "row"}
        if len(counts) > 1 or counts & {(), (0,)}:
            shapes = {name: list(value.shape) for name, value in tensors.items()}
            raise JobError(
                f"A batch of {self.label} has the shapes {shapes}. Each tensor must have the "
                "batch's rows first, at least one, as in the first batches of train."
            )
        rows = counts.pop() if counts else (1,)
        return {
            leaf.column: value if leaf.extent == "row" else value.expand(*rows, *value.shape)
            for leaf, value in ((leaf, tensors[leaf.column]) for leaf in self._leaves)
        }


def epoch_of(loader: Any, number: int) -> Iterable[Any]:
    """A `DistributedSampler` or a shuffled stream repeats itself unless it is told the epoch."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    parts = loader.batch_sampler, sampler, loader.dataset
    for each in [loader] if hasattr(loader, "set_epoch") else parts:
        if hasattr(each, "set_epoch"):
            each.set_epoch(number)
    batches: Iterable[Any] = loader
    return batches


def _flags_in(leaves: Mapping[str, Any]) -> dict[str, bool]:
    """A bool is meant for the model's Python code, as `return_loss` is, and stays one."""
    return {name: value for name, value in leaves.items() if isinstance(value, bool)}


def _has_rows_first(columns: Sequence[Sequence[Tensor]], batch_size: int | None) -> bool:
    """Each of `columns` is one tensor's values in the first batches."""
    firsts = {tuple(value.shape[:1] for value in column) for column in columns}
    if len(firsts) != 1:
        return False
    # Time-major tensors agree on their first dimension too, but that is not the batch's size.
    sizes, seconds = firsts.pop(), {column[0].shape[1:2] for column in columns}
    return seconds != {(batch_size,)} or set(sizes[:-1] or sizes) == {(batch_size,)}


def _points_at_rows(column: Sequence[Tensor]) -> bool:
    """As the labels of in-batch negatives do, or mixup's partners. A part of it has no meaning."""
    return len(column[0]) > 2 and all(
        value.dtype == torch.int64 and torch.equal(value.sort().values, torch.arange(len(value)))
        for value in column
    )


def _padding_in(columns: Sequence[Tensor]) -> Padding | None:
    """A guess from one column of the first batches. A wrong one costs only room on the disk."""
    if len({column.ndim for column in columns}) > 1 or not all(c.numel() for c in columns):
        return None
    axes = [n for n in range(1, columns[0].ndim) if len({c.shape[n] for c in columns}) > 1]
    if not axes and columns[0].ndim == 2 and not columns[0].is_floating_point():
        axes = [1]  # token ids whose first batches all reach the tokenizer's limit
    if len(axes) != 1:
        return None
    options = []
    for left in (False, True):
        ends = (c.select(axes[0], 0 if left else -1).reshape(len(c), -1)[:, 0] for c in columns)
        seen = Counter(value for end in ends for value in end.nan_to_num(0, 0, 0).tolist())
        for value, _ in seen.most_common(3):
            padding = Padding(axes[0] - 1, value if isinstance(value, float) else int(value), left)
            counts = [padded_counts(column, padding) for column in columns]
            # Padding differs from row to row, fills no row, and all but spares the longest.
            uneven = sum(len(each.unique()) > 1 for each in counts)
            full = any(n.max() == c.shape[axes[0]] for n, c in zip(counts, columns, strict=True))
            least = sum(int(each.min()) for each in counts)
            options.append(((full, not uneven, least, -uneven), padding))
    return min(options, key=lambda option: option[0])[1]
