"""Asking the validator how a model follows from one that the caller holds."""

from typing import Annotated

from msgspec import Meta

from tdml.core import Digest
from tdml.core.records import OpenRecord
from tdml.rpc import Method
from tdml.services.messages import Done
from tdml.training.increments import MAX_INCREMENTS, Increment


class IncrementRequest(OpenRecord, frozen=True):
    job: Annotated[int, Meta(ge=0, lt=2**40)]
    model: Digest
    held: Digest | None = None


class Increments(OpenRecord, frozen=True):
    snapshot: bytes
    """That of the model, as it is stored, which saves a call."""
    increments: Annotated[tuple[Increment, ...], Meta(max_length=MAX_INCREMENTS)] = ()
    """From the model that is held, oldest first. None, if the caller must fetch whole parts."""


GET_INCREMENTS = Method("job.increments", IncrementRequest, Done, downloads=True)
"""Its payload is an encoded `Increments`."""
