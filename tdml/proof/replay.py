"""Running a trainer's segments again, and comparing the result with its trace."""

import math
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from tdml.core import Digest, Record, digest_record
from tdml.core.blobs import DiscardedBlobs, MemoryBlobs
from tdml.core.tensors import unpack, whole
from tdml.modes import work_for
from tdml.proof.recording import Recorder, StageTransport
from tdml.proof.trace import Delivery, Envelope, Leaf, Message
from tdml.training.spec import Task
from tdml.training.stage_round import StageRound
from tdml.training.updates import decode_part
from tdml.training.work import Work

W = TypeVar("W", bound=Work)


class Mismatch(Record, frozen=True):
    segment: int
    replayed: Digest
    """Identifies what the replay produced instead, so that two replays can be compared."""


class _DivergedError(Exception):
    pass


class _ReplayTransport(StageTransport):
    """Plays one segment's inputs back to a stage."""

    def __init__(self, *, strict: bool) -> None:
        self.leaf = Leaf("")
        self._strict = strict
        self._heard: list[Envelope] = []

    def play(self, leaf: Leaf) -> None:
        self.leaf, self._heard = leaf, list(reversed(leaf.received))

    def send(self, message: Message) -> None:
        # Stopping at once matters: later inputs may be tainted by this very message.
        if self._strict and message not in self.leaf.sent:
            raise _DivergedError(message)

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        """The order of arrival is the one choice that a seat has, and its trace records it."""
        message = self._heard[-1].message if self._heard else None
        if message is None or sequences.get(message.sender) != message.sequence:
            raise _DivergedError(sorted(sequences.items()))
        return self._heard.pop()


def replay(task: Task, delivery: Delivery, segments: range, device: str) -> Mismatch | None:
    """The first of a run of segments that does not end as the trace says, to the bit.

    Raises `MissingBlobError` when it needs a checkpoint or an input that was not handed over.
    """
    work = _resume(work_for(task, device), delivery, segments.start)
    transport = _ReplayTransport(strict=True)
    recorder = Recorder(work, transport, DiscardedBlobs(), delivery.leaves[: segments.start + 1])
    for segment in segments:
        transport.play(delivery.leaves[segment + 1])
        try:
            leaf = recorder.run(segment)
        except _DivergedError as divergence:
            return Mismatch(segment, digest_record(divergence.args))
        if leaf != transport.leaf:
            return Mismatch(segment, digest_record(leaf))
    return None


def drift(task: Task, delivery: Delivery, segment: int, device: str) -> float:
    """How far from its replay a segment claims to end, over how far the replay moved.

    It serves where bits cannot be reproduced. Honest drift overlaps with cheating, so this can
    exclude an update but never convict.
    """
    work, scratch = _resume(StageRound(task, device), delivery, segment), MemoryBlobs()
    before = _parameters(work)
    transport = _ReplayTransport(strict=False)
    transport.play(delivery.leaves[segment + 1])
    recorder = Recorder(work, transport, scratch, delivery.leaves[: segment + 1])
    try:
        recorder.run(segment)
    except _DivergedError:
        return math.inf
    if segment < task.spec.recipe.segments - 1:
        ended = unpack(task.artifacts.get(transport.leaf.state))
        if any(getattr(ended.get(f"w/{n}"), "shape", None) != v.shape for n, v in before.items()):
            return math.inf
        moved = {name: value - before[name] for name, value in _parameters(work).items()}
        return _distance({name: ended[f"w/{name}"] - before[name] for name in before}, moved)
    parts, compression = task.spec.parts, task.spec.recipe.compression
    claimed, replayed = (
        {
            name: value
            for n in recorder.update.parts
            for name, value in decode_part(parts[n], update.parts[n], blobs, compression).items()
        }
        for update, blobs in ((delivery.update, task.artifacts), (recorder.update, scratch))
    )
    return _distance(claimed, {name: replayed[name] for name in before if name in replayed})


def _resume(work: W, delivery: Delivery, segment: int) -> W:
    if segment:
        work.restore(unpack(work.task.artifacts.get(delivery.leaves[segment].state)))
    else:
        work.begin()
    return work


def _parameters(work: StageRound) -> dict[str, Tensor]:
    """Whole copies, on the CPU."""
    state = work.state.items()
    return {name: whole(v.detach()).cpu().clone() for name, v in state if v.requires_grad}


def _distance(claimed: Mapping[str, Tensor], replayed: Mapping[str, Tensor]) -> float:
    gap = math.hypot(*(_length(claimed[name] - value) for name, value in replayed.items()))
    length = math.hypot(*map(_length, replayed.values()))
    if gap == 0:
        return 0.0
    return gap / length if length and math.isfinite(gap / length) else math.inf


def _length(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))
