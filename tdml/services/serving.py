"""What a service's owner, replicas and validator say to each other off the chain."""

from typing import Annotated

from msgspec import Meta

from tdml.core.records import OpenRecord
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.terms import MAX_PIPELINES
from tdml.rpc import DuplexMethod, Method
from tdml.services.messages import AttemptId, Done, JobId
from tdml.serving.answers import Number, Replica, SignedAnswer, SignedRequest
from tdml.wallet import Address


class BatchFrame(OpenRecord, frozen=True):
    """A batch on its way from the owner through each stage, and back.

    Its payload is the packed input of the next stage, or the output of the last, encrypted with
    a key that the relay lacks. A ping has no payload and gathers no answers.
    """

    request: SignedRequest
    stage: Number = 0
    """Where it goes next. Past the last stage, after a failure or when refused: to the owner."""
    answers: tuple[SignedAnswer, ...] = ()
    refusal: Annotated[str, Meta(max_length=300)] = ""
    """Why it went no further: a stage is not connected, is busy, or is owed for too many rows."""


class OwnerPoll(OpenRecord, frozen=True):
    """A service whose owner stops polling winds up."""

    job: Number
    replicas: Annotated[int, Meta(ge=0, le=MAX_PIPELINES)]
    """How many it wants. 0 ends the service."""
    seen: Number = 0
    """The version of the last news. The call is held until there is another."""
    drained: Number = 0
    """It has nothing in flight, and no sample unsent, for any replica that this version lacks."""
    tallies: tuple[SignedRequest, ...] = ()
    """For each pipeline, one with its latest `accepted_rows`."""
    failing: tuple[Replica, ...] = ()
    """Those that it gets no usable answers from, and wants replaced."""


class Conviction(OpenRecord, frozen=True):
    seat: Address
    request: Number
    """The batch whose answer was wrong."""


class OwnerNews(OpenRecord, frozen=True):
    version: Number
    """It only grows, also across the validator's restarts."""
    replicas: tuple[Replica, ...] = ()
    """The only ones that may be sent batches."""
    convictions: tuple[Conviction, ...] = ()
    waiting: str = ""
    """Why there are fewer replicas than the owner wants."""
    dropped: Number = 0
    """How many samples the validator has taken and could not replay."""


class Sample(OpenRecord, frozen=True):
    """A batch to replay. Its payload is the packed columns."""

    request: SignedRequest
    answers: tuple[SignedAnswer, ...]


class SeatPoll(OpenRecord, frozen=True):
    """A seat that stops polling is left out of the next window. A trainer polls once loaded."""

    job: Number
    tally: SignedRequest | None = None
    """The owner's request with the highest `accepted_rows` that the seat has seen."""
    commitment: SignedCommitment | None = None
    """To the window that the last news asked for."""


class SeatNews(OpenRecord, frozen=True):
    next_window: AttemptId | None = None
    """It is about to open, and takes the seats that commit to it."""


# To the validator.
POLL_AS_OWNER = Method("service.owner_poll", OwnerPoll, OwnerNews)
SUBMIT_SAMPLE = Method("service.sample", Sample, Done, uploads=True)
POLL_AS_SEAT = Method("service.seat_poll", SeatPoll, SeatNews)

# To a replica's server, from the owner and from each of its trainers.
BATCH_STREAM = DuplexMethod("service.batches", JobId, BatchFrame, BatchFrame)
