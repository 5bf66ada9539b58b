"""Running a stage while taking down its trace. Training and replay both go through here."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from tdml.core import Blobs, Bytes, Digest, FormatError, digest_of, digest_record
from tdml.core.tensors import TensorSpec, unpack
from tdml.proof.schemes import scheme_named
from tdml.proof.trace import (
    NO_CHECKPOINT,
    SILENCE,
    Delivery,
    Envelope,
    Leaf,
    Message,
    Numerics,
    first_leaf,
)
from tdml.training.updates import Update
from tdml.training.work import Tensors, Work


class StageTransport(Protocol):
    """Carries messages between stages. A payload is in the task's `artifacts`, or comes along."""

    max_payload_bytes: int = 0
    """Tensors that take less than this are handed to `send`, and are the transport's to store."""

    def send(self, message: Message, payload: Sequence[Bytes] = ()) -> None:
        """The pieces of `payload` may change once this has returned."""

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        """Whichever sender's next message comes first, or `SILENCE` from one that has gone."""

    def take_payload(self) -> bytearray | None:
        """That of the message just received, checked against its digest, if it came along."""
        return None

    def note_progress(self, segments: int) -> None:
        """So many segments are done. Nothing depends on it, so it must neither wait nor fail."""
        return


class Recorder:
    """Runs segments of `work`, and is its channel to the other stages."""

    def __init__(
        self, work: Work, transport: StageTransport, sink: Blobs, before: Sequence[Leaf] = ()
    ) -> None:
        """What the stage produces goes to `sink`. `before` are the leaves already behind it."""
        self.update = Update({})
        self._work, self._transport, self._sink = work, transport, sink
        self._sent_count = Counter(m.receiver for leaf in before for m in leaf.sent)
        self._received_count = Counter(e.message.sender for leaf in before for e in leaf.received)
        self._sent: list[Message] = []
        self._received: list[Envelope] = []

    def run(self, segment: int) -> Leaf:
        self._sent, self._received = [], []
        self._work.run_segment(segment, self)
        recipe = self._work.task.spec.recipe
        if segment == recipe.segments - 1:
            self.update = self._work.write_update(self._sink).as_committed(self._work.task.spec)
            state = digest_record(self.update)
        elif scheme_named(recipe.audit).checkpoints:
            state = self.keep(self._work.checkpoint())
        else:
            state = NO_CHECKPOINT
        return Leaf(state, tuple(self._sent), tuple(self._received), self._work.checksums.take())

    def send(self, receiver: int, tensors: Tensors) -> None:
        task, size_bytes = (
            self._work.task,
            sum(each.numel() * each.itemsize for each in tensors.values()),
        )
        comes_along = size_bytes < self._transport.max_payload_bytes
        payload = list(task.spec.arithmetic.pack(tensors)) if comes_along else []
        digest = digest_of(payload) if comes_along else self.keep(tensors)
        message = Message(task.assignment.stage, receiver, self._sent_count[receiver], digest)
        self._sent_count[receiver] += 1
        self._sent.append(message)
        self._transport.send(message, payload)

    def receive(self, sender: int, specs: Mapping[str, TensorSpec]) -> Tensors:
        return unpack(self._payload(self._next([sender])), specs)

    def receive_any(self, senders: Collection[int]) -> tuple[int, Tensors | None]:
        message = self._next(senders)
        if message.payload == SILENCE:
            return message.sender, None
        data = self._payload(message)
        try:
            return message.sender, unpack(data)
        except FormatError:
            return message.sender, None

    def keep(self, tensors: Tensors) -> Digest:
        return self._sink.put(self._work.task.spec.arithmetic.pack(tensors))

    def _next(self, senders: Collection[int]) -> Message:
        envelope = self._transport.receive_any({n: self._received_count[n] for n in senders})
        self._received_count[envelope.message.sender] += 1
        self._received.append(envelope)
        return envelope.message

    def _payload(self, message: Message) -> bytearray:
        return self._transport.take_payload() or self._work.task.artifacts.get(message.payload)


def record_round(work: Work, numerics: Numerics, transport: StageTransport) -> Delivery:
    """Run a whole round, leaving its update and any checkpoints in the task's `artifacts`."""
    work.begin()
    recorder = Recorder(work, transport, work.task.artifacts)
    leaves = []
    for segment in range(work.task.spec.recipe.segments):
        leaves.append(recorder.run(segment))
        transport.note_progress(segment + 1)
    return Delivery(numerics, (first_leaf(work.task.assignment), *leaves), recorder.update)
