"""Appeals, and the penalties that they confirm or undo."""

from typing import Literal

from tdml.core import Record
from tdml.protocol.summary.penalties import Standing
from tdml.protocol.terms import Ruling
from tdml_node.api.schemas.common import Account, Source, Time, Wei


class Appeal(Record, frozen=True):
    """A dispute of the validator's decision, which a panel of other validators hears."""

    id: int
    """Its number within the job."""
    appellant: Account
    """The client, or the seat whose verdict it is."""
    round: int
    """The disputed round, or 0 if the client demands its model."""
    attempt: int
    """The attempt at that round."""
    subject: Account | None
    """The seat whose verdict is disputed, or null for the round's result."""
    bond: Wei
    """What the appellant put up."""
    deadline: Time
    """After this, anyone can have the votes counted."""
    panel: list[Account]
    """Who hears it. Empty until they are drawn."""
    votes: dict[str, Ruling]
    """By member, the votes that have been revealed."""
    ruling: Ruling | None
    """Null while it is open. `upheld` means that the validator was right."""
    wage_restored: Wei
    """The wage that the ruling gave back to the seat."""
    filed: Source
    """Its filing."""
    resolved: Source | None
    """Its ruling."""


class Penalty(Record, frozen=True):
    """What one address loses from its bond in a job, or was cleared of losing."""

    address: Account
    """Whose bond it is."""
    role: str
    """`trainer`, `server` or `validator`."""
    kind: Literal["conviction", "damages"]
    """A conviction costs the whole bond. Damages are what a bond pays to others without one."""
    standing: Standing
    """`unappealed`, `pending`, `upheld` and `final` stand. An appeal has undone one that is
    `overturned`, and one that is `lapsed` because no majority of the panel confirmed it."""
    stands: bool
    """Whether it costs money, as things stand."""
    title: str
    """Its standing in a few words, such as `to be slashed`."""
    cause: str
    """The fault, in words."""
    ruling: str
    """Its standing, in a sentence."""
    amount: Wei
    """What the bond has lost or, for a conviction before settlement, is to lose."""
    round: int | None
    """The round of the verdict, or that which the appeal disputed."""
    attempt: int | None
    """The attempt at that round."""
    source: Source
    """The transaction that found the fault. A conviction takes the bond at settlement."""
    appeal: Appeal | None
    """The appeal that decided it, or is to."""
