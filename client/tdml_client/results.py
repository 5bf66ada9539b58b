"""What a client learns of a job: each round as it closes, and the result."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tdml.core.text import printable
from tdml.protocol.reasons import explain
from tdml.protocol.state import AttemptState
from tdml.protocol.terms import Role

if TYPE_CHECKING:
    from torch import Tensor

    from tdml.judging.report import Report


@dataclass(frozen=True)
class SeatResult:
    address: str
    role: str
    pipeline: int
    stage: int | None
    """None for a server."""
    verdict: str
    reason: str
    wage: int
    score: float | None = None
    """Its pipeline's loss on the round's fold."""
    divergence: float | None = None
    """How unlike its peers' its update is, as a robust z-score."""


@dataclass(frozen=True)
class Round:
    number: int
    attempt: int
    advanced: bool
    """False for an attempt that gave no usable update, and left the model as it was."""
    loss: float | None
    """On the validation set."""
    accuracy: float | None
    digest: str
    """The model's, after the round."""
    seats: tuple[SeatResult, ...]
    """With those that the round lost in its earlier attempts."""

    @property
    def verdicts(self) -> dict[str, str]:
        return {seat.address: seat.verdict for seat in self.seats}


@dataclass(frozen=True)
class Result:
    """Amounts are in wei. `payouts` and `refund` add up to `budget`."""

    state_dict: "dict[str, Tensor]" = field(repr=False)
    digest: str
    status: str
    """`completed`, or why the job ended early with its last good model."""
    rounds: tuple[Round, ...] = field(repr=False)
    budget: int
    payouts: dict[str, int]
    slashed: dict[str, int]
    refund: int
    unread_rows: int = 0
    """Rows that were due and were not trained on, since their pipeline was lost or cheated."""


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float | None
    """Only for a classifier."""
    rows: int


def describe_round(attempt: AttemptState, report: "Report | None", before: Round | None) -> Round:
    """`before` is the attempt that came just before. Without the report there are no scores."""
    if (outcome := attempt.outcome) is None:
        raise ValueError("The attempt has not been closed.")
    retried = before.seats if before and before.number == attempt.round else ()
    seats = [seat for seat in retried if seat.address not in outcome.verdicts]
    for seat in attempt.seats:
        finding = report.finding(seat.address) if report else None
        score = report.scores.get(seat.pipeline) if report else None
        details = [finding.audit.detail, finding.suspicion] if finding else []
        details += ["began with a fresh optimizer"] * bool(finding and finding.restarted)
        reason = "; ".join(filter(None, [explain(outcome.reasons[seat.address]), *details]))
        seats.append(
            SeatResult(
                seat.address,
                seat.role.value,
                seat.pipeline,
                None if seat.role is Role.SERVER else seat.stage,
                outcome.verdicts[seat.address].value,
                printable(reason),
                attempt.wages.get(seat.address, 0),
                score.loss if score else None,
                finding.divergence if finding else None,
            )
        )
    accuracy = report.score.accuracy if report and report.score else None
    number = attempt.round, attempt.attempt
    return Round(*number, outcome.advanced, outcome.loss, accuracy, outcome.model, tuple(seats))
