"""The least that a deployment, and the nodes on it, let a job's terms be."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tdml.protocol.terms import MAX_PANEL_BOND_RATIO

if TYPE_CHECKING:
    from tdml.chain.contracts import Contracts

_RESTART_SECONDS = 600
_RESTARTS_IN_HEARING = 6
"""A validator that is away for half of a hearing loses it, and it also has evidence to send."""


@dataclass(frozen=True)
class Floors:
    timeout: int = 1
    """The contracts' own, for every deadline."""
    panel_fee: int = 0
    """The contracts' own, for a drawn panel."""
    answer_seconds: int = 0
    """For a challenge and the appeal window. Where money is real, a restart must cost no bond."""

    @classmethod
    def of(cls, contracts: "Contracts") -> "Floors":
        """Released clients know of none on version 1."""
        if contracts.version == 1:
            return cls()
        answer_seconds = 0 if contracts.has_play_money else _RESTART_SECONDS
        panel_fee = contracts.panel_bond // MAX_PANEL_BOND_RATIO
        return cls(contracts.min_timeout, panel_fee, answer_seconds)

    @property
    def hearing_seconds(self) -> int:
        return _RESTARTS_IN_HEARING * self.answer_seconds


NO_FLOORS = Floors()
