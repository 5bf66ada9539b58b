"""A trainer whose one forged segment is likely to be missed, and that gives itself away later."""

from functools import partial

import torch

from tdml.proof.profile import Profile
from tdml.proof.recording import StageTransport, record_round
from tdml.proof.trace import Delivery, Numerics
from tdml.protocol.state import JobState
from tdml.training.spec import Task
from tdml.training.stage_round import StageRound
from tdml.training.work import StageChannel
from tdml_node.adversaries.rounds import cheat
from tdml_node.compute.round_runner import RoundFunction, train
from tdml_node.compute.seat_session import SeatSession
from tdml_node.runtime.provider import ProviderNode
from tdml_node.workers.pool import Worker

FORGED_ROUND, EXPOSED_ROUND = 3, 6


class _NudgedRound(StageRound):
    """Its first segment moves the weights too little for any statistic to show."""

    def run_segment(self, segment: int, channel: StageChannel) -> None:
        super().run_segment(segment, channel)
        with torch.no_grad():
            for weight in (each for each in self.state.values() if each.requires_grad):
                weight.mul_(1 if segment else 1.0001)


def _nudge(task: Task, numerics: Numerics, device: str, transport: StageTransport) -> Delivery:
    return record_round(_NudgedRound(task, device), numerics, transport)


_ROUNDS: dict[int, RoundFunction] = {FORGED_ROUND: _nudge, EXPOSED_ROUND: partial(cheat, "scale")}


def _by_round(task: Task, numerics: Numerics, device: str, transport: StageTransport) -> Delivery:
    return _ROUNDS.get(task.assignment.round, train)(task, numerics, device, transport)


class SleeperSeat(SeatSession):
    def __init__(self, node: ProviderNode, job: JobState, profile: Profile, worker: Worker) -> None:
        super().__init__(node, job, profile, worker)
        self.round_function = _by_round
