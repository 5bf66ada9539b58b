"""What a seat hands in, and how the change in the parameters is read from it."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tdml.aggregation.layers import Layer, SparseLayer, dense
from tdml.compression import codec
from tdml.core import Blobs, Digest, FormatError, Record, decode
from tdml.core.tensors import TensorSpec, unpack
from tdml.training.parts import Part
from tdml.training.spec import JobSpec


class Update(Record, frozen=True):
    """Its digest is the gradient hash on the chain. Each mode fills in the fields that it needs."""

    parts: dict[int, Digest]
    """By part of the model, its change or its new value."""
    rows: int = 0
    """How many rows of its own the trainer says that it has."""
    optimizer_state: dict[int, Digest] = {}  # noqa: RUF012
    """By part."""
    log: Digest | None = None
    """The order in which gradients were applied."""
    results: dict[int, Digest] = {}  # noqa: RUF012
    """By segment, the model's outputs."""
    carried: Digest | None = None
    """The optimizer state and residuals that the stage ends with. As a rule they stay with it."""
    state_handed_in: bool = False
    count: float | None = None
    """The loss's denominator, summed over the round, if it depends on the data."""
    train_loss: float | None = None
    """From a last stage, the mean over the round's steps, if that is finite."""
    epsilon: float | None = None
    """Under DP-SGD, what the member says that the job has spent of its rows so far."""

    LATEST_FORMAT = 2

    def format_version(self) -> int:
        return 1 if self == Update(self.parts, self.rows) else 2

    @property
    def digests(self) -> list[Digest]:
        """The blobs that are handed in."""
        numbered = (*self.parts.values(), *self.optimizer_state.values(), *self.results.values())
        return [
            *numbered,
            *filter(None, [self.log, self.carried if self.state_handed_in else None]),
        ]

    def as_committed(self, spec: JobSpec) -> "Update":
        """Execution version 1 has every blob in `parts`, numbered on from the model's own."""
        if spec.execution_version > 1:
            return self
        count = len(spec.parts)
        states = {count + part: digest for part, digest in self.optimizer_state.items()}
        log = {2 * count: self.log} if self.log else {}
        return Update(self.parts | states | log | self.results, self.rows)

    def by_name(self, spec: JobSpec) -> "Update":
        """Undoes `as_committed`."""
        if spec.execution_version > 1:
            return self
        if spec.program.train is None:
            return Update({}, results=self.parts)
        count, numbered = len(spec.parts), self.parts.items()
        parts = {n: digest for n, digest in numbered if n < count}
        states = {n - count: digest for n, digest in numbered if count <= n < 2 * count}
        return Update(parts, self.rows, states, self.parts.get(2 * count))


def carried_by(update: Digest, blobs: Blobs) -> Digest:
    """The optimizer state that an earlier update binds."""
    if (state := decode(blobs.get(update), Update).carried) is None:
        raise FormatError("The update of the round before binds no optimizer state.")
    return state


def delta_spec(spec: TensorSpec) -> TensorSpec:
    # The difference of two 16-bit weights is exact in float32, and often not in 16 bits.
    return TensorSpec("float32", spec.shape) if spec.dtype in ("float16", "bfloat16") else spec


def update_specs(part: Part, compression: str | None) -> dict[str, TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for tensor in part.tensors:
        if tensor.role == "trainable":
            specs |= codec(compression).specs(tensor.name, delta_spec(tensor.spec))
        else:
            specs[tensor.name] = tensor.spec
    return specs


def changes_in(
    spec: JobSpec, parts: Mapping[int, Digest], blobs: Blobs
) -> Iterator[tuple[str, Tensor]]:
    """The change in each trainable tensor of an update's parts, read a part at a time."""
    return ((name, dense(layer)) for name, layer in layers_in(spec, parts, blobs))


def layers_in(
    spec: JobSpec, parts: Mapping[int, Digest], blobs: Blobs
) -> Iterator[tuple[str, Layer]]:
    """As `changes_in`, but a sparse one stays sparse."""
    for number, digest in parts.items():
        part = spec.parts[number]
        layers = read_layers(part, digest, blobs, spec.recipe.compression)
        yield from ((t.name, layers.pop(t.name)) for t in part.tensors if t.role == "trainable")


def decode_part(
    part: Part, digest: Digest, blobs: Blobs, compression: str | None
) -> dict[str, Tensor]:
    """Deltas for the part's parameters and values for its buffers; else `FormatError`."""
    return {name: dense(v) for name, v in read_layers(part, digest, blobs, compression).items()}


def read_layers(
    part: Part, digest: Digest, blobs: Blobs, compression: str | None
) -> dict[str, Layer]:
    """As `decode_part`, but a sparse delta stays sparse."""
    encoded, coding = unpack(blobs.get(digest), update_specs(part, compression)), codec(compression)

    def delta(name: str, spec: TensorSpec) -> Layer:
        if spec.dtype == "float32" and (entries := coding.entries(name, encoded, spec)):
            return SparseLayer(torch.Size(spec.shape), entries[0], torch.from_numpy(entries[1]))
        return coding.decode(name, encoded, spec)

    return {
        t.name: delta(t.name, delta_spec(t.spec)) if t.role == "trainable" else encoded[t.name]
        for t in part.tensors
    }
