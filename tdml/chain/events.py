"""Decodes a log of any version of the contracts."""

from tdml.chain.connection import Log
from tdml.chain.contracts import DEPLOYMENTS
from tdml.chain.deployment import Event
from tdml.chain.v1.events import Withdrawn as Withdrawn


def decode_event(log: Log) -> Event | None:
    """By the oldest version that defines the event, or None if none does."""
    return next(filter(None, (each.decode_event(log) for each in DEPLOYMENTS.values())), None)
