"""A model stored as parts: groups of tensors that always travel together.

A stage fetches only the parts that it uses, a frozen part travels once, and aggregation holds
one part at a time.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import field
from torch import Tensor

from tdml.core import Blobs, Digest, Record, decode, encode
from tdml.core.tensors import pack, unpack
from tdml.graph.ir import StateTensor
from tdml.graph.planning.costs import Block

PART_BYTES = 8 * 2**20


class Part(Record, frozen=True):
    tensors: tuple[StateTensor, ...]
    blocks: tuple[int, ...]
    """The last nodes of the blocks that use it."""

    @property
    def mutable(self) -> bool:
        return self.tensors[0].role != "frozen"

    @property
    def size_bytes(self) -> int:
        return sum(tensor.spec.size_bytes for tensor in self.tensors)

    def used_in(self, start: int, stop: int) -> bool:
        return any(start < block <= stop for block in self.blocks)

    def read(self, digest: Digest, blobs: Blobs) -> dict[str, Tensor]:
        return unpack(blobs.get(digest), {tensor.name: tensor.spec for tensor in self.tensors})


class Snapshot(Record, frozen=True):
    """What every seat starts a round from. Its digest is the model's digest."""

    parts: tuple[Digest, ...]
    optimizer_state: dict[int, Digest] = field(default_factory=dict, name="velocity")
    """By part, the state of the optimizer that made this model from the one before."""
    inner_state: dict[int, Digest] = field(default_factory=dict)
    """By part, what the user's optimizer held. Only a job's first model has it."""
    pipeline_states: dict[int, dict[int, Digest]] = field(default_factory=dict)
    """In its place, if the job extends another: by pipeline, what that one ended with."""

    LATEST_FORMAT = 2

    def format_version(self) -> int:
        return 2 if self.inner_state or self.pipeline_states else 1

    @staticmethod
    def read(digest: Digest, blobs: Blobs) -> "Snapshot":
        return decode(blobs.get(digest), Snapshot)

    def write(self, blobs: Blobs) -> Digest:
        return blobs.put(encode(self))

    @property
    def digests(self) -> list[Digest]:
        states = self.optimizer_state, self.inner_state, *self.pipeline_states.values()
        return [*self.parts, *(digest for each in states for digest in each.values())]

    def state_for(self, pipeline: int) -> dict[int, Digest]:
        """By part, what a pipeline's optimizer starts from."""
        return self.pipeline_states.get(pipeline, self.inner_state)

    def digests_of(self, parts: Sequence[int], state: Mapping[int, Digest]) -> list[Digest]:
        """Those of some parts, and of their share of one of its optimizer states."""
        return [self.parts[n] for n in parts] + [state[n] for n in parts if n in state]


def lay_out(
    tensors: Sequence[StateTensor], blocks: Sequence[Block], *, one_each: bool = False
) -> tuple[Part, ...]:
    """`one_each` gives each trainable tensor a part of its own, for any server to hold."""
    users = defaultdict(list)
    for block in blocks:
        for name in block.tensors:
            users[name].append(block.stop)
    groups: dict[tuple[tuple[int, ...], object], list[list[StateTensor]]] = {}
    for tensor in tensors:
        alone = one_each and tensor.role == "trainable"
        key = tuple(users[tensor.name]), tensor.name if alone else tensor.role == "frozen"
        runs = groups.setdefault(key, [[]])
        if runs[-1] and sum(t.spec.size_bytes for t in [*runs[-1], tensor]) > PART_BYTES:
            runs.append([])
        runs[-1].append(tensor)
    return tuple(Part(tuple(run), used) for (used, _), runs in groups.items() for run in runs)


def write_parts(
    parts: Sequence[Part], tensors: Mapping[str, Tensor], blobs: Blobs
) -> tuple[Digest, ...]:
    return tuple(blobs.put(pack({t.name: tensors[t.name] for t in part.tensors})) for part in parts)


def write_optimizer_state(
    parts: Sequence[Part], state: Mapping[str, Tensor], blobs: Blobs
) -> dict[int, Digest]:
    """By part. The keys of `state` are "slot/parameter"."""
    part_of = {t.name: n for n, p in enumerate(parts) for t in p.tensors if t.role == "trainable"}
    by_part: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in state.items():
        if (number := part_of.get(key.partition("/")[2])) is not None:
            by_part[number][key] = value
    return {number: blobs.put(pack(own)) for number, own in sorted(by_part.items())}


def read_parts(parts: Sequence[Part], snapshot: Snapshot, blobs: Blobs) -> dict[str, Tensor]:
    return {
        name: tensor
        for part, digest in zip(parts, snapshot.parts, strict=True)
        for name, tensor in part.read(digest, blobs).items()
    }
