"""A user's `DataLoader`, as a stream of batches whose columns all have their rows first."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from tdml.core import JobError
from tdml.graph.export.inventory import check_portable
from tdml.graph.export.structure import Leaf, Omitted, Structure, leaves_of, map_leaves
from tdml.training.data import Batch, Padding
from tdml.training.stored_batches import padded_counts
from tdml_client.columns import as_tensor

_LOOKAHEAD_BATCHES, _LOOKAHEAD_BYTES = 16, 16 * 2**20

Epochs = Callable[[Any, int], Iterable[Any]]


class Loader:
    """Each epoch can be read once, and the first must come first.

    A batch whose tensors do not share their first dimension, such as one of texts laid end to end,
    cannot be taken apart. It is then `whole`, and counts as a single row.
    """

    def __init__(
        self,
        loader: Any,
        label: str,
        epochs: Epochs,
        *,
        keep_doubles: bool,
        like: Structure | None = None,
    ) -> None:
        """`like` is the structure of the training data, which validation batches must share."""
        self.label, self._loader, self._epochs = label, loader, epochs
        self._convert = partial(as_tensor, keep_doubles=keep_doubles)
        self._rest, ahead = iter(epochs(loader, 0)), list[Batch]()
        self._flags: dict[str, bool] = {}
        given = None
        for given in self._rest:
            ahead.append({name: value.clone() for name, value in self._tensors(given).items()})
            held_bytes = sum(value.nbytes for batch in ahead for value in batch.values())
            if len(ahead) == _LOOKAHEAD_BATCHES or (held_bytes > _LOOKAHEAD_BYTES and ahead[1:]):
                break
        if not ahead or not ahead[0]:
            raise JobError(f"{label} gives no batch of tensors. Check its Dataset and drop_last.")
        self.structure = like or self._structure_of(given, ahead)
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
        rest = self._epochs(self._loader, number) if number else self._rest
        later = (self._columns(self._tensors(given)) for given in rest)
        return later if number else chain(self.first_batches, later)

    def _tensors(self, given: Any) -> Batch:
        """A bool is a flag for the model's Python code, such as `return_loss`, and stays one."""
        tensors = {}
        for name, value in leaves_of(given).items():
            if not isinstance(value, bool):
                tensors[name] = self._convert(value)
            elif self._flags.setdefault(name, value) != value:
                raise JobError(
                    f"The flag {name!r} changes from one batch of {self.label} to the next, and a "
                    "graph would keep one value. Make it a tensor, and use torch.where."
                )
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _structure_of(self, given: Any, ahead: Sequence[Batch]) -> Structure:
        kept = [name for name in ahead[0] if all(name in batch for batch in ahead)]
        firsts = [{len(batch[name]) for name in kept if batch[name].ndim} for batch in ahead]
        aligned = all(len(each) == 1 for each in firsts)
        # Time-major tensors agree on their first dimension too, and it changes with each batch.
        size = getattr(self._loader, "batch_size", None)
        seconds = {ahead[0][name].shape[1:2] for name in kept if ahead[0][name].ndim}
        time_major = seconds == {(size,)} and any(each != {size} for each in firsts[:-1] or firsts)

        def mark(name: str, value: Any) -> Any:
            if name not in kept:
                return value if value is None or name in self._flags else Omitted(name)
            check_portable(f"{name!r}, in a batch of {self.label},", ahead[0][name])
            by_row = aligned and not time_major and ahead[0][name].ndim
            return Leaf(name, "row" if by_row else "batch")

        return Structure(map_leaves(given, mark))

    def _columns(self, tensors: Batch) -> Batch:
        names = [leaf.column for leaf in self._leaves]
        if tensors.keys() - self._omitted != set(names):
            raise JobError(
                f"A batch of {self.label} holds the tensors {list(tensors)}, and the first of "
                f"train holds {names}. Make every batch hold the same."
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
