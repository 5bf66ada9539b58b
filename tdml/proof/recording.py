"""Running a stage while taking down its trace. Training and replay both go through here."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from tdml.core import Blobs, Digest, FormatError, digest_record
from tdml.core.tensors import TensorSpec, unpack
from tdml.proof.trace import SILENCE, Delivery, Envelope, Leaf, Message, Numerics, first_leaf
from tdml.training.updates import Update
from tdml.training.work import Tensors, Work


class StageTransport(Protocol):
    """Carries messages between stages. Their payloads are in the task's `artifacts`."""

    def send(self, message: Message) -> None: ...

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        """Whichever sender's next message comes first, or `SILENCE` from one that has gone."""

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
        if segment == self._work.task.spec.recipe.segments - 1:
            self.update = self._work.write_update(self._sink).as_committed(self._work.task.spec)
            state = digest_record(self.update)
        else:
            state = self.keep(self._work.checkpoint())
        return Leaf(state, tuple(self._sent), tuple(self._received), self._work.checksums.take())

    def send(self, receiver: int, tensors: Tensors) -> None:
        stage, payload = self._work.task.assignment.stage, self.keep(tensors)
        message = Message(stage, receiver, self._sent_count[receiver], payload)
        self._sent_count[receiver] += 1
        self._sent.append(message)
        self._transport.send(message)

    def receive(self, sender: int, specs: Mapping[str, TensorSpec]) -> Tensors:
        return unpack(self._work.task.artifacts.get(self._next([sender]).payload), specs)

    def receive_any(self, senders: Collection[int]) -> tuple[int, Tensors | None]:
        message = self._next(senders)
        if message.payload == SILENCE:
            return message.sender, None
        data = self._work.task.artifacts.get(message.payload)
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


def record_round(work: Work, numerics: Numerics, transport: StageTransport) -> Delivery:
    """Run a whole round, leaving its checkpoints and update in the task's `artifacts`."""
    work.begin()
    recorder = Recorder(work, transport, work.task.artifacts)
    leaves = []
    for segment in range(work.task.spec.recipe.segments):
        leaves.append(recorder.run(segment))
        transport.note_progress(segment + 1)
    return Delivery(numerics, (first_leaf(work.task.assignment), *leaves), recorder.update)
