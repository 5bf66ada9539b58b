"""The least that a deployment, and the nodes on it, let a job's terms be."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tdml.protocol.terms import MAX_PANEL_BOND_RATIO

if TYPE_CHECKING:
    from tdml.chain.contracts import Contracts

_NOTICE_SECONDS = 60.0
"""An idle daemon polls about this often if it serves two deployments, and else twice as often."""
_LEAST_TURN_SECONDS = 5.0
_HIRING_CALLS, _HIRING_TURNS = 6, 6
_RESTART_SECONDS = 600
_RESTARTS_IN_HEARING = 6
"""A validator that is away for half of a hearing loses it, and it also has evidence to send."""


@dataclass(frozen=True)
class Floors:
    timeout: int = 1
    """For every deadline: the contracts' own, or more if the chain is slow."""
    panel_fee: int = 0
    """The contracts' own, for a drawn panel."""
    answer_seconds: int = 0
    """For a challenge and the appeal window. Where money is real, a restart must cost no bond."""
    transaction_seconds: float = 0.0
    """From sending a call until others act on it. It is 0 on a chain that mines at once."""
    notice_seconds: float = 0.0
    """Until an idle node sees a call. With play money it subscribes, and sees it at once."""

    @classmethod
    def of(cls, contracts: "Contracts", confirmations: int | None = None) -> "Floors":
        """On version 1, whose released clients know of none, only the chain's pace counts."""
        play = contracts.has_play_money
        floors = cls(
            contracts.safe_timeout,
            transaction_seconds=contracts.transaction_seconds(confirmations),
            notice_seconds=0.0 if play else _NOTICE_SECONDS,
        )
        if contracts.version == 1:
            return floors
        panel_fee = contracts.panel_bond // MAX_PANEL_BOND_RATIO
        return replace(floors, panel_fee=panel_fee, answer_seconds=0 if play else _RESTART_SECONDS)

    @property
    def response_seconds(self) -> int:
        """To see a call and answer it, even if the answer has to be bid higher or sent again."""
        return math.ceil(2 * self.transaction_seconds)

    @property
    def turn_seconds(self) -> float:
        """For an idle node to notice a vacancy, and for its application to show."""
        applying_seconds = self.notice_seconds + self.transaction_seconds
        return max(_LEAST_TURN_SECONDS, self.timeout / 10, applying_seconds)

    @property
    def hiring_seconds(self) -> int:
        """What hiring spends on the chain, if each role also waits for two nodes that are down."""
        calls_seconds = _HIRING_CALLS * self.transaction_seconds
        return math.ceil(calls_seconds and calls_seconds + _HIRING_TURNS * self.turn_seconds)

    @property
    def hearing_seconds(self) -> int:
        return _RESTARTS_IN_HEARING * self.answer_seconds


NO_FLOORS = Floors()
