"""An appeal, from its filing to its ruling."""

from msgspec import field

from tdml.core import Digest, Record
from tdml.protocol.state.stamp import Stamp
from tdml.protocol.terms import Ruling
from tdml.wallet import Address


class AppealState(Record, frozen=True):
    id: int
    """Counts within the job."""
    appellant: Address
    round: int
    """0 where the client demands the job's model."""
    attempt: int
    subject: Address | None
    """The seat whose verdict is disputed, or None for the round's aggregate."""
    bond: int
    deadline: int
    """After it anyone can `resolve`, which counts the votes or draws a panel that is due."""
    filed: Stamp
    votes: dict[Address, Ruling] = field(default_factory=dict)
    ruling: Ruling | None = None
    """The appeal bond is lost if this is `upheld`."""
    wage_restored: int = 0
    resolved: Stamp | None = None
    panel: tuple[Address, ...] = ()
    ballot_deadline: int | None = None
    """For committing a vote. None while a panel is to be drawn, and in version 1."""
    ballots: dict[Address, Digest] = field(default_factory=dict)
    """The hashes that members have committed."""
    evidence: bytes = b""
    wage_voided: int = 0
    resolved_event: int = 0
    """The number of the job's event that gave the ruling."""

    @property
    def won(self) -> bool:
        """The burden is the validator's, so a seat also wins if the panel cannot tell."""
        if self.ruling is Ruling.DISMISSED:
            return self.appellant == self.subject
        return self.ruling in (Ruling.RESTORED, Ruling.OVERTURNED)
