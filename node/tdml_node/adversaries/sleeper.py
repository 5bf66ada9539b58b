"""A trainer whose one forged segment is likely to be missed, and that gives itself away later."""

from functools import partial

from tdml.judging.context import RoundContext
from tdml.proof.trace import Delivery
from tdml.protocol.state import Seat
from tdml_node.adversaries.rounds import cheat
from tdml_node.compute.round_runner import train
from tdml_node.compute.seat_session import SeatSession

FORGED_ROUND, EXPOSED_ROUND = 3, 6
_ATTACKS = {FORGED_ROUND: "one-segment", EXPOSED_ROUND: "scale"}


class SleeperSeat(SeatSession):
    def compute(self, context: RoundContext, seat: Seat) -> Delivery:
        attack = _ATTACKS.get(context.attempt.round)
        self.round_function = partial(cheat, attack) if attack else train
        return super().compute(context, seat)
