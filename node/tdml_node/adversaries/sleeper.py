"""A trainer whose one forged segment is likely to be missed, and that gives itself away later."""

from functools import partial

import torch

from tdml.judging.context import RoundContext
from tdml.proof.recording import StageTransport, record_round
from tdml.proof.trace import Delivery, Numerics
from tdml.protocol.state import Seat
from tdml.training.spec import Task
from tdml.training.stage_round import StageRound
from tdml.training.work import StageChannel
from tdml_node.adversaries.rounds import cheat
from tdml_node.compute.round_runner import RoundFunction, train
from tdml_node.compute.seat_session import SeatSession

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


class SleeperSeat(SeatSession):
    def compute(self, context: RoundContext, seat: Seat) -> Delivery:
        self.round_function = _ROUNDS.get(context.attempt.round, train)
        return super().compute(context, seat)
