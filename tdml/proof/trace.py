"""The trace: a stage's account of its round, which its commitment makes binding."""

from collections import Counter
from collections.abc import Iterable

from tdml.core import Digest, Record, digest_record, encode
from tdml.proof import merkle
from tdml.proof.profile import Profile
from tdml.training.spec import Assignment
from tdml.training.updates import Update
from tdml.wallet import Address, Wallet, recover

SILENCE: Digest = "0" * 64
"""In an elastic mode, stands in a trace for the payload of a peer that was given up for gone."""
NO_CHECKPOINT: Digest = "0" * 64
"""Stands for the state at a segment's end, in a job that audits whole rounds."""


class Message(Record, frozen=True, array_like=True):
    """Boundary tensors on their way from one stage to another."""

    sender: int
    receiver: int
    sequence: int
    """Counts from 0 for each ordered pair of stages."""
    payload: Digest


class Envelope(Record, frozen=True, array_like=True):
    """A message with its sender's signature. `scope` names the job, attempt and pipeline."""

    message: Message
    signature: bytes

    @staticmethod
    def sign(message: Message, scope: str, wallet: Wallet) -> "Envelope":
        return Envelope(message, wallet.sign(f"boundary {scope}", encode(message)))

    def signer(self, scope: str) -> Address | None:
        return recover(f"boundary {scope}", encode(self.message), self.signature)


class Leaf(Record, frozen=True):
    """Where a segment ended, and what crossed the stage's boundaries on the way."""

    state: Digest
    sent: tuple[Message, ...] = ()
    received: tuple[Envelope, ...] = ()
    gradients: Digest | None = None
    """From execution version 2 on, binds the loss and the raw gradients of each of its steps."""


class Numerics(Record, frozen=True):
    """A trainer's claim about its arithmetic: its profile, and what the probe gave under it."""

    profile: Profile
    probe: Digest


class Delivery(Record, frozen=True):
    """A stage's update and trace. Leaf 0 is the start, and leaf n the end of segment n - 1."""

    numerics: Numerics
    leaves: tuple[Leaf, ...]
    update: Update

    LATEST_FORMAT = Update.LATEST_FORMAT

    def format_version(self) -> int:
        return 2 if any(leaf.gradients for leaf in self.leaves) else self.update.format_version()

    @property
    def gradient_hash(self) -> Digest:
        return digest_record(self.update)

    @property
    def leaf_digests(self) -> list[Digest]:
        # The numerics are under the root too, so that nobody can replay a seat under another's.
        return [digest_record(leaf) for leaf in (*self.leaves, self.numerics)]

    @property
    def root(self) -> Digest:
        return merkle.root(self.leaf_digests)

    @property
    def sent(self) -> list[Message]:
        return [message for leaf in self.leaves for message in leaf.sent]

    @property
    def received(self) -> list[Envelope]:
        return [e for leaf in self.leaves for e in leaf.received if e.message.payload != SILENCE]

    def inputs(self, segments: Iterable[int]) -> list[Digest]:
        payloads = [e.message.payload for s in segments for e in self.leaves[s + 1].received]
        return [payload for payload in payloads if payload != SILENCE]

    def checkpoints(self, leaves: Iterable[int]) -> list[Digest]:
        """The states at those leaves, less the two ends, which the validator has already."""
        return [self.leaves[n].state for n in leaves if 0 < n < len(self.leaves) - 1]

    def flaw(self, assignment: Assignment, segments: int) -> str | None:
        """What is wrong with the trace's form, which anyone can see without replaying it."""
        if len(self.leaves) != segments + 1:
            return f"its trace has {len(self.leaves)} leaves, and the job fixes {segments + 1}"
        if self.leaves[0] != first_leaf(assignment):
            return "its trace does not start from the round's model"
        if self.leaves[-1].state != self.gradient_hash:
            return "its trace does not end in its update"
        stage, seen = assignment.stage, Counter[tuple[int, int]]()
        others = set(assignment.peers or range(len(assignment.cuts))) - {stage}
        listed = [(m, m.sender, m.receiver) for m in self.sent]
        heard = [envelope.message for leaf in self.leaves for envelope in leaf.received]
        if not assignment.peers and len(heard) != len(self.received):
            return "its trace goes on without an input that it needs"
        listed += [(m, m.receiver, m.sender) for m in heard]
        for message, own, other in listed:
            pair = message.sender, message.receiver
            if own != stage or other not in others or message.sequence != seen[pair]:
                return "its trace lists messages out of order, or of another stage"
            seen[pair] += 1
        return None


def first_leaf(assignment: Assignment) -> Leaf:
    return Leaf(digest_record(assignment))
