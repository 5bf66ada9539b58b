"""The place of an event on the chain."""

from tdml.core import Record


class Stamp(Record, frozen=True):
    """Where and when something happened on the chain."""

    block: int
    timestamp: int
    transaction: str
