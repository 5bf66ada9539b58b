"""A node, as the registry has it."""

from tdml.core import Digest, Record
from tdml.protocol.state.stamp import Stamp
from tdml.protocol.terms import Role
from tdml.wallet import Address


class NodeState(Record, frozen=True):
    address: Address
    role: Role
    listing: bytes
    registered: Stamp
    stake: int = 0
    """Free and locked together."""
    locked: int = 0
    balance: int = 0
    """Earned and not yet withdrawn."""
    admitted: bool = False
    pools: tuple[Digest, ...] = ()
    """Those for whose panels it has volunteered."""

    @property
    def free_stake(self) -> int:
        return self.stake - self.locked
