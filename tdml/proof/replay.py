"""Running a trainer's segments again, and comparing the result with its trace."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from torch import Tensor

from tdml.core import Blobs, Bytes, Digest, Record, derive_seed, digest_record
from tdml.core.blobs import DiscardedBlobs, JoinedBlobs, MemoryBlobs
from tdml.core.tensors import unpack, whole
from tdml.graph.operators import is_random
from tdml.modes import work_for
from tdml.proof.drift import drift, drift_beyond_chance
from tdml.proof.plausibility import Doubt, GradientSummary, SegmentCheck
from tdml.proof.recording import Recorder, StageTransport
from tdml.proof.trace import Delivery, Envelope, Leaf, Message
from tdml.training.spec import Task, span_of
from tdml.training.stage_round import StageRound
from tdml.training.state_codec import StateCodec, split_residuals
from tdml.training.updates import Update, changes_in
from tdml.training.work import Tensors, Work, with_prefix

W = TypeVar("W", bound=Work)

_LEAST_SHARED = 0.4
_Compared = tuple[Tensors, Tensors]
"""What a segment claims, and what its replay gives."""


class Mismatch(Record, frozen=True):
    segment: int
    replayed: Digest
    """Identifies what the replay produced instead, so that two replays can be compared."""


class Sample(Record, frozen=True):
    drift: float
    """How far from its replay a segment claims to end, over how far the replay moved."""
    doubt: Doubt | None = None


class _DivergedError(Exception):
    pass


class _RedrawnRound(StageRound):
    """The same rows, with other random numbers."""

    def _seed(self, step: int, micro: int) -> int:
        return derive_seed(super()._seed(step, micro), "redrawn")


class _ReplayTransport(StageTransport):
    """Plays one segment's inputs back to a stage."""

    def __init__(self, *, strict: bool) -> None:
        self.leaf = Leaf("")
        self._strict = strict
        self._heard: list[Envelope] = []

    def play(self, leaf: Leaf) -> None:
        self.leaf, self._heard = leaf, list(reversed(leaf.received))

    def send(self, message: Message, payload: Sequence[Bytes] = ()) -> None:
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

    It reads a checkpoint or an input only when it comes to need it.
    """
    return _compare(_resume(work_for(task, device), delivery, segments.start), delivery, segments)


def replay_sample(task: Task, delivery: Delivery, segment: int, device: str) -> Sample:
    """Replay one segment to the bit, and see whether it can stand for the round."""
    work = _resume(work_for(task, device), delivery, segment)
    check = SegmentCheck(work, delivery.update, segment)
    if _compare(work, delivery, range(segment, segment + 1)):
        return Sample(math.inf)
    del work
    return Sample(0.0, check.doubt(partial(_first_gradients, task, delivery, segment, device)))


def screen_sample(task: Task, delivery: Delivery, segment: int, device: str) -> Sample:
    """In place of `replay_sample`, where bits cannot be reproduced.

    Honest drift overlaps with cheating, so this can exclude an update but never convict.
    """
    task = replace(task, carried=JoinedBlobs(MemoryBlobs(), task.carried))
    work = _resume(StageRound(task, device), delivery, segment)
    check = SegmentCheck(work, delivery.update, segment)
    if (changes := _changes(work, delivery, segment)) is None:
        return Sample(math.inf)
    del work
    if math.isinf(found := max(drift(*each) for each in changes)):
        return Sample(found)
    if found and _draws_differ_by_machine(task):
        redrawn = _resume(_RedrawnRound(task, device), delivery, segment)
        if other := _changes(redrawn, delivery, segment):
            pairs = zip(changes, other, strict=True)
            noisy = [drift_beyond_chance(*each, second) for each, (_, second) in pairs]
            found = min(found, max(each.drift for each in noisy))
            if noisy[0].shared < _LEAST_SHARED:
                return Sample(found, Doubt("its random numbers decide most of its change"))
        del redrawn, other
    del changes
    return Sample(found, check.doubt(partial(_first_gradients, task, delivery, segment, device)))


def _draws_differ_by_machine(task: Task) -> bool:
    """From one seed, a card draws other dropout masks than a CPU, and so may another CPU."""
    start, stop = span_of(task.assignment.cuts, task.assignment.stage)
    return any(map(is_random, task.spec.graph.nodes[start:stop]))


def _compare(work: Work, delivery: Delivery, segments: range) -> Mismatch | None:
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


def _run_loosely(work: Work, delivery: Delivery, segment: int, sink: Blobs) -> Update | None:
    """Whatever it sends. None if it wants other inputs than the trace lists."""
    transport = _ReplayTransport(strict=False)
    transport.play(delivery.leaves[segment + 1])
    recorder = Recorder(work, transport, sink, delivery.leaves[: segment + 1])
    try:
        recorder.run(segment)
    except _DivergedError:
        return None
    return recorder.update


def _first_gradients(
    task: Task, delivery: Delivery, segment: int, device: str, weights: Tensors
) -> GradientSummary:
    work, summary = work_for(task, device), GradientSummary(task.spec.arithmetic)
    opened = unpack(task.artifacts.get(delivery.leaves[segment].state))
    work.restore(opened | with_prefix("w/", weights))

    def stop_after(gradients: Tensors) -> None:
        summary.add(gradients)
        raise _DivergedError

    work.checksums.observer = stop_after
    _run_loosely(work, delivery, segment, DiscardedBlobs())
    return summary


def _changes(work: StageRound, delivery: Delivery, segment: int) -> list[_Compared] | None:
    """The change in the weights. At a sparse round's end, also that together with the residual."""
    task, before, scratch = work.task, _parameters(work), MemoryBlobs()
    if (replayed := _run_loosely(work, delivery, segment, scratch)) is None:
        return None
    if segment < task.spec.recipe.segments - 1:
        ended = unpack(task.artifacts.get(delivery.leaves[segment + 1].state))
        if any(getattr(ended.get(f"w/{n}"), "shape", None) != v.shape for n, v in before.items()):
            return None
        moved = {name: value - before[name] for name, value in _parameters(work).items()}
        return [({name: ended[f"w/{name}"] - before[name] for name in before}, moved)]
    claimed = {number: delivery.update.parts[number] for number in replayed.parts}
    said = dict(changes_in(task.spec, claimed, task.artifacts))
    made = dict(changes_in(task.spec, replayed.parts, scratch))
    if not task.spec.recipe.error_feedback:
        return [(said, made)]
    said_left = _residuals(task, delivery.update, task.artifacts)
    left = _residuals(task, replayed, task.carried)
    if said_left.keys() != left.keys():
        return None
    # Alone, a residual may be mere rounding error, which no two machines share.
    return [(said, made), (said | said_left, made | left)]


def _residuals(task: Task, update: Update, blobs: Blobs) -> dict[str, Tensor]:
    _, stored = split_residuals(unpack(blobs.get(update.carried)) if update.carried else {})
    return dict(StateCodec(task.spec).decode(stored))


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
