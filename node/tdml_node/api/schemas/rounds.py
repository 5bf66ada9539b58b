"""A job's rounds, and each seat's part in them."""

from typing import Literal

from tdml.core import Record
from tdml.protocol.summary.penalties import OnAppeal
from tdml.protocol.terms import Role, Verdict
from tdml_node.api.schemas.appeals import Appeal
from tdml_node.api.schemas.common import Account, Hash, Source, Time, Wei

RoundStatus = Literal["training", "judging", "advanced", "failed", "cut-short"]


class Challenge(Record, frozen=True):
    """The validator's demand that a seat open some segments of its work."""

    segments: int
    """How many segments."""
    deadline: Time
    """A seat that has not answered by then is convicted."""
    answer: Hash | None
    """The digest of its answer, or null until it gives one."""
    source: Source
    """The demand."""


class Seat(Record, frozen=True):
    """One node's part in an attempt."""

    address: Account
    """The node."""
    role: Role
    """`server` or `trainer`."""
    pipeline: int
    """The pipeline that it sat in."""
    stage: int | None
    """Its place among that pipeline's trainers. Null for a server."""
    label: str
    """Its place in the words of the job's mode, such as `stage 1` or `member`."""
    late: bool
    """Whether the quorum went on without it, so that it is judged after the others."""
    pending: bool
    """Whether its verdict is still to come. Work that was dropped never gets one."""
    committed: bool
    """Whether it signed its work in time."""
    equivocated: bool
    """Whether it signed two different commitments, which convicts it."""
    update: Hash | None
    """The digest of what it committed to."""
    verdict: Verdict | None
    """The validator's finding, as it was given. See `on_appeal`."""
    on_appeal: OnAppeal | None
    """What appeals have made of the verdict, or null if there were none. `cleared` undoes one
    against the seat, and `convicted` one in its favour."""
    reason: str | None
    """The verdict's reason, in words."""
    reason_code: int | None
    """That reason's number on the chain."""
    wage: Wei
    """What the attempt credited to it, before any appeal or forfeit."""
    challenge: Challenge | None
    """Null unless the validator challenged it."""
    appeals: list[Appeal]
    """The appeals on this verdict."""


class Rollback(Record, frozen=True):
    """The model went back to the start of a round that held forged work."""

    round: int
    """The first round that is undone."""
    seat: Account
    """Who forged it."""


class Round(Record, frozen=True):
    """One attempt at a round."""

    round: int
    """The round's number, from 1."""
    attempt: int
    """The attempt's number within the round, from 1."""
    offset: int
    """How many of the job's attempts came before it."""
    status: RoundStatus
    """One that `failed` must be run again. One that was `cut-short` was never judged."""
    undone: bool
    """Whether a rollback has gone back to before it."""
    rollback: Rollback | None
    """The rollback with which it closed, if any."""
    loss: float | None
    """The validation loss after it. Null in a job that does not train."""
    start_model: Hash
    """The digest of the model that it began with."""
    model: Hash | None
    """The digest of the model that it ended with, once it is closed."""
    report: Hash | None
    """The digest of the validator's report."""
    seats: list[Seat]
    """All who took part, those that were late included."""
    opened: Source
    """Its opening."""
    sealed: Source | None
    """What closed it to further commitments."""
    closed: Source | None
    """Its verdicts, or whatever cut it short."""


class Loss(Record, frozen=True):
    """One point of a job's loss curve."""

    round: int
    """The round's number."""
    loss: float
    """The validation loss after it."""
    source: Source
    """The round's close."""
