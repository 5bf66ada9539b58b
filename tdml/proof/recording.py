"""Running a stage while taking down its trace. Training and replay both go through here."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol

from tdml.blobs import Blobs
from tdml.proof.trace import Delivery, Envelope, Leaf, Message, Numerics, first_leaf
from tdml.records import digest_record
from tdml.tensors import TensorSpec, pack, unpack
from tdml.training.round import StageRound, Tensors
from tdml.training.updates import Update


class Post(Protocol):
    """Carries messages between stages. Their payloads are in the task's `work` store."""

    def send(self, message: Message) -> None: ...

    def receive(self, sender: int, sequence: int) -> Envelope: ...


class Recorder:
    """Runs segments of `work`, and is its link to the other stages."""

    def __init__(
        self, work: StageRound, post: Post, sink: Blobs, before: Sequence[Leaf] = ()
    ) -> None:
        """What the stage produces goes to `sink`. `before` are the leaves already behind it."""
        self.update = Update({})
        self._work, self._post, self._sink = work, post, sink
        self._sent_count = Counter(m.receiver for leaf in before for m in leaf.sent)
        self._received_count = Counter(e.message.sender for leaf in before for e in leaf.received)
        self._sent: list[Message] = []
        self._received: list[Envelope] = []

    def run(self, segment: int) -> Leaf:
        self._sent, self._received = [], []
        self._work.run_segment(segment, self)
        if segment == self._work.recipe.segments - 1:
            self.update = self._work.write_update(self._sink)
            state = digest_record(self.update)
        else:
            state = self._sink.put(pack(self._work.checkpoint()))
        return Leaf(state, tuple(self._sent), tuple(self._received))

    def send(self, receiver: int, tensors: Tensors) -> None:
        payload = self._sink.put(pack(tensors))
        message = Message(self._work.number, receiver, self._sent_count[receiver], payload)
        self._sent_count[receiver] += 1
        self._sent.append(message)
        self._post.send(message)

    def receive(self, sender: int, specs: Mapping[str, TensorSpec]) -> Tensors:
        envelope = self._post.receive(sender, self._received_count[sender])
        self._received_count[sender] += 1
        self._received.append(envelope)
        return unpack(self._work.task.work.get(envelope.message.payload), specs)


def record_round(work: StageRound, numerics: Numerics, post: Post) -> Delivery:
    """Run a whole round, leaving its checkpoints and update in the task's `work` store."""
    work.begin()
    recorder = Recorder(work, post, work.task.work)
    leaves = [recorder.run(segment) for segment in range(work.recipe.segments)]
    return Delivery(numerics, (first_leaf(work.task.assignment), *leaves), recorder.update)
