"""Replicas that lie, and a validator that says that honest ones did."""

from collections.abc import Callable

import torch

from tdml.core import Bytes
from tdml.core.tensors import pack, unpack
from tdml.protocol.state import JobState
from tdml.serving.answers import Request
from tdml.serving.replay import WrongAnswer
from tdml_node.compute.serving.session import ReplicaSession
from tdml_node.trainer.daemon import Trainer
from tdml_node.validator.serving.audits import ServiceAudits
from tdml_node.validator.serving.coordinator import ServiceCoordinator
from tdml_node.validator.serving.sample_queue import Queued

Lie = Callable[[bytes, bool], bytes | None]
"""What a stage signs, given its true output and whether it is the last stage."""


def _rounded(output: bytes) -> bytes:
    """As a replica would that saves time by computing in fewer bits."""
    tensors = unpack(output)
    floats = {name: each for name, each in tensors.items() if each.is_floating_point()}
    rounded = {name: each.to(torch.bfloat16).to(each.dtype) for name, each in floats.items()}
    return b"".join(pack(tensors | rounded))


LIES: dict[str, Lie] = {
    "wrong-answer": lambda output, last: _rounded(output),
    "wrong-last-stage": lambda output, last: _rounded(output) if last else output,
    "false-failure": lambda output, last: None,
}


class _LyingReplica(ReplicaSession):
    lie: Lie

    def forward(self, request: Request, payload: Bytes) -> bytes | None:
        output, (cuts, stage) = super().forward(request, payload), self._runner.loaded or ((), 0)
        return output and self.lie(output, stage == len(cuts) - 1)


class LyingTrainer(Trainer):
    """It trains honestly."""

    adversary = ""

    def take_replica_seat(self, job: JobState) -> ReplicaSession:
        seat = _LyingReplica(self, job, *self.equipment(job))
        seat.lie = LIES[self.adversary]
        return seat


class _AccusingAudits(ServiceAudits):
    def replay(self, sample: Queued) -> WrongAnswer | None:
        """A true answer with its true input, so that only a replay shows the charge to be false."""
        if self.convictions:
            return super().replay(sample)
        return WrongAnswer(sample.claims[0], bytes(self._queue.input_of(sample)))


class AccusingCoordinator(ServiceCoordinator):
    def new_audits(self) -> ServiceAudits:
        return _AccusingAudits(self.service, self.id, self.executor)
